"""Label matrices and ``fit_many``, compared with a separate fit for each target."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit

import preval
from preval import PreVal, fit_many
from preval._ridge import row_gram, sums
from tests.support import (
    assert_same_model,
    compute_log_loss,
    make_gaussian,
    make_skewed,
    measure_peak_bytes,
)

SHAPES = {"tall": (400, 15), "wide": (70, 200)}


def make_multilabel(n, p, k=5, seed=0, rank=None, n_test=1000):
    """Return labels of varying frequency and difficulty. ``rank`` limits the rank of the logits."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(n + n_test, 8))
    X = factors @ rng.normal(size=(8, p)) / 3 + rng.normal(size=(n + n_test, p))
    signal = factors if rank is None else X @ rng.normal(size=(p, rank)) * np.sqrt(4 / p)
    logits = signal @ rng.normal(size=(signal.shape[1], k)) * np.linspace(0.3, 1, k)
    Y = (logits + rng.logistic(size=logits.shape) > np.linspace(0, 2, k)).astype(int)
    return X[:n], Y[:n], X[n:], Y[n:]


def compute_binary_log_loss(proba, Y):
    return -np.log(np.where(Y, proba, 1 - proba)).mean()


def fit_separately(X, Y, options, *fit_args):
    return [PreVal(**options).fit(X, y, *fit_args) for y in Y.T]


RIDGE_OPTIONS = {"lambdas": 30.0, "refine": False, "calibration": "scale"}
GROUPS = {
    "none": lambda n: None,
    "small": lambda n: np.arange(n) // 3,
    "large": lambda n: np.arange(n) % 3,
}


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("shape", [(400, 15), (70, 200), (1800, 10)])
def test_each_label_matches_separate_ridge_fit(backend, shape, groups):
    X, Y, X_test, _ = make_multilabel(*shape, 11)
    fit_args = np.arange(len(Y)) % 4 / 2, GROUPS[groups](len(Y))
    model = PreVal(backend=backend, **RIDGE_OPTIONS).fit(X, Y, *fit_args)
    for target_index, separate in enumerate(fit_separately(X, Y, RIDGE_OPTIONS, *fit_args)):
        cosine = model.coef_[target_index] @ separate.coef_[0] / np.linalg.norm(separate.coef_[0])
        assert cosine == pytest.approx(np.linalg.norm(model.coef_[target_index]), rel=1e-9)
        proba = model.predict_proba(X_test)[:, target_index]
        np.testing.assert_allclose(proba, separate.predict_proba(X_test)[:, 1], atol=0.02)
        np.testing.assert_allclose(
            model.loo_proba_[:, target_index], separate.loo_proba_[:, 1], atol=0.02
        )


@pytest.mark.parametrize("solver", ["gram", "cg"])
@pytest.mark.parametrize("shape", SHAPES)
def test_model_is_independent_of_container(fit, shape, solver):
    X, Y, X_test, _ = make_multilabel(*SHAPES[shape], 9)
    X, w = np.where(X > 2, np.nan, np.exp(X / 2)), np.arange(len(Y)) % 3 + 1
    Y = np.where((np.arange(len(Y)) % 5 == 0)[:, None] & (np.arange(9) > 6), np.nan, Y)
    # Sparse X uses a different preconditioner, which changes the search's initial penalty.
    options = {} if solver == "gram" else {"solver": solver, "lambdas": 100.0, "standardize": False}
    model, expected = fit(X, Y, weights=w, **options), PreVal(**options).fit(X, Y, w)
    tolerance = 2e-3 if solver == "gram" else 0.05
    assert_same_model(model, expected, np.exp(X_test / 2), tolerance)
    np.testing.assert_allclose(model.loo_proba_, expected.loo_proba_, atol=tolerance)


