import numpy as np
import pytest
from scipy.special import softmax

from preval import PaperPreVal, PreVal
from tests.support import make_gaussian


@pytest.mark.parametrize("estimator", [PreVal, PaperPreVal])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-4), ("f8", 1e-12)])
@pytest.mark.parametrize("scale", [1, 8, 1e4])
def test_many_class_probabilities_match_softmax_at_any_scale(estimator, dtype, tolerance, scale):
    X, y, X_test, _ = make_gaussian(900, 30, 20, n_test=30_000)
    model, X_test = estimator().fit(X, y), X_test.astype(dtype)
    X_test[-100:] *= scale
    proba, expected = model.predict_proba(X_test), softmax(model.decision_function(X_test), axis=1)
    np.testing.assert_allclose(proba, expected, rtol=tolerance, atol=1e-30)
    np.testing.assert_allclose(proba.sum(axis=1), 1, rtol=1e-13)


def test_many_classes_with_missing_value_in_last_block():
    X, y, X_test, _ = make_gaussian(900, 30, 20, n_test=30_000)
    X[::3, 0] = X_test[-1, 0] = np.nan
    model = PreVal().fit(X, y)
    assert model.coef_.shape[1] == 31
    expected = softmax(model.to_terms(X_test) @ model.coef_.T + model.intercept_, axis=1)
    np.testing.assert_allclose(model.predict_proba(X_test), expected, rtol=1e-10)
