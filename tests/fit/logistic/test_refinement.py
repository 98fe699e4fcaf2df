"""Refinement reaches the logistic optimum where that lowers the loss, without optimistic bias."""

import numpy as np
import pytest

from preval import PreVal
from preval._fit import stacking
from preval._fit.candidates.logistic import priors, proposal
from tests import naive
from tests.support import assert_same_model, compute_log_loss, make_gaussian, make_skewed


def test_refinement_matches_best_logistic_regression(fit):
    X, y, X_test, y_test = make_skewed(3000, 8)
    reference_loss = min(
        naive.compute_logistic_loss(X, y, penalty, X_test, y_test) for penalty in (0.1, 1, 10)
    )
    model = fit(X, y)
    assert compute_log_loss(PreVal(refine=False).fit(X, y), X_test, y_test) > 1.1 * reference_loss
    assert compute_log_loss(model, X_test, y_test) < 1.015 * reference_loss
    assert 0.8 < model.logistic_share_ <= 1


@pytest.mark.parametrize("k", [2, 5])
def test_model_is_independent_of_container_and_backend(fit, k):
    X, y, X_test, _ = make_skewed(1500, 8, k)
    weights = np.random.default_rng(0).integers(4, size=len(y))
    model, expected = fit(X, y, weights=weights), PreVal().fit(X, y, weights)
    assert expected.logistic_share_ > 0.5
    assert_same_model(model, expected, X_test, 1e-6)
    np.testing.assert_allclose(model.loo_proba_, expected.loo_proba_, atol=1e-6)


def test_refinement_handles_more_classes_than_columns():
    X, y, X_test, y_test = make_skewed(4000, 4, 8)
    reference_loss = naive.compute_logistic_loss(X, y, 0.1, X_test, y_test)
    assert compute_log_loss(PreVal().fit(X, y), X_test, y_test) < 1.02 * reference_loss


def test_refine_false_gives_ridge_model():
    X, y, X_test, _ = make_skewed(600, 6)
    model = PreVal(1.0, calibration="scale", refine=False).fit(X, y)
    _, expected = naive.compute_probabilities(X, y, np.ones(len(y)), 1.0, X_test)
    assert model.logistic_share_ == 0
    np.testing.assert_allclose(model.predict_proba(X_test), expected, atol=0.02)


@pytest.mark.parametrize("shape", [(40_000, 30, 2), (20_000, 40, 5), (9000, 100, 20), (80, 300, 3)])
def test_refinement_is_skipped_for_large_gaussian_and_wide_data(shape, monkeypatch):
    monkeypatch.setattr(proposal, "cache_rows", None)
    X, y, X_test, _ = make_gaussian(*shape)
    model = PreVal().fit(X, y)
    assert model.logistic_share_ == 0
    assert_same_model(model, PreVal(refine=False).fit(X, y), X_test, 0)


@pytest.mark.parametrize("solver", ["gram", "cg"])
@pytest.mark.parametrize(
    "shape", [(100, 3, 4), (140, 4, 7), (300, 6, 6), (700, 25, 9), (12_000, 40, 5)]
)
def test_ordinal_bins_of_one_column_are_refined(shape, solver):
    row_count, feature_count, class_count = shape
    for seed in range(3 if row_count < 1000 else 1):
        X = np.random.default_rng(seed).normal(size=(row_count + 2000, feature_count))
        y = np.digitize(X[:, -1], np.linspace(-1.2, 1.2, class_count - 1))
        model = PreVal(solver=solver).fit(X[:row_count], y[:row_count])
        assert compute_log_loss(model, X[row_count:], y[row_count:]) < 0.3


def test_prior_handles_penalty_with_zero_degrees_of_freedom():
    """Labels that bin a sum of correlated columns drive λ to its upper bound."""
    losses = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X = np.clip(np.round(rng.normal(1.5, size=(3600, 1)) + rng.normal(size=(3600, 8))), 0, 4)
        y = np.digitize(X.sum(axis=1), [7, 13, 19])
        losses.append(compute_log_loss(PreVal().fit(X[:600], y[:600]), X[600:], y[600:]))
    assert np.mean(losses) < 0.005


