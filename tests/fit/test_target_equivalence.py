"""A target gets the same model alone, as a column of a label matrix, and in ``fit_many``."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preval import PreVal, fit_many

TRAITS = ["skewed", "weights", "groups", "sites", "outlier", "missing", "units", "strong column"]


def make_problem(n, p, seed, traits):
    """Return X, binary targets from noise to separable, a multiclass one, weights and groups."""
    rng = np.random.default_rng(seed)
    X = rng.lognormal(size=(n, p)) if "skewed" in traits else rng.normal(size=(n, p))
    coefficients = rng.normal(size=(p, 4)) / np.sqrt(p)
    if "strong column" in traits:
        coefficients[rng.integers(p, size=4), range(4)] = 2
    logits = (X - X.mean()) @ coefficients * [0, 1, 4, 30] + rng.logistic(size=(n, 4))
    Y = (logits > np.quantile(logits, [0.5, 0.85, 0.6, 0.4], axis=0).diagonal()).astype(int)
    if "units" in traits:
        X[:, : p // 3] *= 1e-3
    if "outlier" in traits:
        X[rng.integers(n)] *= 1e3
    if "missing" in traits and "outlier" not in traits:  # a matrix imputes once for all labels
        X[rng.random(n) < 0.3, -1] = np.nan
    weights = rng.uniform(0.3, 2, n) if "weights" in traits else None
    groups = np.arange(n) // 3 if "groups" in traits else None
    groups = np.arange(n) % 5 if "sites" in traits else groups
    return X, Y, Y[:, 2] + Y[:, 3], (weights, groups)


def assert_targets_are_equivalent(X, Y, y, vectors, backend="numpy"):
    """Return the separate binary models. Labels are not mixed, since that needs a matrix."""
    model = PreVal(backend=backend)
    separate = [PreVal(backend=backend).fit(X, labels, *vectors) for labels in (*Y.T, y)]
    for alone, together in zip(separate, fit_many(X, [*Y.T, y], model, *vectors), strict=True):
        np.testing.assert_allclose(together.predict_proba(X), alone.predict_proba(X), atol=1e-6)
        np.testing.assert_allclose(together.loo_proba_, alone.loo_proba_, atol=1e-6)
    matrix = model.set_params(calibration="scale").fit(X, Y, *vectors)
    for index in range(Y.shape[1]):
        alone = PreVal(backend=backend, calibration="scale").fit(X, Y[:, index], *vectors)
        expected = alone.predict_proba(X)[:, 1]
        np.testing.assert_allclose(matrix.predict_proba(X)[:, index], expected, atol=1e-6)
        np.testing.assert_allclose(matrix.loo_proba_[:, index], alone.loo_proba_[:, 1], atol=1e-5)
        assert matrix.lambda_[index] == pytest.approx(alone.lambda_)
    return separate[:-1]


@pytest.mark.filterwarnings("ignore:X has .* outlier rows")
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([(90, 4), (400, 12), (1500, 40), (500, 90), (80, 300)]),
    st.integers(0, 10**6),
    st.sets(st.sampled_from(TRAITS), max_size=3),
)
def test_model_is_independent_of_other_targets(shape, seed, traits):
    assert_targets_are_equivalent(*make_problem(*shape, seed, traits))


@pytest.mark.parametrize("shape", [(1200, 10), (5000, 20), (900, 100)])
def test_refined_model_is_independent_of_other_targets(backend, shape):
    models = assert_targets_are_equivalent(*make_problem(*shape, 0, ["skewed"]), backend)
    assert sum(model.logistic_share_ > 0 for model in models) >= 2
