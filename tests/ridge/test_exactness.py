"""Held-out scores, compared with explicit refits."""

import numpy as np
import pytest
from scipy import sparse

from preval import PreVal
from preval._ridge import DualSolver, GroupedPrimalSolver, PrimalSolver, primal_groups
from preval._ridge.factor import Penalty
from tests import naive
from tests.ridge.support import open_solver
from tests.support import make_gaussian

PENALTY = 3.0
SMALL_SHAPES = [(30, 4, 3), (12, 40, 2), (20, 20, 4), (24, 2, 6)]


def make_unscaled_weighted_data(n, p, k):
    X, y, X_test, _ = make_gaussian(n, p, k, separation=4, n_test=20)
    rng = np.random.default_rng(1)
    scales, offsets = rng.lognormal(size=p), 5 * rng.normal(size=p)
    return X * scales + offsets, y, rng.uniform(0.1, 1, n), X_test * scales + offsets


def compute_solver_scores(
    solver_type, backend, X, y, w, groups=None, held_out_fraction=1.0, search_size=3000
):
    """Return the held-out scores of the rows with positive weight."""
    with open_solver(solver_type, X, y, w, groups, backend, search_size=search_size) as (
        solver,
        responses,
    ):
        design = solver.problem.design
        state = solver.prepare(
            responses, held_out_fraction * design.duplicates.expand(design.distinct.weights)
        )
        solution = solver.solve(state, Penalty(PENALTY / design.scaling.unit))
        scores = solver.finish(state, solution, None).scores
        sample_scores = scores.select_rows(design.backend, solver.sample.row_indices)
        to_host, rows = design.backend.to_host, design.duplicates.expand(design.distinct.index)
        np.testing.assert_allclose(to_host(solution.scores), to_host(sample_scores), atol=1e-10)
        return to_host(scores.select_rows(design.backend, rows[w > 0])).T


@pytest.mark.parametrize("solver_type", [PrimalSolver, DualSolver])
@pytest.mark.parametrize("shape", SMALL_SHAPES)
@pytest.mark.parametrize("held_out_fraction", [1.0, 0.3, 0.0])
def test_scores_equal_refits(backend, solver_type, shape, held_out_fraction):
    X, y, w, _ = make_unscaled_weighted_data(*shape)
    expected = naive.compute_held_out_scores(
        X, y, w, PENALTY, held_out_weights=held_out_fraction * w
    )
    np.testing.assert_allclose(
        compute_solver_scores(solver_type, backend, X, y, w, held_out_fraction=held_out_fraction),
        expected,
        atol=1e-11,
    )


@pytest.mark.parametrize("solver_type", [GroupedPrimalSolver, DualSolver])
@pytest.mark.parametrize("shape", [*SMALL_SHAPES, (200, 3, 3), (150, 70, 2)])
@pytest.mark.parametrize("large_group_rows", [512, 1])
def test_group_scores_equal_refits(backend, solver_type, shape, large_group_rows, monkeypatch):
    monkeypatch.setattr(primal_groups, "_LARGE_GROUP_ROWS", large_group_rows)
    X, y, w, _ = make_unscaled_weighted_data(*shape)
    groups = np.random.default_rng(2).geometric(0.3, len(y))
    expected = naive.compute_held_out_scores(X, y, w, PENALTY, groups)
    np.testing.assert_allclose(
        compute_solver_scores(solver_type, backend, X, y, w, groups), expected, atol=1e-10
    )


@pytest.mark.parametrize("solver_type", [PrimalSolver, GroupedPrimalSolver, DualSolver])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_scores_are_exact_with_duplicates_zero_weights_and_sampled_search(
    backend, solver_type, convert, monkeypatch
):
    monkeypatch.setattr(primal_groups, "_LARGE_GROUP_ROWS", 8)
    X, y, w, _ = make_unscaled_weighted_data(300, 6, 3)
    X[:, :4] *= np.random.default_rng(0).random((300, 4)) < [0.05, 0.05, 0.3, 0.9]
    rows = np.random.default_rng(3).integers(300, size=400)
    X, y, w = X[rows], y[rows], w[rows] * (rows % 17 > 0)
    holdout_groups = (
        rows if solver_type is PrimalSolver else np.where(rows < 200, rows // 20, rows // 2)
    )
    groups = None if solver_type is PrimalSolver else holdout_groups
    scores = compute_solver_scores(solver_type, backend, convert(X), y, w, groups, search_size=30)
    expected = naive.compute_held_out_scores(X, y, w, PENALTY, np.where(w > 0, holdout_groups, -1))
    np.testing.assert_allclose(scores, expected[w > 0], atol=1e-10)


@pytest.mark.parametrize("shape", SMALL_SHAPES)
@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("uses_penalty_factors", [False, True])
def test_full_fit_matches_oracle(backend, shape, is_grouped, uses_penalty_factors, monkeypatch):
    monkeypatch.setattr(
        "preval._fit.penalty.selection.compare_candidates", lambda *_: uses_penalty_factors
    )
    monkeypatch.setattr("preval._problem.scaling._TYPICAL_KURTOSIS", np.inf)
    monkeypatch.setattr("preval._problem.dependence.find.group_few_shot_rows", lambda *_: None)
    monkeypatch.setattr("preval._fit.penalty.selection_bias._MAX_OBSERVATIONS", 0)
    X, y, w, X_test = make_unscaled_weighted_data(*shape)
    groups = np.arange(len(y)) // 2 if is_grouped else None
    model = PreVal(PENALTY, backend=backend, calibration="scale", refine=False).fit(X, y, w, groups)
    expected_loo, expected_test = naive.compute_probabilities(
        X, y, w, PENALTY, X_test, groups, uses_penalty_factors
    )
    np.testing.assert_allclose(model.loo_proba_, expected_loo, atol=2e-4)
    np.testing.assert_allclose(model.predict_proba(X_test), expected_test, atol=2e-4)
    true_class_proba = model.loo_proba_[np.arange(len(y)), y]
    assert model.loo_log_loss_ == pytest.approx(np.average(-np.log(true_class_proba), weights=w))
    assert model.loo_accuracy_ == pytest.approx(np.average(expected_loo.argmax(1) == y, weights=w))
    assert model.lambda_ == PENALTY


def test_unstandardized_fit_matches_plain_ridge(backend):
    X, y, w, _ = make_unscaled_weighted_data(40, 5, 2)
    coef = PreVal(PENALTY, backend=backend, standardize=False).fit(X, y, w).coef_[0]
    expected = naive.fit_ridge(X, y, w, PENALTY)[1]
    np.testing.assert_allclose(coef / np.linalg.norm(coef), expected / np.linalg.norm(expected))