@pytest.mark.parametrize("shape", [(400, 5, 3), (1000, 50, 5), (2000, 100, 2), (1500, 20, 8)])
def test_loo_log_loss_approximates_test_loss(shape):
    estimates, test_losses = [], []
    for seed in range(8):
        X, y, *test = make_skewed(*shape, seed=seed, n_test=10_000, strength=5)
        model = PreVal().fit(X, y)
        true_class_proba = model.loo_proba_[np.arange(len(y)), y].clip(2.3e-16)
        assert model.loo_log_loss_ == pytest.approx(-np.log(true_class_proba).mean(), rel=1e-3)
        estimates.append(model.loo_log_loss_)
        test_losses.append(compute_log_loss(model, *test))
    assert 0.95 < np.mean(estimates) / np.mean(test_losses) < 1.2


@pytest.mark.parametrize("has_holdout_bias", [False, True])
@pytest.mark.parametrize("group_size", [0, 4])
def test_held_out_predictions_do_not_leak_labels(
    backend, has_holdout_bias, group_size, monkeypatch
):
    """On random labels, a purely logistic model's held-out accuracy is at chance level."""
    ones = np.ones(1)
    monkeypatch.setattr(proposal, "screen_targets", lambda *_: np.r_[0])
    monkeypatch.setattr(
        stacking,
        "_evaluate_candidate",
        lambda *_: (stacking.Blend(ones, ones, np.zeros((1, 1))), 2 * ones, ones),
    )
    monkeypatch.setattr(proposal, "_has_holdout_bias", lambda *_: np.r_[has_holdout_bias])
    monkeypatch.setattr(priors, "_estimate_precisions", lambda *_: np.full((1, 200), 0.5))
    X, y, *_ = make_gaussian(1000, 200, separation=0)
    groups = None
    if group_size:
        groups = np.arange(2000) // group_size
        X, y = X[groups] + np.random.default_rng(1).normal(size=(2000, 200)), y[groups]
    model = PreVal(backend=backend).fit(X, y, groups=groups)
    assert model.score(X, y) > 0.65
    assert model.loo_accuracy_ < 0.55


@pytest.mark.parametrize("k", [2, 4])
def test_separable_data_gives_a_finite_model(fit, k):
    X, y, X_test, y_test = make_skewed(2000, 5, k, strength=1e6)
    model = fit(X, y)
    assert np.isfinite(model.coef_).all()
    assert model.logistic_share_ > 0.5
    assert compute_log_loss(model, X_test, y_test) < 0.05


def test_class_weights_equal_row_weights():
    X, y, X_test, _ = make_skewed(1500, 6)
    class_weights = np.array([1.0, 5.0, 0.3])
    model = PreVal(class_weight=dict(enumerate(class_weights))).fit(X, y)
    assert model.logistic_share_ > 0.5
    assert_same_model(model, PreVal().fit(X, y, class_weights[y]), X_test)


def test_zero_weight_rows_are_predicted_by_final_model(backend):
    X, y, *_ = make_skewed(1500, 6)
    has_weight = np.arange(len(y)) % 5 > 0
    model = PreVal(backend=backend).fit(X, y, has_weight)
    assert model.logistic_share_ > 0.5
    assert_same_model(model, PreVal().fit(X[has_weight], y[has_weight]), X)
    is_zero_weight = ~has_weight
    np.testing.assert_allclose(
        model.loo_proba_[is_zero_weight], model.predict_proba(X[is_zero_weight]), atol=1e-7
    )


def test_frequency_weights_equal_duplicated_rows():
    X, y, X_test, y_test = make_skewed(20_000, 3, strength=6)
    X, X_test = (2 ** np.round(np.log2(A)).clip(-1, 2) for A in (X, X_test))
    unique_rows, counts = np.unique(np.c_[X, y], axis=0, return_counts=True)
    model = PreVal().fit(unique_rows[:, :-1], unique_rows[:, -1], counts)
    assert_same_model(model, PreVal().fit(X, y), X_test, 1e-6)
    assert compute_log_loss(model, X_test, y_test) < 1.01 * naive.compute_logistic_loss(
        X, y, 1, X_test, y_test
    )


def test_singleton_class_does_not_degrade_log_loss():
    X, y, X_test, y_test = make_skewed(1500, 6)
    baseline_loss = compute_log_loss(PreVal().fit(X, y), X_test, y_test)
    y[0] = 3
    model = PreVal().fit(X, y)
    assert np.isfinite(model.coef_).all()
    assert compute_log_loss(model, X_test, y_test) < 1.04 * baseline_loss


