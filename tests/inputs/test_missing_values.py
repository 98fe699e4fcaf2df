"""A fit with missing values equals the fit to an explicitly imputed matrix."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from preval import PreVal
from tests.support import (
    SHAPES,
    assert_same_model,
    compute_log_loss,
    make_gaussian,
    make_shaped,
    measure_peak_bytes,
)


def add_missing_values(X, fraction=0.15, columns=slice(1, 8, 3), seed=0):
    X = X.copy()
    X[:, columns] = np.where(
        np.random.default_rng(seed).random(X[:, columns].shape) < fraction, np.nan, X[:, columns]
    )
    return X


def impute_reference(X, train, indicator_columns, weights=None):
    means = np.ma.average(np.ma.masked_invalid(train), axis=0, weights=weights).filled(0)
    return np.hstack([np.where(np.isnan(X), means, X), np.isnan(X[:, indicator_columns])])


def get_indicator_columns(model):
    return [int(name.split()[0][1:]) for name in model.term_names_ if name.endswith("is missing")]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("max_memory", [None, 5e6])
@pytest.mark.parametrize("shape", [(1500, 70), (90, 1500)])
def test_every_source_matches_fit_on_imputed_matrix(fit, shape, max_memory, weighted):
    """A small ``max_memory`` splits X into blocks, each of which is imputed as it is read."""
    X, y, X_test, _ = make_gaussian(*shape, 3, separation=5, n_test=50)
    indicator_columns = [1, 40, shape[1] - 1]
    X, X_test = (
        add_missing_values(X + 3, 0.25, indicator_columns),
        add_missing_values(X_test + 3, 0.1, slice(None)),
    )
    X[5, 2] = np.nan  # too rare for an indicator
    weights = np.arange(len(y)) % 4 if weighted else None
    model = fit(X, y, weights=weights, max_memory=max_memory, dtype="float64")
    assert get_indicator_columns(model) == indicator_columns
    expected = PreVal(dtype="float64").fit(
        impute_reference(X, X, indicator_columns, weights), y, weights
    )
    assert_same_model(
        expected, model, impute_reference(X_test, X, indicator_columns, weights), 1e-6, X_test
    )
    np.testing.assert_allclose(model.loo_proba_, expected.loo_proba_, atol=1e-6)
    assert model.n_features_in_ == shape[1]


@pytest.mark.parametrize(
    "options", [{"solver": "cg"}, {"class_weight": {0: 3, 1: 1, 2: 1}}, {"standardize": False}]
)
@pytest.mark.parametrize("shape", SHAPES)
def test_imputation_with_non_default_options(fit, shape, options):
    X, y, *_ = make_shaped(shape)
    X, weights = (
        add_missing_values(X),
        np.where(y == 0, 3.0, 1.0) if "class_weight" in options else None,
    )
    model = fit(X, y, **options)
    imputed = impute_reference(X, X, get_indicator_columns(model), weights)
    assert_same_model(fit(imputed, y, **options), model, imputed, 1e-5, X)


@pytest.mark.parametrize("shape", SHAPES)
def test_imputation_with_groups_and_hdf5_store(shape, tmp_path):
    X, y, *_ = make_shaped(shape)
    X, groups = add_missing_values(X), np.arange(len(y)) // 3
    with pytest.importorskip("h5py").File(tmp_path / "X.h5", "w") as file:
        store = file.create_dataset("X", data=X)
        model = PreVal().fit(store, y, groups=groups)
        imputed = impute_reference(X, X, get_indicator_columns(model))
        assert_same_model(PreVal().fit(imputed, y, groups=groups), model, imputed, X_b=store)


def test_imputation_with_batches_shuffled_between_passes():
    X, y, *_ = make_shaped("tall")
    X, rng, orders = add_missing_values(X), np.random.default_rng(0), []

    class ShuffledBatches:
        def __iter__(self):
            orders.append(rng.permutation(len(y)))
            return iter([(X[part], y[part]) for part in np.split(orders[-1], 4)])

    model, expected = PreVal().fit_batches(ShuffledBatches()), PreVal().fit(X, y)
    assert_same_model(model, expected, X)
    np.testing.assert_allclose(model.loo_proba_, expected.loo_proba_[orders[-1]], atol=1e-7)


def test_imputation_on_gpu(cupy):
    X, y, *_ = make_shaped("tall")
    X = add_missing_values(X)
    proba = PreVal().fit(cupy.asarray(X), y).predict_proba(cupy.asarray(X))
    np.testing.assert_allclose(cupy.asnumpy(proba), PreVal().fit(X, y).predict_proba(X), atol=1e-7)


def to_masked_array(X):
    return np.ma.masked_array(np.nan_to_num(X, nan=1e20), np.isnan(X))


def to_frame(X):
    return pytest.importorskip("pandas").DataFrame(X)


def to_nullable_columns(X):
    return {f"x{index}": np.where(np.isnan(x), None, x).tolist() for index, x in enumerate(X.T)}


CONVERTERS = {
    "None": lambda X: np.where(np.isnan(X), None, X).tolist(),
    "masked": to_masked_array,
    "masked integers": lambda X: np.ma.masked_equal(np.nan_to_num(X, nan=-99).astype(int), -99),
    "masked objects": lambda X: to_masked_array(X).astype(object),
    "masked rows": lambda X: list(to_masked_array(X)),
    "float32": lambda X: X.astype("f4"),
    "fortran": np.asfortranarray,
    "csc": sparse.csc_array,
    "nullable": lambda X: to_frame(X).convert_dtypes(),
    "NA in objects": lambda X: to_frame(X).convert_dtypes().astype(object),
    "text": lambda X: to_frame(X).astype(str),
    "polars": lambda X: pytest.importorskip("polars").DataFrame(to_nullable_columns(X)),
    "arrow": lambda X: pytest.importorskip("pyarrow").table(to_nullable_columns(X)),
}


@pytest.mark.parametrize("container", CONVERTERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_missing_value_representations_give_same_model(container, shape):
    X, y, *_ = make_shaped(shape)
    X = add_missing_values(np.round(8 * X))
    converted = CONVERTERS[container](X)
    assert_same_model(PreVal().fit(X, y), PreVal().fit(converted, y), X, 1e-6, converted)


@pytest.mark.filterwarnings("ignore:These columns of X got no useful term")
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(8, 80), st.integers(1, 30), st.floats(0, 1), st.integers(0, 99))
def test_terms_and_logits_agree_for_any_missingness_pattern(n, p, fraction, seed):
    X, y, *_ = make_gaussian(n, p, seed=seed)
    X = add_missing_values(X, fraction, slice(None), seed)
    model = PreVal().fit(X, y)
    terms, is_known = model.to_terms(X), ~np.isnan(X)
    np.testing.assert_array_equal(terms[:, :p][is_known], X[is_known])
    np.testing.assert_array_equal(terms[:, p:], ~is_known[:, get_indicator_columns(model)])
    logits = terms @ model.coef_[0] + model.intercept_[0]
    np.testing.assert_allclose(model.decision_function(X), logits, atol=1e-9)


@pytest.mark.filterwarnings("ignore:These columns of X got no useful term")
@pytest.mark.parametrize("value", [0.1, 1e9 + 0.1, np.nan])
def test_a_constant_or_empty_column_has_no_effect(fit, value):
    X, y, *_ = make_gaussian(3000, 5)
    X[:, 1] = value
    model = fit(add_missing_values(X), y, weights=np.linspace(0.3, 1, len(y)))
    assert model.coef_[0, 1] == 0
    assert list(model.ignored_features_) == [1] * int(np.isnan(value))


def test_many_columns_missing_at_random_get_no_indicators():
    for n, p, k in [(2000, 50, 2), (60, 5000, 2), (400, 2000, 20)]:
        X, y, *_ = make_gaussian(n, p, k)
        assert not get_indicator_columns(PreVal().fit(add_missing_values(X, 0.1, slice(None)), y))


@pytest.mark.parametrize("fraction", [0.3, 0.005])
def test_informative_missingness_is_detected_among_many_columns(fraction):
    X, y, *_ = make_gaussian(8000, 50, separation=0)
    X = add_missing_values(X, 0.1, slice(1, None))
    X[(y == 1) & (np.random.default_rng(1).random(len(y)) < 2 * fraction), 0] = np.nan
    model = PreVal().fit(X, y)
    assert get_indicator_columns(model) == [0]
    assert model.coef_[0, -1] > 0


def test_jointly_informative_missingness_is_detected():
    """As in proteomics, where a low-abundance protein is often not detected."""
    X, y, X_test, y_test = make_gaussian(80, 2000, separation=0)
    rng = np.random.default_rng(1)
    rates = 0.3 + 0.05 * rng.normal(size=(2, 2000))
    X[rng.random(X.shape) < rates[y]] = X_test[rng.random(X_test.shape) < rates[y_test]] = np.nan
    assert PreVal().fit(X, y).score(X_test, y_test) > 0.8


def test_indicator_selection_does_not_leak_labels():
    accuracies = []
    for seed in range(12):
        X, y, *_ = make_gaussian(60, 1000, separation=0, seed=seed)
        accuracies.append(
            PreVal().fit(add_missing_values(X, 0.3, slice(None), seed), y).loo_accuracy_
        )
    assert np.mean(accuracies) < 0.58


@pytest.mark.parametrize("shape", SHAPES)
def test_outlier_row_does_not_bias_imputation(fit, shape):
    X, y, X_test, y_test = make_shaped(shape)
    X, X_test = (
        add_missing_values(X + 5, 0.2, slice(None)),
        add_missing_values(X_test + 5, 0.2, slice(None), 1),
    )
    with_outlier = X.copy()
    with_outlier[7] *= 1e5
    assert (
        compute_log_loss(fit(with_outlier, y), X_test, y_test)
        < compute_log_loss(fit(X, y), X_test, y_test) + 0.03
    )


def test_infinity_is_rejected_alongside_missing_values(fit):
    X, y, *_ = make_shaped("tall")
    X = add_missing_values(X)
    model = fit(X, y)
    X[200, 4] = np.inf
    for action in (lambda: fit(X, y), lambda: model.predict(X)):
        with pytest.raises(ValueError, match="infinity at row 200, column 4"):
            action()


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, to_frame])
def test_predict_warns_if_complete_column_is_all_missing(container):
    X, y, X_test, _ = make_shaped("tall")
    model = PreVal().fit(container(add_missing_values(X, columns=[1])), y)
    X_test[:, 1] = X_test[1:, 2] = np.nan
    model.predict(container(X_test))  # column 1 had missing values in training; 2 has a value
    X_test[0, 2] = np.nan
    model.predict(container(X_test[:3]))
    with pytest.warns(UserWarning, match=r"Columns \[2\] .* all 200 rows"):
        model.predict(container(X_test))


@pytest.mark.parametrize("shape", [(60_000, 300), (300, 60_000)])
@pytest.mark.parametrize("container", [np.asarray, np.ma.masked_invalid])
def test_imputation_does_not_copy_all_of_x(shape, container, monkeypatch):
    monkeypatch.setattr("preval._runtime.memory.READ_CHUNK_BYTES", 4 << 20)
    X, y, *_ = make_gaussian(*shape, 3, n_test=1)
    X, model = container(add_missing_values(X, 0.05, slice(None))), PreVal()
    assert measure_peak_bytes(lambda: model.fit(X, y)) < 0.5 * X.nbytes
    assert measure_peak_bytes(lambda: model.predict_proba(X)) < 0.3 * X.nbytes
