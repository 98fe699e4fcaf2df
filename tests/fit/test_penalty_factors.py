"""Penalty factors compensate for low-variance columns only if those columns are informative."""

import numpy as np
import pytest

from preval import PreVal
from preval._ridge.dual import DualSolver
from tests.support import compute_log_loss, make_gaussian

SHAPES = [(120, 500), (260, 150), (7000, 90)]


def make_signal_in_columns(columns, n, p):
    X, y, X_test, y_test = make_gaussian(n, p, separation=0)
    X[:, columns] += 3 * y[:, None] / np.sqrt(len(columns))
    X_test[:, columns] += 3 * y_test[:, None] / np.sqrt(len(columns))
    return X, y, X_test, y_test


@pytest.mark.parametrize("shape", SHAPES)
def test_signal_in_low_variance_columns_is_used(fit, shape):
    X, y, X_test, y_test = make_signal_in_columns(range(25), *shape)
    scales = np.where(np.arange(shape[1]) < 25, np.logspace(-8, -2, shape[1]), 1)
    loss = compute_log_loss(fit(X * scales, y), X_test * scales, y_test)
    assert loss < 1.05 * compute_log_loss(PreVal().fit(X, y), X_test, y_test)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("group_size", [3, 1000])
def test_signal_in_low_variance_columns_is_used_with_groups(backend, shape, group_size):
    X, y, X_test, y_test = make_signal_in_columns(range(25), *shape)
    groups = np.arange(len(y)) // min(group_size, len(y) // 5)
    scales = np.where(np.arange(shape[1]) < 25, 1e-4, 1)
    model = PreVal(backend=backend).fit(X * scales, y, groups=groups)
    baseline_loss = compute_log_loss(PreVal().fit(X, y, groups=groups), X_test, y_test)
    assert compute_log_loss(model, X_test * scales, y_test) < 1.05 * baseline_loss


@pytest.mark.parametrize("shape", SHAPES[:2])
def test_low_variance_noise_columns_remain_shrunk(backend, shape):
    X, y, X_test, y_test = make_signal_in_columns(range(25), *shape)
    scales = np.where(np.arange(shape[1]) < 0.55 * shape[1], 1, 1e-3)
    loss = compute_log_loss(PreVal(backend=backend).fit(X * scales, y), X_test * scales, y_test)
    assert loss < 0.95 * compute_log_loss(PreVal().fit(X, y), X_test, y_test)


def test_penalty_factors_do_not_amplify_rarely_nonzero_columns():
    X, y, X_test, y_test = make_signal_in_columns(range(25), 150, 400)
    rng = np.random.default_rng(1)
    for features in (X, X_test):
        features[:, :25] *= 1e-3
        features[:, 300:] *= rng.random((len(features), 100)) < 0.01
    model = PreVal().fit(X, y)
    standardized_coefficients = np.abs(model.coef_[0] * model.feature_std_)
    assert compute_log_loss(model, X_test, y_test) < 0.5
    assert standardized_coefficients[300:].mean() < 0.5 * standardized_coefficients[25:300].mean()


def test_penalty_factors_are_rarely_selected_on_noise(monkeypatch):
    is_selected, finish = [], DualSolver.finish
    monkeypatch.setattr(
        DualSolver,
        "finish",
        lambda *args: is_selected.append(args[2].penalty.uses_penalty_factors) or finish(*args),
    )
    for seed in range(100):
        X, y, *_ = make_gaussian(40, 100, separation=4, seed=seed, n_test=1)
        X[:, :30] = 1e-3 * np.random.default_rng(seed + 100).normal(size=(40, 30))
        PreVal().fit(X, y)
    assert sum(is_selected) <= 7


def test_rejected_penalty_factors_cost_one_evaluation(monkeypatch):
    evaluated_penalties, solve = [], DualSolver.solve
    monkeypatch.setattr(
        DualSolver, "solve", lambda *args: evaluated_penalties.append(args[2]) or solve(*args)
    )
    X, y, *_ = make_signal_in_columns(range(25), 120, 500)
    X[:, 300:] *= 1e-3
    PreVal().fit(X, y)
    assert sum(penalty.uses_penalty_factors for penalty in evaluated_penalties) == 1
