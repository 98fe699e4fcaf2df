"""On noise, held-out estimates average chance level, although λ is selected on the same rows."""

import numpy as np
import pytest

from preval import PreVal, fit_many
from tests.support import make_gaussian


def draw_noise(row_count, feature_count, class_count, trial_count):
    rng, y = np.random.default_rng(0), np.arange(row_count) % class_count
    return [(rng.normal(size=(row_count, feature_count)), y) for _ in range(trial_count)]


@pytest.mark.parametrize("shape", [(32, 20, 2), (54, 30, 3)])
def test_mean_accuracy_is_at_chance_level(shape):
    models = [PreVal().fit(X, y) for X, y in draw_noise(*shape, 400)]
    assert np.mean([model.loo_accuracy_ for model in models]) < 1 / shape[2] + 0.015
    assert 0.995 < np.mean([model.loo_log_loss_ for model in models]) / np.log(shape[2]) < 1.03


@pytest.mark.parametrize("solver", ["gram", "cg"])
def test_many_target_accuracy_is_at_chance_level(solver):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(48, 30)), rng.permuted(np.tile(np.arange(48) % 2, (400, 1)), axis=1)
    model = PreVal(solver=solver, calibration="scale", refine=False)
    accuracies = [fitted.loo_accuracy_ for fitted in fit_many(X, list(Y), model)]
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.015)
    assert ((model.fit(X, Y.T).loo_proba_ > 0.5) == Y.T).mean() == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize("shape", [(70, 15, 2), (70, 150, 2)])
def test_non_uniform_weights_do_not_inflate_accuracy(shape):
    rng = np.random.default_rng(1)
    accuracies = [
        PreVal().fit(X, y, rng.lognormal(sigma=1.7, size=len(y))).loo_accuracy_
        for X, y in draw_noise(*shape, 150)
    ]
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.045)


def test_weak_signal_is_not_underestimated():
    differences = []
    for seed in range(150):
        X, y, X_test, y_test = make_gaussian(60, 25, separation=1.8, seed=seed)
        model = PreVal().fit(X, y)
        differences.append(model.loo_accuracy_ - model.score(X_test, y_test))
    assert np.mean(differences) == pytest.approx(0, abs=0.015)
