"""``evaluate`` warns if, and only if, the model that it is given was fitted on other data."""

import warnings

import numpy as np
import pytest

import preval
from preval import PreVal, evidence
from tests.support import SHAPES, make_gaussian, make_shaped


@pytest.fixture(params=["fitted", "loaded"])
def fit_model(request, tmp_path):
    def fit(X, y, **arguments):
        model = PreVal().fit(X, y, **arguments)
        model.save(tmp_path / "model")
        return preval.load(tmp_path / "model") if request.param == "loaded" else model

    return fit


def count_warnings(model, X, y, **arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        evidence.evaluate(model, X, y, folds=2, **arguments)
    return sum("fitted on other data" in str(warning.message) for warning in caught)


def standardize(X):
    return (X - X.mean(axis=0)) / X.std(axis=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_other_data_causes_a_warning(fit_model, shape):
    X, y, X_other, y_other = make_gaussian(*SHAPES[shape], separation=4, n_test=SHAPES[shape][0])
    model = fit_model(X, y)
    assert count_warnings(model, X_other, y_other) == 1
    assert count_warnings(model, X[:-5], y[:-5]) == 1
    assert count_warnings(model, X[:, 1:], y) == 1
    assert count_warnings(model, X, y_other) == 1
    assert count_warnings(fit_model(standardize(X), y), standardize(X_other), y_other) == 1


@pytest.mark.parametrize("shape", SHAPES)
def test_the_same_data_causes_no_warning(fit_model, shape):
    X, y, *_ = make_shaped(shape)
    groups, weights = np.arange(len(y)) // 6, np.linspace(0, 2, len(y))
    assert not count_warnings(fit_model(X, y), X[::-1].astype("f4"), y[::-1])
    assert not count_warnings(fit_model(X, y), X, y, groups=groups)
    assert not count_warnings(fit_model(standardize(X), y), standardize(X), y)
    assert not count_warnings(fit_model(X, y, sample_weight=weights), X, y, sample_weight=weights)
    X[::7, 2], X[:, 3], X[0] = np.nan, 0.1, 1e3 * X[0]
    assert not count_warnings(fit_model(X, np.eye(3)[y]), X, np.eye(3)[y])
