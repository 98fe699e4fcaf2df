"""Seeded property tests: transformations under which the model is invariant."""

from unittest.mock import patch

import numpy as np
import pytest
from scipy import sparse

from preval import PreVal
from tests.support import assert_same_model, make_gaussian

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


@st.composite
def draw_problem(draw, shapes=((20, 4), (150, 10), (40, 41), (30, 120), (7000, 8))):
    (n, p), k = draw(st.sampled_from(shapes)), draw(st.integers(2, 5))
    seed = draw(st.integers(0, 2**31))
    X, y, X_test, _ = make_gaussian(n, p, k, separation=draw(st.floats(0, 8)), seed=seed, n_test=30)
    rng = np.random.default_rng(seed)
    X = X * rng.lognormal(size=p) * (rng.random((n, p)) < draw(st.sampled_from([1, 0.6])))
    if n > 3 * p and draw(st.booleans()):  # skewed columns, which trigger refinement
        X, X_test = (np.exp(A / X.std(0) / 2) for A in (X, X_test))
    X[:, 0] = rng.normal(size=n) + y  # prevents duplicate rows
    fit_params = {}
    if draw(st.booleans()):
        fit_params["sample_weight"] = rng.integers(4, size=n) + (np.arange(n) < 10)
    if draw(st.booleans()):
        fit_params["groups"] = rng.permutation(n) % draw(st.sampled_from([4, n // 3]))
    return X, y, X_test, fit_params, rng


def make_property_test(**options):
    settings = hypothesis.settings(max_examples=40, derandomize=True, deadline=None, database=None)
    return lambda test: settings(hypothesis.given(problem=draw_problem(**options))(test))


@make_property_test()
def test_model_is_invariant_to_row_order(problem):
    X, y, X_test, fit_params, rng = problem
    order = rng.permutation(len(y))
    model = PreVal().fit(X, y, **fit_params)
    shuffled = PreVal().fit(X[order], y[order], **{k: v[order] for k, v in fit_params.items()})
    assert_same_model(model, shuffled, X_test, 1e-6)
    np.testing.assert_allclose(shuffled.loo_proba_, model.loo_proba_[order], atol=1e-6)


@make_property_test()
def test_model_is_invariant_to_column_order(problem):
    X, y, X_test, fit_params, rng = problem
    order = rng.permutation(X.shape[1])
    other = PreVal().fit(X[:, order], y, **fit_params)
    assert_same_model(PreVal().fit(X, y, **fit_params), other, X_test, 1e-3, X_test[:, order])


@make_property_test()
def test_model_is_invariant_to_label_and_group_names(problem):
    X, y, X_test, fit_params, rng = problem
    names, model = rng.permutation(y.max() + 1), PreVal().fit(X, y, **fit_params)
    renamed = {key: (-v).astype(str) if key == "groups" else v for key, v in fit_params.items()}
    other = PreVal().fit(X, names[y].astype(str), **renamed)
    columns = np.searchsorted(other.classes_, names[model.classes_].astype(str))
    np.testing.assert_allclose(
        other.predict_proba(X_test)[:, columns], model.predict_proba(X_test), atol=1e-6
    )


@make_property_test()
def test_model_is_invariant_to_scale_and_offset(problem):
    X, y, X_test, fit_params, rng = problem
    scale, offset = 10 ** rng.uniform(-15, 15), 100 * rng.normal(size=X.shape[1])
    other = PreVal().fit((X + offset) * scale, y, **fit_params)
    assert_same_model(
        PreVal().fit(X, y, **fit_params), other, X_test, 1e-3, (X_test + offset) * scale
    )


@make_property_test(shapes=((20, 4), (150, 10), (40, 41), (30, 120)))
def test_primal_and_dual_solvers_agree(problem):
    X, y, X_test, fit_params, _ = problem
    models = []
    for is_wide in (False, True):
        with patch("preval._ridge.dual.is_wide", return_value=is_wide):
            models.append(PreVal(refine=False).fit(X, y, **fit_params))
    assert_same_model(*models, X_test, 1e-6)


@make_property_test()
def test_sparse_and_dense_inputs_agree(problem):
    X, y, X_test, fit_params, _ = problem
    other = PreVal().fit(sparse.csr_array(X), y, **fit_params)
    assert_same_model(
        PreVal().fit(X, y, **fit_params), other, X_test, 1e-6, sparse.csr_array(X_test)
    )


@pytest.mark.parametrize("n", [900, 9000])
def test_sampling_and_folds_of_discrete_rows_are_scale_invariant(n):
    X, y, X_test, _ = make_gaussian(n, 12, 4, separation=4)
    X, X_test = (np.round(np.exp(A / 2)) for A in (X, X_test))
    model, other = (PreVal(refine=False).fit(X * scale, y) for scale in (1, 0.37))
    np.testing.assert_allclose(model.path_[:, 1], other.path_[:, 1])
    assert_same_model(model, other, X_test, 1e-7, X_test * 0.37)