def test_multilabel_model_follows_sklearn_conventions(tmp_path):
    pandas = pytest.importorskip("pandas")
    X, Y, X_test, Y_test = make_multilabel(300, 10, 2)
    frame = pandas.DataFrame(Y > 0, columns=["sport", "news"])
    model = PreVal().fit(X, frame)
    proba = model.predict_proba(X_test)
    assert (model.classes_.tolist(), proba.shape) == (["sport", "news"], (1000, 2))
    np.testing.assert_allclose(proba, expit(model.decision_function(X_test)))
    np.testing.assert_allclose(np.log(proba), model.predict_log_proba(X_test))
    np.testing.assert_array_equal(model.predict(X_test), (proba > 0.5).astype("i8"), strict=True)
    assert model.score(X_test, Y_test) == ((proba > 0.5) == Y_test).all(axis=1).mean()
    assert model.loo_log_loss_ == pytest.approx(
        compute_binary_log_loss(model.loo_proba_, Y), rel=1e-4
    )
    assert model.loo_accuracy_ == ((model.loo_proba_ > 0.5) == Y).all(axis=1).mean()
    with pytest.raises(ValueError, match="same order"):
        model.score(X, frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match="another order"):
        model.fit(pandas.DataFrame(X), frame[::-1])
    model.save(tmp_path / "model")
    for restored in (preval.load(tmp_path / "model"), model.to_sklearn()):
        assert_same_model(model, restored, X_test, 1e-12)
        np.testing.assert_array_equal(restored.predict(X_test), model.predict(X_test))
    for Y_variant in (Y.tolist(), sparse.csc_array(Y), frame.convert_dtypes(), Y.astype("f4")):
        assert_same_model(PreVal().fit(X, Y_variant), model, X_test, 0)
    assert model.fit(X, Y[:, 0]).predict(X).shape == (300,)


def test_multilabel_prediction_supports_device_and_dask_arrays(cupy):
    X, Y, *_ = make_multilabel(100, 10)
    model, lazy = PreVal().fit(X, Y), pytest.importorskip("dask.array").from_array(X, (30, 10))
    for method in (model.predict, model.predict_proba, model.predict_log_proba):
        np.testing.assert_allclose(cupy.asnumpy(method(cupy.asarray(X))), method(X))
        np.testing.assert_allclose(method(lazy).compute(), method(X))


def test_shared_penalties_do_not_degrade_log_loss(monkeypatch):
    X, Y, X_test, Y_test = make_multilabel(400, 100, 20)
    per_label = PreVal().fit(X, Y)
    monkeypatch.setattr("preval._fit.penalty.selection._MAX_CHEAP_PASS", 0)
    shared = PreVal().fit(X, Y)
    assert len(set(shared.lambda_)) < len(set(per_label.lambda_))
    losses = [
        compute_binary_log_loss(model.predict_proba(X_test), Y_test)
        for model in (shared, per_label)
    ]
    assert losses[0] < 1.005 * losses[1]


def test_penalty_is_selected_per_label():
    X, y, *_ = make_gaussian(300, 100, separation=0)
    model = PreVal().fit(X, np.column_stack([X.sum(axis=1) > 0, y]))
    assert model.lambda_[1] > 5 * model.lambda_[0]
    assert all(
        penalty in path[:, 0] for penalty, path in zip(model.lambda_, model.path_, strict=True)
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_degenerate_labels_predict_base_rate(shape):
    X, Y, X_test, _ = make_multilabel(*SHAPES[shape])
    n = len(Y)
    degenerate = np.column_stack([np.zeros(n), np.arange(n) == 3, np.ones(n), np.full(n, np.nan)])
    proba = PreVal().fit(X, np.hstack([degenerate, Y])).predict_proba(X_test)
    np.testing.assert_allclose(proba[:, :4], [[0.1 / n, 1 / n, 1 - 0.1 / n, 0.5]] * 1000)
    np.testing.assert_allclose(proba[:, 4:], PreVal().fit(X, Y).predict_proba(X_test), atol=1e-6)
    assert not PreVal().fit(X, degenerate).coef_.any()


@pytest.mark.parametrize("shape", SHAPES)
def test_missing_label_excludes_row_for_that_target(shape):
    X, Y, X_test, _ = make_multilabel(*SHAPES[shape])
    is_known = np.random.default_rng(0).random(Y.shape) < np.where(Y, 0.9, 0.5)
    model = PreVal(**RIDGE_OPTIONS).fit(X, np.ma.masked_array(Y, ~is_known))
    for target_index, rows in enumerate(is_known.T):
        expected = (
            PreVal(**RIDGE_OPTIONS).fit(X[rows], Y[rows, target_index]).predict_proba(X_test)[:, 1]
        )
        np.testing.assert_allclose(
            model.predict_proba(X_test)[:, target_index], expected, atol=5e-3
        )
    np.testing.assert_array_equal(model.loo_labels_, np.where(is_known, Y, -1))
    assert model.loo_log_loss_ == pytest.approx(
        compute_binary_log_loss(model.loo_proba_[is_known], Y[is_known]), 1e-4
    )


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_labels_are_refined(backend, convert):
    X, y, X_test, y_test = make_skewed(3000, 12, 6)
    Y, Y_test = np.eye(6)[y], np.eye(6)[y_test]
    model, ridge = (
        PreVal(backend=backend, refine=refine).fit(convert(X), Y) for refine in (True, False)
    )
    separate = np.column_stack([m.predict_proba(X_test)[:, 1] for m in fit_separately(X, Y, {})])
    loss = compute_binary_log_loss(model.predict_proba(X_test), Y_test)
    assert loss < min(
        1.02 * compute_binary_log_loss(separate, Y_test),
        0.95 * compute_binary_log_loss(ridge.predict_proba(X_test), Y_test),
    )
    assert model.loo_log_loss_ == pytest.approx(loss, rel=0.12)
    assert np.median(model.logistic_share_) > 0.5


@pytest.mark.parametrize(("rank", "max_loss_ratio"), [(2, 0.98), (60, 1.005)])
def test_mixing_improves_correlated_labels_without_degrading_others(rank, max_loss_ratio):
    X, Y, X_test, Y_test = make_multilabel(600, 100, 20, rank=rank)
    mixed, unmixed = (PreVal(calibration=kind).fit(X, Y) for kind in ("auto", "scale"))
    assert compute_binary_log_loss(
        mixed.predict_proba(X_test), Y_test
    ) < max_loss_ratio * compute_binary_log_loss(unmixed.predict_proba(X_test), Y_test)


@pytest.mark.parametrize("jitter", [0, 0.01])
def test_duplicates_do_not_leak_labels(jitter):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(60, 500)).repeat(3, 0), (rng.random((60, 8)) < 0.5).repeat(3, 0)
    assert PreVal().fit(X + jitter * rng.normal(size=X.shape), Y).loo_log_loss_ > 0.64


