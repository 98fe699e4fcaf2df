"""The `loo_` estimates, compared with explicit refits and large test sets."""

from unittest.mock import patch

import numpy as np
import pytest

from preval import PreVal
from tests.support import compute_log_loss, make_gaussian


@pytest.mark.parametrize(("k", "shots", "p"), [(40, 8, 500), (25, 6, 30)])
def test_few_shot_accuracy_estimate_matches_test_accuracy(fit, k, shots, p):
    differences = []
    for seed in range(4):
        X, y, X_test, y_test = make_gaussian(
            k * shots, p, k, separation=7 if p > 100 else 4, seed=seed
        )
        model = fit(X, y)
        differences.append(model.loo_accuracy_ - model.score(X_test, y_test))
    assert abs(np.mean(differences)) < 0.065


def test_few_shot_estimates_are_less_pessimistic_than_leave_one_out():
    datasets = [make_gaussian(200, 150, 50, separation=6.5, seed=seed)[:2] for seed in range(3)]
    default = np.mean([PreVal().fit(X, y).loo_accuracy_ for X, y in datasets])
    with patch("preval._problem.dependence.find.group_few_shot_rows", return_value=None):
        singly = np.mean([PreVal().fit(X, y).loo_accuracy_ for X, y in datasets])
    assert default > singly + 0.04


def test_few_shot_estimates_match_stratified_refits():
    X, y, *_ = make_gaussian(200, 150, 50, separation=7)
    folds = np.argsort(np.argsort(y, kind="stable")) % 4
    refits = [
        PreVal()
        .fit(X[folds != index], y[folds != index])
        .score(X[folds == index], y[folds == index])
        for index in range(4)
    ]
    assert PreVal().fit(X, y).loo_accuracy_ == pytest.approx(np.mean(refits), abs=0.06)


def test_few_shot_estimates_are_robust_to_augmented_rows():
    X, y, *_ = make_gaussian(150, 400, 30, separation=7)
    noise = 0.05 * np.random.default_rng(0).normal(size=(450, 400))
    expected = PreVal().fit(X, y).loo_accuracy_
    for groups in (None, np.arange(450) % 150):
        model = PreVal().fit(np.tile(X, (3, 1)) + noise, np.tile(y, 3), groups=groups)
        assert model.loo_accuracy_ == pytest.approx(expected, abs=0.07)


def test_few_shot_fits_do_not_depend_on_row_order_or_label_names():
    X, y, X_test, _ = make_gaussian(100, 40, 20, separation=6)
    rng = np.random.default_rng(0)
    order, label_map = rng.permutation(100), rng.permutation(20)
    permuted_proba = PreVal().fit(X[order], label_map[y[order]]).predict_proba(X_test)[:, label_map]
    np.testing.assert_allclose(permuted_proba, PreVal().fit(X, y).predict_proba(X_test), atol=1e-6)


@pytest.mark.parametrize(("site_count", "site_size", "p", "k"), [(4, 120, 15, 2), (5, 30, 250, 3)])
def test_estimates_with_few_large_groups_match_refits(site_count, site_size, p, k):
    estimates, refits, site = [], [], np.arange(site_count * site_size) // site_size
    for seed in range(25):
        X, y, *_ = make_gaussian(
            len(site), p, k, separation=3.5 if p < 100 else 5, seed=seed, n_test=1
        )
        X += 0.7 * np.random.default_rng(seed + 100).normal(size=(site_count, p))[site]
        estimates.append(PreVal().fit(X, y, groups=site).loo_log_loss_)
        for is_held_out in (site == index for index in range(site_count)):
            refit = PreVal().fit(X[~is_held_out], y[~is_held_out], groups=site[~is_held_out])
            refits.append(compute_log_loss(refit, X[is_held_out], y[is_held_out]))
    assert np.mean(estimates) == pytest.approx(np.mean(refits), rel=0.07 if p < 100 else 0.12)


@pytest.mark.parametrize("shape", [(600, 12), (90, 250)])
def test_class_within_one_group_is_calibrated_but_has_no_estimate(backend, shape):
    X, y, X_test, y_test = make_gaussian(*shape, 3, separation=5)
    groups = np.where(y == 1, -1, np.arange(len(y)) // 6)
    model = PreVal(backend=backend).fit(X, y, groups=groups)
    assert compute_log_loss(model, X_test, y_test) < 1.15 * compute_log_loss(
        PreVal().fit(X, y), X_test, y_test
    )
    assert np.isnan([model.loo_log_loss_, model.loo_accuracy_]).all()


def test_rare_class_within_one_group_is_excluded_from_estimates():
    X, y, X_test, y_test = make_gaussian(2000, 10, separation=3, n_test=20_000)
    X[:5], y[:5] = X[:5] + 3, 2
    model = PreVal().fit(X, y, groups=np.arange(2000) // 10)
    assert not model.loo_weights_[:5].any()
    assert model.loo_accuracy_ == pytest.approx(model.score(X_test, y_test), abs=0.02)
