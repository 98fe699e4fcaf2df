"""Clusters of rows are held out as groups if they are replicates, and row by row if they recur."""

import re
import warnings

import numpy as np
import pytest

from preval import PreVal, evidence, fit_many
from tests.support import compute_log_loss, make_gaussian

AMBIGUITY_WARNING = "replicates or subgroups"


def sample_population(row_count, feature_count, cluster_count, spread, *, skew=0.0, seed=0):
    """Return training and test rows that are drawn independently from the same clusters."""
    rng = np.random.default_rng(seed)
    frequencies = np.arange(1, cluster_count + 1) ** -skew
    clusters = rng.choice(cluster_count, row_count + 1000, p=frequencies / frequencies.sum())
    X = rng.normal(size=(cluster_count, feature_count))[clusters]
    X += spread * rng.normal(size=X.shape)
    y = clusters % 3
    return X[:row_count], y[:row_count], X[row_count:], y[row_count:]


def replicate_subjects(sizes, feature_count, spread, seed=0):
    """Return replicates of subjects whose labels are noise, and each row's subject."""
    rng = np.random.default_rng(seed)
    subjects = rng.permutation(np.arange(len(sizes)).repeat(sizes))
    X = rng.normal(size=(len(sizes), feature_count))[subjects]
    return X + spread * rng.normal(size=X.shape), subjects % 2, subjects


@pytest.mark.parametrize("spread", [0, 1e-7, 0.15], ids=["profiles", "perturbed", "subclusters"])
@pytest.mark.parametrize("shape", [(210, 300, 30), (700, 80, 45)], ids=["wide", "tall"])
def test_sampled_clusters_are_learned(fit, shape, spread):
    X, y, X_test, y_test = sample_population(*shape, spread)
    with pytest.warns(UserWarning, match=AMBIGUITY_WARNING) as caught:
        model = fit(X, y)
    assert len(caught) == 1
    assert compute_log_loss(model, X_test, y_test) < 0.08


@pytest.mark.parametrize("options", [{"solver": "cg"}, {"dtype": "float32"}], ids=str)
def test_clusters_of_skewed_sizes_are_learned(options):
    X, y, X_test, y_test = sample_population(500, 150, 90, 0.1, skew=1.0)
    with pytest.warns(UserWarning, match=AMBIGUITY_WARNING):
        model = PreVal(**options).fit(X, y)
    expected = PreVal(**options).fit(X, y, groups=np.arange(len(y)))
    assert compute_log_loss(model, X_test, y_test) < 1.1 * compute_log_loss(
        expected, X_test, y_test
    )


def test_fraction_of_small_clusters_is_held_out_as_groups():
    X, y, X_test, y_test = sample_population(300, 400, 130, 0.1)
    with pytest.warns(UserWarning, match=r"assumes that [3-7]\d% of the clusters recur"):
        model = PreVal().fit(X, y)
    assert model.score(X_test, y_test) > 0.85
    assert compute_log_loss(model, X_test, y_test) < 0.35


def test_profiles_with_small_poisson_counts_are_learned():
    X, y, X_test, y_test = sample_population(660, 260, 200, 0)
    with pytest.warns(UserWarning, match=AMBIGUITY_WARNING):
        assert PreVal().fit(X, y).score(X_test, y_test) > 0.95


def test_many_targets_learn_sampled_clusters():
    X, y, X_test, y_test = sample_population(400, 90, 36, 0.1)
    with pytest.warns(UserWarning, match=AMBIGUITY_WARNING):
        model = PreVal().fit(X, np.c_[y == 0, y == 1])
    assert model.score(X_test, np.c_[y_test == 0, y_test == 1]) > 0.99
    with pytest.warns(UserWarning, match=AMBIGUITY_WARNING):
        models = fit_many(X, [y, y == 2])
    assert models[0].score(X_test, y_test) > 0.99


@pytest.mark.parametrize("level_count", [2, 3, 4, 9])
def test_a_few_balanced_levels_that_determine_the_label_are_learned(level_count):
    levels = np.arange(90) % level_count
    X, y = np.eye(level_count)[levels], levels % 2
    model = PreVal().fit(X, y)
    assert compute_log_loss(model, X, y) < 0.02
    assert model.loo_accuracy_ == pytest.approx(1)


def test_an_embedded_category_is_learned():
    rng = np.random.default_rng(0)
    levels = rng.integers(25, size=4000)
    X = np.c_[rng.normal(size=(25, 48))[levels], rng.normal(size=(4000, 2))]
    logits = 2.5 * rng.normal(size=25)[levels] + X[:, -1]
    y = (logits + rng.logistic(size=4000) > 0).astype(int)
    with pytest.warns(UserWarning, match=AMBIGUITY_WARNING):
        model = PreVal().fit(X[:1500], y[:1500])
    optimal_loss = np.logaddexp(0, (1 - 2 * y) * logits)[1500:].mean()
    assert compute_log_loss(model, X[1500:], y[1500:]) < 1.1 * optimal_loss


