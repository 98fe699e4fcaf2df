"""Calibration of held-out scores to logits, and the metrics computed from them."""

import numpy as np
import pytest

from preval import PreVal
from preval._fit.outputs.label_vectors import compute_row_metrics
from preval.backend import get_backend
from tests.support import compute_log_loss, make_gaussian


def test_scale_is_robust_to_one_extreme_misclassified_score(monkeypatch):
    monkeypatch.setattr("preval._fit.outliers.measure_rows", lambda *_: None)
    X, y, X_test, y_test = make_gaussian(400, 5, separation=3)
    expected = compute_log_loss(PreVal(1e-6, refine=False).fit(X, y), X_test, y_test)
    # The last column is non-zero only in rows 0 and 1, so each extrapolates the other's residual.
    column, X[1] = np.zeros(400), 2 * X[y != y[1]].mean(axis=0)
    column[:2] = 1e4 * (1 if y[0] == y[1] else -1) * -1, 1
    model = PreVal(1e-6, refine=False).fit(np.c_[X, column], y)
    assert model.loo_proba_[0, y[0]] < 1e-10
    assert compute_log_loss(model, np.c_[X_test, np.zeros(1000)], y_test) < 1.05 * expected


def test_tied_logits_give_fractional_accuracy():
    logits = np.array([[1.0, 1, 0, 5], [1, 1, 2, 0], [1, 0, 2, 0]])
    accuracies = compute_row_metrics(get_backend("numpy"), logits, np.zeros(4, int)).accuracies
    np.testing.assert_allclose(accuracies, [1 / 3, 1 / 2, 0, 1])


@pytest.mark.parametrize("solver", ["gram", "cg"])
def test_separable_data_is_not_underconfident(solver):
    X, y, X_test, y_test = make_gaussian(36, 300, 3, separation=22)
    assert compute_log_loss(PreVal(solver=solver).fit(X, y), X_test, y_test) < 0.004
    logits = PreVal(solver=solver).fit(X, np.eye(3)[y]).decision_function(X_test)
    assert np.logaddexp(0, (1 - 2 * np.eye(3)[y_test]) * logits).mean() < 0.006


def test_one_row_per_class_selects_sufficient_penalty():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(60, 12)) @ rng.normal(size=(12, 100)) / 3
    X, y = (means + rng.normal(size=(11, 60, 100))).reshape(-1, 100), np.arange(660) % 60
    losses = [
        compute_log_loss(PreVal(penalty).fit(X[:60], y[:60]), X[60:], y[60:])
        for penalty in (None, 1)
    ]
    assert losses[0] < 0.4 * losses[1]
