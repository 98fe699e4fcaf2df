"""Stacking of candidate models, which is common to all candidate types."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

from preval import PreVal
from preval._fit import method
from preval._fit.context import Candidate
from preval._fit.losses import build_loss
from preval._fit.stacking import fit_stacking_weights
from preval.backend import get_backend
from tests.support import assert_same_model, make_gaussian


@pytest.mark.parametrize("k", [2, 4])
def test_stacking_weights_minimize_loss_per_target(k):
    rng, n, precision = np.random.default_rng(0), 500, 0.03
    labels, weights = rng.integers(k, size=(3, n)), rng.uniform(0.5, 2, n)
    indicators = np.eye(k)[labels].transpose(0, 2, 1)
    signals = np.array([[1, 1], [1, 0.5], [0.3, 1.5]]).T[:, :, None, None]
    first, second = signals * indicators + rng.normal(size=(2, 3, k, n))
    loss = build_loss(get_backend("numpy"), labels, weights, np.full((3, k), 1 / k), first.dtype)
    outputs = (A[:, 1:] - A[:, :1] if k == 2 else A for A in (first, second))
    blend, _, gains = fit_stacking_weights(loss, *outputs, 1 / (0.25**2 * precision), False)
    for index in range(3):

        def compute_loss(point, index=index):
            logits = point[0] * ((1 - point[1]) * first[index] + point[1] * second[index])
            losses = -(log_softmax(logits, axis=0) * indicators[index]).sum(axis=0)
            return np.average(losses, weights=weights) + precision * (point[0] - 1) ** 2 / 2

        min_loss = minimize(compute_loss, [1, 0.5], bounds=[(0, None), (0, 1)]).fun
        assert compute_loss([blend.scales[index], blend.weights[index]]) < min_loss + 1e-3
        assert gains[index] == pytest.approx(compute_loss([1, 0]) - min_loss, abs=1e-3)


@pytest.mark.parametrize("k", [2, 3])
def test_new_candidate_requires_only_proposal_function(k, monkeypatch):
    """Logits anticorrelated with the labels are rejected, and correlated logits are accepted."""
    X, y, X_test, _ = make_gaussian(200, 300, k, separation=5)
    expected = PreVal(calibration="scale").fit(X, y)

    def fit_with_candidate(strength):
        def propose_candidate(ridge, model):
            logits = strength * ridge.loss.center_labels()
            zeros = 0 * model.coefficients, 0 * model.intercepts
            return Candidate(np.r_[0], logits, lambda *_: zeros, 1.0)

        monkeypatch.setattr(method, "CANDIDATES", [propose_candidate])
        return PreVal().fit(X, y)

    assert_same_model(fit_with_candidate(-1), expected, X_test, 0)
    accepted = fit_with_candidate(10)
    assert accepted.loo_accuracy_ == pytest.approx(1)
    assert np.abs(accepted.coef_).sum() < 0.5 * np.abs(expected.coef_).sum()
