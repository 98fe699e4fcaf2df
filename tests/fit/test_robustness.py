"""Common data characteristics that cause silent errors in linear classifiers."""

import numpy as np
import pytest

from preval import PreVal
from tests.support import SHAPES, assert_same_model, compute_log_loss, make_gaussian, make_shaped


@pytest.mark.parametrize("k", [2, 4])
def test_fit_does_not_overfit_noise(backend, k):
    losses, accuracies = [], []
    for seed in range(10):
        X, y, X_test, y_test = make_gaussian(40, 2000, k, separation=0, seed=seed, n_test=200)
        model = PreVal(backend=backend).fit((X - X.mean(0)) / X.std(0), y)
        losses.append(compute_log_loss(model, X_test, y_test))
        accuracies.append(model.loo_accuracy_)
    assert np.mean(losses) < np.log(k) + 0.085
    assert np.mean(accuracies) == pytest.approx(1 / k, abs=0.1)


TRANSFORMS = {
    "tiny": lambda X: X * 1e-12,
    "huge": lambda X: X * 1e12,
    "offset": lambda X: X + 1e6,
    "float32 near 1e20": lambda X: (X * 1e20).astype("f4"),
    "float32 offset": lambda X: (X + 1e3).astype("f4"),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("shape", [(240, 12), (60, 150), (9000, 70), (200, 2000)])
@pytest.mark.parametrize(
    ("backend", "standardize"),
    [("numpy", True), ("numpy", False), ("cupy", True)],
    indirect=["backend"],
)
def test_model_is_invariant_to_scale_and_offset(backend, transform, shape, standardize):
    X, y, X_test, _ = make_gaussian(*shape, 3, separation=4)
    baseline, transformed = (
        PreVal(backend=backend, standardize=standardize).fit(data, y)
        for data in (X, TRANSFORMS[transform](X))
    )
    assert_same_model(baseline, transformed, X_test, 0.005, TRANSFORMS[transform](X_test))


def test_high_variance_noise_column_does_not_degrade_log_loss(backend):
    X, y, X_test, y_test = make_gaussian(100, 501, separation=5)
    noise = np.random.default_rng(1).normal(size=1100) * 1e5
    baseline_loss = compute_log_loss(PreVal().fit(X, y), X_test, y_test)
    X[:, 0], X_test[:, 0] = noise[:100], noise[100:]
    assert (
        compute_log_loss(PreVal(backend=backend).fit(X, y), X_test, y_test) < baseline_loss + 0.03
    )


def test_informative_low_variance_column_is_used(backend):
    X, y, X_test, y_test = make_gaussian(500, 10, separation=0)
    X[:, 0] += 2.5 * y
    X_test[:, 0] += 2.5 * y_test
    scales = np.append(1e-9, np.ones(9))
    loss = compute_log_loss(PreVal(backend=backend).fit(X * scales, y), X_test * scales, y_test)
    assert loss < compute_log_loss(PreVal().fit(X, y), X_test, y_test) + 0.02


@pytest.mark.parametrize("n", [2000, 40_000])
def test_signal_in_difference_of_near_duplicate_columns_is_used(backend, n):
    X, y, X_test, y_test = make_gaussian(n, 30, separation=0)
    for features, labels in ((X, y), (X_test, y_test)):
        features[:, 1] = features[:, 0] + 1e-3 * (features[:, 1] + 3 * labels)
    assert compute_log_loss(PreVal(backend=backend).fit(X, y), X_test, y_test) < 0.25


def test_only_collinear_columns_trigger_small_penalty_evaluation(backend):
    X, y, *_ = make_gaussian(2000, 30)
    with_duplicate = np.c_[X, X[:, 0]]
    paths = [PreVal(backend=backend).fit(features, y).path_ for features in (X, with_duplicate)]
    assert paths[1][0, 0] < paths[0][0, 0] / 10


def test_rare_class_probability_matches_base_rate(backend):
    X, y, X_test, _ = make_gaussian(2000, 20, prior=[0.99, 0.01], n_test=20_000)
    rate = PreVal(backend=backend).fit(X, y).predict_proba(X_test)[:, 1].mean()
    assert rate == pytest.approx(y.mean(), rel=0.25)


@pytest.mark.parametrize("p", [3, 300])
def test_constant_features_give_the_prior(backend, p):
    y = np.arange(100) < 5
    proba = PreVal(backend=backend).fit(np.full((100, p), 0.1), y).predict_proba(np.ones((1, p)))
    np.testing.assert_allclose(proba, [[0.95, 0.05]], atol=1e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_constant_column_has_zero_coefficient(backend, shape):
    X, y, *_ = make_shaped(shape)
    rng = np.random.default_rng(0)
    X[:, 2], X[:, 3] = 0.1, rng.choice([0.3, 0.1 + 0.2], len(y))
    assert not PreVal(backend=backend).fit(X, y, rng.random(len(y))).coef_[:, 2:4].any()


def test_log_loss_has_no_peak_at_interpolation_threshold(backend):
    X, y, X_test, y_test = make_gaussian(130, 100, separation=4)
    sizes = [90, 99, 100, 101, 110, 120, 121]
    losses = [
        compute_log_loss(PreVal(backend=backend).fit(X[:n], y[:n]), X_test, y_test) for n in sizes
    ]
    assert max(losses) < min(losses) + 0.06


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_fit_handles_low_rank_data_with_duplicate_columns(backend, dtype):
    X, y, X_test, y_test = make_gaussian(300, 10)
    loadings = np.tile(np.random.default_rng(0).normal(size=(10, 100)), 2)
    loss = compute_log_loss(
        PreVal(backend=backend, dtype=dtype).fit(X @ loadings, y), X_test @ loadings, y_test
    )
    assert loss < compute_log_loss(PreVal().fit(X, y), X_test, y_test) + 0.02


@pytest.mark.parametrize("n", [2, 4, 6, 200])
@pytest.mark.parametrize("p", [1, 50])
def test_separable_classes_are_never_inverted(backend, n, p):
    X, y, X_test, y_test = make_gaussian(n, p, separation=0)
    model = PreVal(backend=backend).fit(X + 30 * y[:, None], y)
    assert 0 < model.scale_ < 100
    assert model.score(X_test + 30 * y_test[:, None], y_test) == 1


@pytest.mark.parametrize("k", [2, 3])
def test_prediction_is_stable_for_extreme_rows(k):
    X, y, X_test, _ = make_shaped("tall", k)
    model, X_extreme = PreVal().fit(X, y), X_test * 1e6
    logits = X_extreme @ model.coef_.T + model.intercept_
    np.testing.assert_allclose(model.predict_proba(X_extreme).sum(axis=1), 1)
    assert np.isfinite(model.predict_log_proba(X_extreme)).all()
    np.testing.assert_array_equal(
        model.predict(X_extreme), logits.argmax(1) if k > 2 else logits[:, 0] > 0
    )


def test_singleton_classes_do_not_degrade_large_classes(backend):
    X, y, X_test, y_test = make_gaussian(300, 20, 3, separation=3)
    singleton_rows = np.random.default_rng(1).normal(size=(3, 20))
    model = PreVal(backend=backend).fit(np.vstack([X, singleton_rows]), [*y, 3, 4, 5])
    assert model.predict_proba(X_test).shape == (1000, 6)
    assert (
        compute_log_loss(model, X_test, y_test)
        < compute_log_loss(PreVal().fit(X, y), X_test, y_test) + 0.03
    )
    assert np.isfinite(model.loo_proba_).all()


@pytest.mark.parametrize("pair_count", [0, 1, 3])
def test_fit_handles_mostly_singleton_classes(backend, pair_count):
    rng = np.random.default_rng(0)
    centers, y = 10 * rng.normal(size=(12, 60)), np.arange(12 + pair_count) % 12
    model = PreVal(backend=backend).fit(centers[y] + rng.normal(size=(len(y), 60)), y)
    assert model.score(centers + rng.normal(size=centers.shape), np.arange(12)) == 1
    assert np.isnan(model.loo_log_loss_) == (pair_count == 0)


def test_mixing_does_not_overfit_many_classes(backend):
    X, y, X_test, y_test = make_gaussian(8000, 256, 100, separation=4.5, n_test=8000)
    model = PreVal(backend=backend).fit(X, y)
    loss = compute_log_loss(model, X_test, y_test)
    assert loss <= compute_log_loss(PreVal(calibration="scale").fit(X, y), X_test, y_test) + 0.002
    assert model.loo_log_loss_ == pytest.approx(loss, abs=0.06)


@pytest.mark.parametrize("n", [900, 80_000])  # n=80_000 is sampled at a constant stride
def test_mixing_recovers_masked_middle_class(backend, n):
    X, y, X_test, y_test = make_gaussian(n, 5, 3, separation=0)
    X[:, 0] += 4 * y
    X_test[:, 0] += 4 * y_test
    X[:, 1] += y == 1
    X_test[:, 1] += y_test == 1
    mixed, unmixed = (
        PreVal(backend=backend, calibration=c, refine=False).fit(X, y) for c in ("auto", "scale")
    )
    assert compute_log_loss(mixed, X_test, y_test) < 0.8 * compute_log_loss(unmixed, X_test, y_test)
    assert mixed.loo_log_loss_ == pytest.approx(compute_log_loss(mixed, X_test, y_test), abs=0.03)


def test_unscaled_breast_cancer_data_matches_standardized_fit(backend):
    X, y = pytest.importorskip("sklearn.datasets").load_breast_cancer(return_X_y=True)
    raw_loss, standardized_loss = (
        compute_log_loss(PreVal(backend=backend).fit(data[::2], y[::2]), data[1::2], y[1::2])
        for data in (X, (X - X.mean(0)) / X.std(0))
    )
    assert raw_loss < standardized_loss + 0.03


@pytest.mark.parametrize("shape", [(3000, 200), (200, 3000)])
def test_float32_fit_matches_float64_fit(backend, shape):
    X, y, X_test, _ = make_gaussian(*shape, 4, separation=6)
    float32_model, float64_model = (
        PreVal(backend=backend, dtype=d).fit(X, y) for d in ("auto", "float64")
    )
    assert float32_model.loo_proba_.dtype == np.float32
    assert_same_model(float32_model, float64_model, X_test, 1e-3)


@pytest.mark.parametrize("k", [2, 3])
def test_attributes_and_methods_agree(k):
    X, y, X_test, y_test = make_shaped("tall", k)
    model, output_count = PreVal().fit(X, y), 1 if k == 2 else k
    assert (model.coef_.shape, model.intercept_.shape) == ((output_count, 12), (output_count,))
    assert (model.n_features_in_, model.loo_proba_.shape, model.loo_rows_) == (12, (240, k), None)
    logits = X_test @ model.coef_.T + model.intercept_
    np.testing.assert_allclose(model.decision_function(X_test), logits.squeeze())
    exponentials = np.exp(logits if k > 2 else logits * [0, 1])
    np.testing.assert_allclose(
        model.predict_proba(X_test), exponentials / exponentials.sum(1, keepdims=True)
    )
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X_test)), model.predict_proba(X_test))
    is_correct = exponentials.argmax(1) == y_test
    assert model.score(X_test, y_test) == pytest.approx(is_correct.mean())
    assert model.score(X_test, y_test, is_correct) == 1
    np.testing.assert_allclose(model.feature_std_, X.std(axis=0))


@pytest.mark.parametrize("offset", [0, 1e5])
def test_float32_batch_prediction_matches_float64(offset):
    X, y, X_test, _ = make_gaussian(500, 30, 3, n_test=60_000)
    model, X_float32 = PreVal().fit(X + offset, y), (X_test + offset).astype("f4")
    assert_same_model(model, model, X_float32, 1e-5, X_float32.astype("f8"))


def test_float32_path_contains_every_requested_penalty():
    X, y, *_ = make_gaussian(3000, 200, 3)
    model = PreVal(np.logspace(-4, 4, 5)).fit(X, y)
    np.testing.assert_array_equal(model.path_[:, 0], model.lambdas)
    assert model.lambda_ == model.path_[model.path_[:, 1].argmin(), 0]
