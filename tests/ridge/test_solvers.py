"""The interfaces between designs, responses and solvers."""

import gc

import numpy as np
import pytest

from preval import PreVal, _ridge
from preval._ridge.factor import Penalty
from preval._ridge.primal import PrimalSolver
from preval._ridge.responses import Responses
from tests import naive
from tests.ridge.support import open_solver
from tests.support import SHAPES, assert_same_model, make_gaussian, make_shaped


@pytest.mark.parametrize("shape", SHAPES)
def test_solver_is_reusable_with_other_responses(shape):
    X, y, *_ = make_shaped(shape)
    other_labels, ones = (
        np.random.default_rng(0).integers(4, size=len(y), dtype=np.int32),
        np.ones(len(y)),
    )
    with open_solver(PrimalSolver if shape == "tall" else _ridge.DualSolver, X, y) as (solver, _):
        responses = solver.project(Responses(other_labels, np.bincount(other_labels) / len(y), 4))
        scores = solver.solve(solver.prepare(responses, ones), Penalty(5.0)).scores
    np.testing.assert_allclose(scores.T, naive.compute_held_out_scores(X, other_labels, ones, 5.0))


@pytest.mark.parametrize("shape", [(30, 8), (30, 29), (12, 40)])
@pytest.mark.parametrize("penalty", [1e-3, 3.0])
def test_residual_degrees_of_freedom_match_hat_matrix(shape, penalty):
    X, y, *_ = make_gaussian(*shape)
    Z, n = naive.scale_columns(X, np.ones(len(y))), len(y)
    residual_matrix = (
        np.eye(n) - 1 / n - Z @ np.linalg.solve(Z.T @ Z + penalty * np.eye(shape[1]), Z.T)
    )
    expected = (
        np.trace(residual_matrix),
        min(np.trace(residual_matrix) ** 2 / (residual_matrix**2).sum(), 12),
    )
    X = np.c_[X, np.ones(n)]
    for solver_type in (_ridge.DualSolver, PrimalSolver):
        with open_solver(solver_type, X, y) as (solver, responses):
            solution = solver.solve(solver.prepare(responses, np.ones(n)), Penalty(penalty))
        np.testing.assert_allclose(solution.residual_freedom, expected, rtol=1e-3)


def test_new_solver_requires_only_class_and_registry_entry(monkeypatch):
    class HighMemorySolver(PrimalSolver):
        supports = staticmethod(lambda design: design.source.shape[1] > 100)
        estimate_bytes = staticmethod(lambda targets, memory, itemsize: 5e7)

    X, y, X_test, _ = make_shaped("wide")
    expected = PreVal().fit(X, y)
    monkeypatch.setattr(_ridge, "SOLVERS", (HighMemorySolver, *_ridge.SOLVERS))
    assert_same_model(PreVal().fit(X, y), expected, X_test, 1e-6)
    with pytest.raises(MemoryError, match="needs 5"):
        PreVal(max_memory=4e7).fit(X, y)
    PreVal(max_memory=4e7).fit(*make_shaped("tall")[:2])


@pytest.mark.parametrize("shape", SHAPES)
def test_solver_is_freed_after_fit_without_garbage_collection(shape):
    gc.collect()
    gc.disable()
    try:
        PreVal().fit(*make_shaped(shape)[:2])
        assert not [item for item in gc.get_objects() if type(item) in _ridge.SOLVERS]
    finally:
        gc.enable()
