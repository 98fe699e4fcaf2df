import warnings

import numpy as np
import pytest
from scipy import sparse

from preval import PaperPreVal
from tests import naive
from tests.support import assert_same_model, make_gaussian


@pytest.mark.parametrize("shape", [(60, 5, 3), (50, 8, 2), (30, 45, 3), (30, 45, 2)])
def test_paper_model_matches_explicit_refits(backend, shape):
    X, y, X_test, _ = make_gaussian(*shape, separation=3, n_test=50)
    X[:, 0], X_test[:10] = 4.0, 100 * X_test[:10]  # a dropped column, and rows with clipped logits
    model = PaperPreVal(backend=backend).fit(X + 0.5, y)
    expected = naive.compute_paper_probabilities(X + 0.5, y, X_test + 0.5)
    np.testing.assert_allclose(model.predict_proba(X_test + 0.5), expected, atol=1e-3)
    assert not model.coef_[:, 0].any()
    assert len(model.path_) == 10


@pytest.mark.parametrize("shape", [(500, 30, 2), (8000, 40, 5), (100, 400, 2), (150, 300, 4)])
def test_paper_model_matches_aeon(backend, shape):
    X, y, X_test, _ = make_gaussian(*shape, separation=3)
    with warnings.catch_warnings(action="ignore"):
        aeon_classifiers = pytest.importorskip("aeon.classification.sklearn")
        reference = aeon_classifiers.PrevalidatedRidgeClassifier().fit(X, y)
    assert_same_model(PaperPreVal(backend=backend).fit(X, y), reference, X_test, 0.01)


def test_paper_model_accepts_lambdas_and_sparse_input():
    X, y, *_ = make_gaussian(80, 20, 3)
    model = PaperPreVal([0.5, 50]).fit(X, y)
    assert model.path_[:, 0].tolist() == [0.5, 50]
    assert_same_model(model, PaperPreVal(model.lambda_).fit(sparse.csc_array(X), y), X)


@pytest.mark.parametrize("mean", [0, 300])
@pytest.mark.parametrize("shape", [(4000, 120, 3), (300, 900, 3), (500, 500, 2)])
@pytest.mark.parametrize("separation", [2, 12])
def test_float32_and_newton_method_do_not_change_model(monkeypatch, shape, mean, separation):
    X, y, X_test, _ = make_gaussian(*shape, separation=separation)
    default_model = PaperPreVal().fit(X + mean, y)
    monkeypatch.setattr("preval._fit.plan._MAX_FLOAT64_OPERATIONS", np.inf)
    monkeypatch.setattr("preval._fit.paper._MAX_NEWTON_STEPS", 0)
    assert_same_model(default_model, PaperPreVal().fit(X + mean, y), X_test + mean, 2e-3)