def test_multilabel_fit_handles_outlier_and_low_variance_columns():
    X, Y, X_test, Y_test = make_multilabel(400, 30)
    expected = compute_binary_log_loss(PreVal().fit(X, Y).predict_proba(X_test), Y_test)
    X[7] *= 1e4
    X, X_test = (
        np.hstack([A * 1e-3, np.random.default_rng(1).normal(size=(len(A), 40))])
        for A in (X, X_test)
    )
    assert (
        compute_binary_log_loss(PreVal().fit(X, Y).predict_proba(X_test), Y_test) < 1.12 * expected
    )


def test_fit_many_handles_class_of_rows_that_are_outliers_for_other_targets():
    X, Y, *_ = make_multilabel(200, 10)
    X[:2] *= 1e5
    is_outlier = np.arange(200) < 2
    model = fit_many(X, [*Y.T, is_outlier])[-1]
    assert_same_model(model, PreVal().fit(X, is_outlier), X, 1e-6)


@pytest.mark.parametrize("shape", SHAPES)
def test_fit_many_log_loss_matches_separate_fits_for_many_targets(shape):
    X, Y, X_test, Y_test = make_multilabel(*SHAPES[shape], 30)
    pairs = zip(fit_many(X, [*Y.T]), fit_separately(X, Y, {}), Y_test.T, strict=True)
    ratios = [
        compute_log_loss(model, X_test, y) / compute_log_loss(separate, X_test, y)
        for model, separate, y in pairs
    ]
    assert np.mean(ratios) < 1.005
    assert max(ratios) < 1.02


def test_multilabel_fit_handles_label_within_one_group():
    X, Y, *_ = make_multilabel(300, 10)
    groups = np.arange(300) // 10
    Y[:, 2] = groups == 0
    model = PreVal(calibration="scale").fit(X, Y, groups=groups)
    separate = PreVal().fit(X, Y[:, 2], groups=groups)
    np.testing.assert_allclose(
        model.predict_proba(X)[:, 2], separate.predict_proba(X)[:, 1], atol=1e-6
    )


def test_multilabel_fit_respects_max_memory():
    X, Y, X_test, Y_test = make_multilabel(12_000, 30, 400)
    Y, model = sparse.csr_array(Y), PreVal(max_memory=2.5e7)
    assert measure_peak_bytes(lambda: model.fit(X, Y)) < 2.5e7
    assert model.loo_proba_.shape == (len(model.loo_rows_), 400)
    loss = compute_binary_log_loss(model.predict_proba(X_test), Y_test)
    assert model.loo_log_loss_ == pytest.approx(loss, rel=0.04)