@pytest.mark.parametrize("spread", [1.0, 0.1])
def test_a_cluster_within_a_rare_class_is_learned(spread):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(4800, 60)), (rng.random(4800) < 0.08).astype(int)
    is_in_cluster = (y == 1) & (rng.random(4800) < 0.35)
    X[is_in_cluster] = spread * X[is_in_cluster] + 2.5 * rng.normal(size=60)
    with warnings.catch_warnings(action="error" if spread == 1 else "ignore"):
        model = PreVal().fit(X[:800], y[:800])
    assert model.predict_proba(X[800:][is_in_cluster[800:]])[:, 1].mean() > 0.85


@pytest.mark.parametrize(
    ("sizes", "feature_count"),
    [([5] * 10, 200), ([7, 8, 8, 6, 8, 8, 7, 8, 8, 8, 8, 7], 300), ([24] * 14, 60)],
)
@pytest.mark.parametrize("spread", [0, 1e-7, 0.05])
def test_replicates_of_few_subjects_are_held_out_as_groups(fit, sizes, feature_count, spread):
    X, y, subjects = replicate_subjects(sizes, feature_count, spread)
    expected = PreVal().fit(X, y, groups=subjects)
    assert fit(X, y).loo_accuracy_ < expected.loo_accuracy_ + 0.1


def test_very_few_equal_clusters_are_ambiguous():
    X, y, subjects = replicate_subjects([20] * 6, 150, 0.05)
    with pytest.warns(UserWarning, match="assumes that 0% of the clusters recur"):
        model = PreVal().fit(X, y)
    assert model.loo_log_loss_ == pytest.approx(PreVal().fit(X, y, groups=subjects).loo_log_loss_)


def test_the_warning_gives_both_losses_and_evidence_is_conservative():
    X, y, subjects = replicate_subjects(np.arange(40) % 11 + 2, 120, 0.05)
    with pytest.warns(UserWarning, match="as groups") as caught:
        PreVal().fit(X, y)
    row_loss, cluster_loss = map(float, re.findall(r"\d\.\d{3}", str(caught[0].message)))
    assert row_loss < 0.05
    expected = PreVal().fit(X, y, groups=subjects).loo_log_loss_
    assert cluster_loss == pytest.approx(expected, abs=0.05)
    assert evidence.permutation_test(PreVal(), X, y, permutations=99).p_value > 0.02
    with pytest.warns(UserWarning, match=AMBIGUITY_WARNING) as caught:
        assert evidence.evaluate(PreVal(), X, y).accuracy.value < 0.75
    assert len(caught) == 1


@pytest.mark.parametrize("spread", [0, 1e-7])
@pytest.mark.parametrize("kind", ["bootstrap", "oversampling"])
def test_resampled_rows_do_not_predict_themselves(kind, spread):
    X, y, X_test, y_test = make_gaussian(160, 240, separation=0, prior=[0.9, 0.1])
    rng = np.random.default_rng(0)
    rows = rng.integers(160, size=160)
    if kind == "oversampling":
        rows = np.r_[:160, rng.choice(np.flatnonzero(y), 130)]
    expected = PreVal().fit(X, y, np.bincount(rows, minlength=160))
    model = PreVal().fit(X[rows] * (1 + spread * rng.normal(size=(len(rows), 240))), y[rows])
    assert model.loo_log_loss_ == pytest.approx(expected.loo_log_loss_, abs=0.05)
    assert compute_log_loss(model, X_test, y_test) < 1.1 * compute_log_loss(
        expected, X_test, y_test
    )


@pytest.mark.parametrize("feature_count", [2, 7, 14])
def test_a_tiny_perturbation_of_discrete_data_does_not_change_the_loss(feature_count):
    rng = np.random.default_rng(0)
    X = np.round(rng.normal(size=(3600, 1)) + 0.6 * rng.normal(size=(3600, feature_count)))
    X = (X.clip(0, 4) + 1) / 10
    y = np.digitize(X.sum(axis=1), np.quantile(X.sum(axis=1), [0.55, 0.85]) + 0.01)
    expected = compute_log_loss(PreVal().fit(X[:600], y[:600]), X[600:], y[600:])
    for perturbed in (X.astype("f4"), X + 1e-7 * rng.normal(size=X.shape)):
        actual = compute_log_loss(PreVal().fit(perturbed[:600], y[:600]), X[600:], y[600:])
        assert actual == pytest.approx(expected, rel=0.15, abs=0.01)
