"""Prediction on dense arrays with missing values, which are imputed a few rows at a time."""

import numpy as np
import pytest

from preval import PreVal
from tests.support import make_gaussian


@pytest.fixture(scope="module")
def model():
    X, y, *_ = make_gaussian(600, 40, 3)
    X[(y == 0) & (np.arange(600) % 2 == 0), 1] = np.nan
    model = PreVal().fit(X, y)
    assert model.term_names_[-1].endswith("is missing")
    return model


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("first_missing_row", [0, 4000])
def test_logits_match_the_imputed_terms(model, dtype, order, first_missing_row):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5003, 40)).astype(dtype, order)
    X[first_missing_row:][rng.random(X[first_missing_row:].shape) < 0.1] = np.nan
    original, expected = X.copy(), model.to_terms(X) @ model.coef_.T + model.intercept_
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-4)
    np.testing.assert_array_equal(X, original)


def test_signaling_nan_is_missing(model):
    X, expected_input = np.ones((2, 3, 40))
    X.view(np.uint64)[1, -1], expected_input[1, -1] = 0x7FF00000000007A2, np.nan  # R's NA
    np.testing.assert_allclose(model.predict_proba(X), model.predict_proba(expected_input))


def test_infinity_beside_missing_values_raises(model):
    X = np.ones((5000, 40))
    X[0, 0], X[4321, 7] = np.nan, -np.inf
    with pytest.raises(ValueError, match=r"4,?321"):
        model.predict_proba(X)