def test_refinement_requires_consistent_gain_across_few_groups():
    site, logistic_fractions = np.arange(480) // 120, []
    for seed in range(10):
        X, y, *_ = make_gaussian(480, 15, separation=3.5, seed=seed)
        X += 0.7 * np.random.default_rng(seed + 100).normal(size=(4, 15))[site]
        logistic_fractions.append(PreVal().fit(X, y, groups=site).logistic_share_)
    assert np.count_nonzero(logistic_fractions) <= 1
    X, y, *_ = make_skewed(2000, 8)
    assert PreVal().fit(X, y, groups=np.arange(2000) // 500).logistic_share_ > 0.5


@pytest.mark.parametrize("defect", ["duplicate column", "constant column", "offset", "outlier"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_refinement_handles_degenerate_columns_and_outliers(defect, dtype):
    X, y, X_test, y_test = make_skewed(3000, 8)
    baseline_loss = compute_log_loss(PreVal().fit(X, y), X_test, y_test)
    if defect == "outlier":
        X[5, 2] = 9.97e36
    else:
        X, X_test = (
            {
                "duplicate column": np.c_[A, A],
                "constant column": np.c_[A, 0 * A],
                "offset": A + 1e9,
            }[defect]
            for A in (X, X_test)
        )
    model = PreVal(dtype=dtype).fit(X, y)
    assert compute_log_loss(model, X_test, y_test) < 1.02 * baseline_loss
    assert np.isfinite(model.loo_proba_).all()


@pytest.mark.parametrize("groups", [None, np.arange(3000) // 3])
def test_discrete_columns_are_invariant_to_scale_and_row_order(fit, groups):
    X, y, X_test, _ = make_skewed(3000, 12, 2)
    X, X_test, order = X.round(), X_test.round(), np.random.default_rng(0).permutation(len(y))
    model = PreVal().fit(X, y, groups=groups)
    if groups is None:
        other = fit(X[order] * 0.37, y[order])
    else:
        other = PreVal().fit(X[order] * 0.37, y[order], groups=groups[order])
    assert model.logistic_share_ > 0.5
    assert_same_model(model, other, X_test, 1e-6, X_test * 0.37)


def test_small_sample_with_more_classes_than_columns_keeps_class_mixing():
    for seed in range(5):
        X, y, X_test, y_test = make_skewed(200, 2, 15, seed=seed, strength=30)
        is_seen_class = np.isin(y_test, y)
        test = X_test[is_seen_class], np.searchsorted(np.unique(y), y_test[is_seen_class])
        refined, ridge = (
            compute_log_loss(PreVal(refine=r).fit(X, y), *test) for r in (True, False)
        )
        assert refined < 1.1 * ridge


def test_refinement_handles_quasi_separating_column():
    """X[:, 0] > 0 implies y = 1, which requires a very large coefficient and intercept."""
    X, *_ = make_gaussian(6000, 12)
    rng = np.random.default_rng(1)
    y = rng.random(len(X)) < 0.75
    X[:, 0] = y * rng.exponential(size=len(X)) * (rng.random(len(X)) > 0.02)
    # P(y = 1 | X[:, 0] = 0) is 5.7%, so the Bayes log-loss is 0.058. A shared prior gives 0.11.
    assert compute_log_loss(PreVal().fit(X[:1000], y[:1000]), X[1000:], y[1000:] * 1) < 0.085


def test_updated_curvatures_lower_the_loss_on_quasi_separated_data(monkeypatch):
    def compute_mean_loss():
        losses = []
        for seed in range(8):
            rng = np.random.default_rng(seed)
            X, y = rng.normal(size=(6000, 12)), (rng.random(6000) < 0.75) * 1
            X[:, 0] = y * rng.exponential(size=6000) * (rng.random(6000) > 0.02)
            losses.append(compute_log_loss(PreVal().fit(X[:1000], y[:1000]), X[1000:], y[1000:]))
        return np.mean(losses)

    updated = compute_mean_loss()
    monkeypatch.setattr(priors, "_STALE_CURVATURE", 0)
    assert updated < 0.99 * compute_mean_loss()


def test_folds_are_fitted_once_where_rows_are_ample(monkeypatch):
    fractions, minimize = [], proposal.LogisticOptimizer.minimize
    monkeypatch.setattr(
        proposal.LogisticOptimizer,
        "minimize",
        lambda *args: fractions.append(args[2]) or minimize(*args),
    )
    PreVal().fit(*make_skewed(5000, 10, strength=6)[:2])
    assert fractions == [1 / 2, 1]
