"""Batched L-BFGS."""

import numpy as np
from scipy.optimize import rosen, rosen_der

from preval._optimize.lbfgs import _InverseHessians, minimize_lbfgs
from preval.backend import get_backend


def minimize_rosenbrock(starts):
    def evaluate(points, _):
        return np.array([*map(rosen, points)]), np.array([*map(rosen_der, points)])

    tolerances = np.full(len(starts), 1e-14)
    return minimize_lbfgs(get_backend("numpy"), evaluate, starts, tolerances, 200)


def test_batched_problems_match_separate_runs():
    starts = np.array([[-1.2, 1.0], [1.0, 1.0], [3.0, -2.0], [0.9, 0.8]])
    points, values = minimize_rosenbrock(starts)
    np.testing.assert_allclose(points, 1, atol=1e-4)
    np.testing.assert_allclose(values, [*map(rosen, points)], atol=1e-13)
    for start, point in zip(starts, points, strict=True):
        np.testing.assert_allclose(minimize_rosenbrock(start[None])[0][0], point, atol=1e-12)


def test_identity_hessian_converges_in_one_step():
    calls = []

    def evaluate(points, _):
        calls.append(points)
        return ((points - 1) ** 2).sum(axis=1) / 2, points - 1

    points, _ = minimize_lbfgs(get_backend("numpy"), evaluate, np.zeros((1, 20)), np.r_[1e-12], 9)
    np.testing.assert_allclose(points, 1)
    assert len(calls) == 2


def test_non_finite_value_triggers_backtracking():
    def evaluate(points, _):
        values = np.where(np.abs(points[:, 0]) < 3, 50 * points[:, 0] ** 2, np.nan)
        return values, np.where(np.isnan(values)[:, None], np.nan, 100 * points)

    points, _ = minimize_lbfgs(get_backend("numpy"), evaluate, np.ones((1, 1)), np.r_[1e-12], 30)
    np.testing.assert_allclose(points, 0, atol=1e-6)


def test_compact_form_matches_dense_bfgs_updates():
    rng, length = np.random.default_rng(0), 3
    hessians, updates = _InverseHessians.allocate(np, np.zeros((1, 5)), length), []
    for index in range(8):
        step = rng.normal(size=5)
        change = step * rng.uniform(0.5, 3, 5) * (-1 if index == 4 else 1)
        hessians.update(np, step[None], change[None], index)
        updates.append((step, change))
        convex = [(s, y) for s, y in updates[-length:] if s @ y > 0]
        expected = np.eye(5) * (convex[-1][0] @ convex[-1][1]) / (convex[-1][1] @ convex[-1][1])
        for s, y in convex:
            projection = np.eye(5) - np.outer(s, y) / (s @ y)
            expected = projection @ expected @ projection.T + np.outer(s, s) / (s @ y)
        vector = rng.normal(size=(1, 5))
        np.testing.assert_allclose(hessians.multiply(np, vector, index + 1), vector @ expected)