def make_named_targets(Y):
    return {
        "two": np.array(["no", "yes"])[Y[:, 0]],
        "three": Y[:, 1] + Y[:, 2],
        "rare": Y[:, 4] > 0,
    }


@pytest.mark.parametrize(
    "options",
    [{}, {"solver": "cg"}, {"class_weight": "balanced"}, {"max_features": 3}, {"unpenalized": [0]}],
    ids=str,
)
@pytest.mark.parametrize("shape", SHAPES)
def test_fit_many_matches_separate_fits(backend, shape, options):
    X, Y, X_test, Y_test = make_multilabel(*SHAPES[shape])
    fit_args = np.arange(len(Y)) % 3 + 1, np.arange(len(Y)) // 2
    template = PreVal(backend=backend, **options)
    models = fit_many(X, make_named_targets(Y), template, *fit_args)
    for (name, y), y_test in zip(
        make_named_targets(Y).items(), make_named_targets(Y_test).values(), strict=True
    ):
        separate, codes = (
            PreVal(**options).fit(X, y, *fit_args),
            np.unique(y_test, return_inverse=True)[1],
        )
        assert compute_log_loss(models[name], X_test, codes) < 1.02 * compute_log_loss(
            separate, X_test, codes
        )
        np.testing.assert_array_equal(models[name].classes_, separate.classes_, strict=True)
        assert vars(models[name]).keys() == vars(separate).keys()
        assert models[name].loo_log_loss_ == pytest.approx(separate.loo_log_loss_, rel=0.06)
    assert not hasattr(template, "coef_")


def test_fit_many_refines_and_fits_degenerate_targets_separately():
    X, y, X_test, y_test = make_skewed(600, 6, 4)
    degenerate = [
        np.arange(600) % 100,
        np.minimum(np.arange(600), 1),
        np.where(np.arange(600) == 0, 9, y),
    ]
    refined, *others = fit_many(X, [y, *degenerate])
    assert compute_log_loss(refined, X_test, y_test) < 1.02 * compute_log_loss(
        PreVal().fit(X, y), X_test, y_test
    )
    for model, labels in zip(others, degenerate, strict=True):
        assert_same_model(model, PreVal().fit(X, labels), X_test)


@pytest.mark.parametrize(
    ("shape", "module", "name"),
    [("wide", row_gram, "_compute_grams"), ("tall", sums, "sum_by_response")],
)
def test_gram_matrix_is_computed_once(shape, module, name, monkeypatch):
    X, Y, *_ = make_multilabel(*SHAPES[shape], 30)
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(1) or original(*args))
    fit_many(X, [*Y.T, Y[:, 0] + Y[:, 1]])
    assert len(calls) == 1


def test_fit_many_preserves_container_type_and_validates_targets():
    pandas, polars = map(pytest.importorskip, ["pandas", "polars"])
    X, Y, *_ = make_multilabel(100, 5)
    targets = make_named_targets(Y)
    for frame in (pandas.DataFrame(targets), polars.DataFrame(targets)):
        assert list(fit_many(X, frame)) == list(targets)
    assert [type(fit_many(X, kind(Y.T))) for kind in (list, tuple)] == [list, tuple]
    for invalid_targets, message in [
        (Y, "list\\(Y.T\\)"),
        ({}, "empty"),
        (targets | {"short": Y[1:, 0]}, "Target 'short'.*99"),
        (targets | {"constant": 0 * Y[:, 0]}, "Target 'constant'.*one class"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fit_many(X, invalid_targets)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(4, 90), st.integers(1, 40), st.integers(2, 10), st.floats(0, 1), st.integers(0, 99)
)
def test_small_label_matrices_give_probabilities_in_open_unit_interval(
    n, p, k, positive_fraction, seed
):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)).round(seed % 3)
    Y = np.where(
        rng.random((n, k)) < seed % 2 * 0.3, np.nan, rng.random((n, k)) < positive_fraction
    )
    groups = None if seed % 4 else np.arange(n) % 3
    model = PreVal().fit(X, Y, np.arange(n) % 7 < 6, groups)
    proba = model.predict_proba(X)
    assert ((proba > 0) & (proba < 1)).all()
