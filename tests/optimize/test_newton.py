"""Batched Newton's method."""

import numpy as np

from preval._optimize.newton import Derivatives, minimize_newton


def test_each_problem_converges_to_its_bound_constrained_minimum():
    """Undamped steps diverge on Σ√(1 + (x − center)²)."""
    centers = np.array([[2.0, -30.0], [-5.0, 1.0], [1.0, 0.0]])

    def evaluate(points, problems):
        errors = points - centers[problems]
        roots = np.sqrt(1 + errors**2)
        return Derivatives(roots.sum(axis=1), errors / roots, np.eye(2) / roots[:, None] ** 3)

    def inspect_steps(points, problems, values, steps, gains):
        lengths = np.abs(steps).max(axis=1)
        return lengths, lengths < 1e-6

    points, values = minimize_newton(evaluate, np.ones((3, 2)), np.full(3, 0.5), inspect_steps)
    np.testing.assert_allclose(points, [[2, -30], [0.5, 1], [1, 0]], atol=1e-8)
    np.testing.assert_allclose(values, evaluate(points, np.arange(3)).values)
