"""Class mixing, compared with a naive oracle."""

import numpy as np
import pytest

from preval import PreVal
from preval._fit import method
from preval._fit.candidates import class_mixing
from preval._fit.folds import split_folds
from tests import naive
from tests.support import compute_log_loss, make_gaussian


def make_collinear_classes(n, k, seed=0):
    """The class means lie near one line, so least squares masks the middle classes."""
    X, y, X_test, y_test = make_gaussian(n, 12, k, separation=1.5, seed=seed)
    X[:, 0] += 2.5 * y
    X_test[:, 0] += 2.5 * y_test
    return X, y, X_test, y_test


@pytest.mark.parametrize(("n", "k"), [(400, 3), (150, 4), (180, 6)])
def test_cross_fitted_and_final_models_match_oracle(backend, n, k, monkeypatch):
    monkeypatch.setattr(class_mixing, "_TOLERANCE", 1e-12)
    monkeypatch.setattr(class_mixing, "_MIN_CORRELATION", -np.inf)
    X, y, *_ = make_collinear_classes(n, k)
    weights, checked = np.random.default_rng(0).uniform(0.5, 1.5, n), []

    def check_candidate(ridge, model):
        candidate, to_host = (
            class_mixing.propose_class_mixing(ridge, model),
            ridge.loss.backend.to_host,
        )
        score_scale = model.score_slopes[0] / model.scales[0]
        scores, folds = (
            score_scale * to_host(ridge.scores)[0].T,
            split_folds(ridge, weights, 2).indices,
        )
        unmixed = np.c_[model.scales[0] * np.eye(k), model.intercepts[0]]
        final, logits = naive.fit_class_mixing(scores, y, weights, unmixed, folds)
        assert np.abs(final - unmixed).max() > 0.1
        np.testing.assert_allclose(to_host(candidate.logits)[0].T, logits, atol=5e-3)
        coefficients, intercepts = candidate.fit_all_rows(np.r_[0], np.r_[1.0])
        expected = score_scale * final[:, :-1] @ ridge.coefficients[0]
        np.testing.assert_allclose(coefficients[0], expected, atol=5e-3)
        np.testing.assert_allclose(intercepts[0], final[:, -1], atol=5e-3)
        checked.append(True)

    monkeypatch.setattr(method, "CANDIDATES", [check_candidate])
    PreVal(backend=backend).fit(X, y, weights)
    assert checked


def test_mixing_recovers_masked_classes():
    X, y, X_test, y_test = make_collinear_classes(600, 5)
    mixed, unmixed = (
        PreVal(calibration=kind, refine=False).fit(X, y) for kind in ("auto", "scale")
    )
    assert compute_log_loss(mixed, X_test, y_test) < 0.8 * compute_log_loss(unmixed, X_test, y_test)


def test_optimizer_is_skipped_when_folds_disagree(monkeypatch):
    calls, minimize = [], class_mixing.minimize_lbfgs
    monkeypatch.setattr(
        class_mixing, "minimize_lbfgs", lambda *args: calls.append(1) or minimize(*args)
    )
    for seed in range(10):
        PreVal().fit(*make_gaussian(90, 300, 3, separation=5, seed=seed)[:2])
    assert len(calls) < 10
