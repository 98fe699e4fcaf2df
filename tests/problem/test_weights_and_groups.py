import itertools

import numpy as np
import pytest
from scipy.special import expit, softmax

from preval import PreVal
from tests.support import SHAPES, assert_same_model, compute_log_loss, make_gaussian, make_shaped

SIZES = [*SHAPES.values(), (12_000, 10)]


@pytest.mark.parametrize("shape", SIZES)
@pytest.mark.parametrize("is_grouped", [False, True])
def test_zero_weight_equals_row_removal(backend, shape, is_grouped):
    X, y, X_test, _ = make_gaussian(*shape, 3, separation=4)
    has_weight = np.random.default_rng(0).random(len(y)) < 0.8
    groups = np.arange(len(y)) // 3 if is_grouped else None
    X[~has_weight] *= 1e3
    y[np.flatnonzero(~has_weight)[0]] = 7  # a zero-weight class
    model = PreVal(backend=backend).fit(X, y, has_weight, groups)
    reference = PreVal().fit(
        X[has_weight], y[has_weight], None, groups[has_weight] if is_grouped else None
    )
    assert model.classes_.tolist() == [0, 1, 2, 7]
    np.testing.assert_array_equal(model.classes_[model.loo_labels_], y)
    pairs = (
        (model.predict_proba(X_test), reference.predict_proba(X_test)),
        (model.loo_proba_[has_weight], reference.loo_proba_),
    )
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, np.pad(expected, [(0, 0), (0, 1)]), atol=1e-7)
    np.testing.assert_allclose(
        model.loo_proba_[~has_weight], model.predict_proba(X[~has_weight]), atol=1e-7
    )


@pytest.mark.parametrize("shape", SIZES)
@pytest.mark.parametrize("is_low_cardinality", [False, True])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_integer_weights_equal_duplicated_rows(backend, shape, is_low_cardinality, class_weight):
    X, y, X_test, _ = make_gaussian(*shape, 3, separation=4)
    X = np.sign(X[:, :4]) if is_low_cardinality else X
    counts = np.random.default_rng(0).integers(4, size=len(y))
    rows = np.random.default_rng(1).permutation(np.repeat(np.arange(len(y)), counts))
    weighted = PreVal(backend=backend, class_weight=class_weight).fit(X, y, counts)
    duplicated = PreVal(backend=backend, class_weight=class_weight).fit(X[rows], y[rows])
    assert_same_model(weighted, duplicated, X_test[:, : X.shape[1]])
    assert weighted.lambda_ == pytest.approx(duplicated.lambda_)
    assert weighted.loo_log_loss_ == pytest.approx(duplicated.loo_log_loss_)


@pytest.mark.parametrize("shape", SIZES)
@pytest.mark.parametrize("factor", [1e9, 1e-40, "sum to 1"])
def test_fit_is_invariant_to_weight_scale(backend, shape, factor):
    X, y, X_test, _ = make_gaussian(*shape, 3, separation=4)
    weights = np.random.default_rng(0).uniform(0.2, 3, len(y))
    scaled = weights / weights.sum() if factor == "sum to 1" else weights * factor
    assert_same_model(
        PreVal(backend=backend).fit(X, y, scaled), PreVal().fit(X, y, weights), X_test
    )


def test_balanced_equals_the_matching_dict(backend):
    X, y, X_test, _ = make_gaussian(600, 8, prior=[0.9, 0.1])
    names = np.array(["common", "rare"])[y]
    weights = {name: 300 / (names == name).sum() for name in ("common", "rare")}
    balanced = PreVal(backend=backend, class_weight="balanced").fit(X, names)
    assert_same_model(balanced, PreVal(class_weight=weights).fit(X, names), X_test)
    assert balanced.predict_proba(X_test)[:, 1].mean() > 0.2


@pytest.mark.parametrize("kind", ["stacked twice", "bootstrap", "oversampled"])
@pytest.mark.parametrize("transform", [np.asarray, np.sign])
def test_duplicates_do_not_leak(backend, kind, transform):
    X, y, X_test, y_test = make_gaussian(100, 500, separation=4, prior=[0.7, 0.3])
    X, X_test, rng = transform(X), transform(X_test), np.random.default_rng(0)
    rows = {
        "stacked twice": np.tile(np.arange(100), 2),
        "bootstrap": rng.integers(100, size=100),
        "oversampled": np.append(np.arange(100), rng.choice(np.flatnonzero(y), 40)),
    }[kind]
    duplicated, unique_rows = PreVal(backend=backend).fit(X[rows], y[rows]), np.unique(rows)
    expected = compute_log_loss(PreVal().fit(X[unique_rows], y[unique_rows]), X_test, y_test)
    assert compute_log_loss(duplicated, X_test, y_test) < expected + 0.1
    assert duplicated.loo_accuracy_ < 0.92


CELLS = np.array([*itertools.product([0.0, 1.0], repeat=3)])


@pytest.mark.parametrize("coding", ["plain", "redundant"])
def test_contingency_table_is_not_underfitted(backend, coding):
    rng = np.random.default_rng(0)
    cell, true_proba = rng.integers(8, size=10_000), expit(CELLS @ [1.5, -1.0, 0.7] - 0.5)
    cells = CELLS if coding == "plain" else np.hstack([CELLS, 1 - CELLS] * 5)
    y = rng.random(10_000) < true_proba[cell]
    row_model = PreVal(backend=backend).fit(cells[cell], y)
    counts = np.bincount(2 * cell + y)
    table_model = PreVal(backend=backend).fit(
        np.repeat(cells, 2, axis=0), [False, True] * 8, counts
    )
    assert_same_model(row_model, table_model, cells)
    np.testing.assert_allclose(table_model.predict_proba(cells)[:, 1], true_proba, atol=0.03)


def test_three_class_contingency_table_recovers_probabilities(backend):
    true_proba = softmax(CELLS @ [[2, 0, -1], [0, 1, -2], [-1, 1, 0]], axis=1)
    model = PreVal(backend=backend).fit(
        np.repeat(CELLS, 3, 0), [0, 1, 2] * 8, np.round(2000 * true_proba).ravel()
    )
    np.testing.assert_allclose(model.predict_proba(CELLS), true_proba, atol=0.03)


def test_separable_low_cardinality_rows_give_low_log_loss(backend):
    X = CELLS[np.arange(4000) % 8]
    assert (
        compute_log_loss(PreVal(backend=backend).fit(X, X[:, 0]), CELLS, CELLS[:, 0].astype(int))
        < 0.01
    )


def make_patient_data(count, seed):
    X, y, X_test, y_test = make_gaussian(count, 300, separation=3.5, seed=seed)
    noise = np.random.default_rng(seed + 100).normal(size=(3 * count + len(X_test), 300))
    noise, X_test = noise[: 3 * count], X_test + noise[3 * count :]
    return (
        np.repeat(X, 3, 0) + noise,
        np.repeat(y, 3),
        np.repeat(np.arange(count), 3),
        X_test,
        y_test,
    )


def test_groups_make_confidence_match_accuracy_on_new_patients(backend):
    overconfidence = {True: [], False: []}
    for seed, is_grouped in itertools.product(range(8), overconfidence):
        X, y, groups, X_test, y_test = make_patient_data(40, seed)
        model = PreVal(backend=backend).fit(X, y, groups=groups.astype(str) if is_grouped else None)
        overconfidence[is_grouped].append(
            model.predict_proba(X_test).max(1).mean() - model.score(X_test, y_test)
        )
    assert abs(np.mean(overconfidence[True])) < 0.05 < np.mean(overconfidence[False])


@pytest.mark.parametrize("shape", SHAPES)
def test_class_confined_to_one_group_has_finite_loo_proba(backend, shape):
    X, y, X_test, y_test = make_shaped(shape)
    model = PreVal(backend=backend).fit(X, y, groups=np.where(y == 2, -1, np.arange(len(y)) // 4))
    assert np.isfinite(model.loo_proba_).all()
    assert compute_log_loss(model, X_test, y_test) < 0.8


def test_groups_equal_to_labels_give_nan_loo_log_loss(backend):
    X, y, X_test, y_test = make_shaped("tall")
    model = PreVal(backend=backend).fit(X, y, groups=y)
    assert np.isnan(model.loo_log_loss_)
    assert model.score(X_test, y_test) > 0.8


@pytest.mark.parametrize("group_size", [1, 5, 100, 900, 7000])
def test_grouping_independent_rows_has_little_effect(backend, group_size):
    X, y, X_test, y_test = make_gaussian(14_000, 60, 3)
    grouped = PreVal(backend=backend).fit(X, y, groups=np.arange(len(y)) % (len(y) // group_size))
    ungrouped = PreVal().fit(X, y)
    assert compute_log_loss(grouped, X_test, y_test) == pytest.approx(
        compute_log_loss(ungrouped, X_test, y_test), abs=0.005
    )
    assert np.abs(grouped.loo_proba_ - ungrouped.loo_proba_).mean() < 0.03


@pytest.mark.parametrize("weights", [3.0, "integer", "fractional"])
@pytest.mark.parametrize("rows_per_category", [1, 0.5])
def test_sample_weights_do_not_leak_labels(fit, weights, rows_per_category):
    rng, n = np.random.default_rng(0), 250
    X, y = np.eye(n, int(n / rows_per_category)), rng.integers(2, size=n)
    random_weights = {"integer": rng.integers(1, 6, n), "fractional": rng.uniform(1, 9, n)}
    assert fit(X, y, weights=random_weights.get(weights, np.full(n, 3.0))).loo_accuracy_ < 0.62


@pytest.mark.parametrize("kind", ["equal", "boosting", "lognormal", "bootstrap"])
@pytest.mark.parametrize("feature_count", [2, 7])
def test_fit_on_binary_columns_is_invariant_to_weight_scale(fit, kind, feature_count):
    X, y, X_test, _ = make_gaussian(900, feature_count, 3, separation=4)
    X, X_test, rng = (X > 0) * 1.0, (X_test > 0) * 1.0, np.random.default_rng(0)
    weights = {
        "equal": np.ones(len(y)),
        "boosting": np.where(X[:, 0] == (y > 0), 1, 2.7),
        "lognormal": rng.lognormal(size=len(y)),
        "bootstrap": rng.poisson(size=len(y)),
    }[kind]
    expected = PreVal().fit(X, y, weights / weights.mean())
    for scaled in (weights / weights.sum(), weights * 1000):
        model = fit(X, y, weights=scaled)
        assert_same_model(model, expected, X_test, 1e-6)
        assert model.loo_log_loss_ == pytest.approx(expected.loo_log_loss_)


def test_table_of_proportions_is_not_underfitted():
    true_proba = expit(CELLS @ [1.5, -1.0, 0.7] - 0.5)
    proportions = np.c_[1 - true_proba, true_proba].ravel() / 8
    model = PreVal().fit(np.repeat(CELLS, 2, axis=0), [0, 1] * 8, proportions)
    np.testing.assert_allclose(model.predict_proba(CELLS)[:, 1], true_proba, atol=0.1)


@pytest.mark.parametrize("levels", [np.arange(5.0)[:, None], np.eye(3), np.eye(40)])
def test_repeated_levels_of_one_factor_are_separate_observations(levels):
    rng = np.random.default_rng(0)
    true_proba = expit(np.linspace(-2, 2, len(levels)))
    level = rng.integers(len(levels), size=20_000)
    model = PreVal().fit(levels[level], rng.random(len(level)) < true_proba[level])
    np.testing.assert_allclose(model.predict_proba(levels)[:, 1], true_proba, atol=0.07)


def test_heavy_tailed_weights_do_not_cause_overconfidence():
    losses = []
    for seed in range(20):
        X, y, X_test, y_test = make_gaussian(400, 30, separation=2.5, seed=seed)
        weights = np.random.default_rng(seed + 100).lognormal(0, 4, len(y))
        losses.append(compute_log_loss(PreVal().fit(X, y, weights), X_test, y_test))
    assert np.mean(losses) < 0.62


@pytest.mark.parametrize("zero_weight_class", [0, 1, 2])
def test_zero_weight_class_keeps_its_column(fit, zero_weight_class):
    X, y, X_test, _ = make_shaped("tall")
    model = fit(X, y, weights=y != zero_weight_class)
    proba = model.predict_proba(np.r_[X_test, 1e4 * X_test])
    assert model.classes_.tolist() == [0, 1, 2]
    assert (
        max(proba[:, zero_weight_class].max(), model.loo_proba_[:, zero_weight_class].max()) < 1e-12
    )
    reference = (
        PreVal().fit(X[y != zero_weight_class], y[y != zero_weight_class]).predict_proba(X_test)
    )
    np.testing.assert_allclose(
        np.delete(proba[: len(X_test)], zero_weight_class, 1), reference, atol=1e-7
    )


def test_bagging_aligns_class_missing_from_some_samples():
    ensemble = pytest.importorskip("sklearn.ensemble")
    X, y, X_test, y_test = make_gaussian(150, 6, 2, separation=5)
    X, y = np.r_[X, X[:1] + 9], np.r_[y + 1, 0]
    bag = ensemble.BaggingClassifier(PreVal(), 12, random_state=0).fit(X, y)
    assert any(not np.isin(150, rows) for rows in bag.estimators_samples_)
    assert bag.score(X_test, y_test + 1) > 0.9


def test_uneven_weights_do_not_leak_on_very_wide_noise():
    accuracies = []
    for seed in range(40):
        X, y, *_ = make_gaussian(24, 12_000, separation=0, seed=seed, n_test=1)
        weights = np.random.default_rng(seed + 100).integers(1, 7, len(y))
        accuracies.append(PreVal().fit(X, y, weights).loo_accuracy_)
    assert np.mean(accuracies) < 0.6


def test_fit_is_invariant_to_common_factor_of_counts():
    rng = np.random.default_rng(0)
    X = np.repeat([*itertools.product([0.0, 1.0], repeat=5)], 2, axis=0)
    y, counts = [0, 1] * 32, rng.integers(1, 4, 64) + 2 * (X[:, 0] == np.arange(64) % 2)
    assert_same_model(PreVal().fit(X, y, 100 * counts), PreVal().fit(X, y, counts), X)


def test_duplicates_in_different_groups_are_held_out_with_their_groups():
    X, y, *_ = make_gaussian(30, 4, n_test=1)
    X, y, groups = np.r_[X, X[:10]], np.r_[y, y[:10]], np.arange(40) // 4
    perturbed = X + 1e-9 * np.random.default_rng(0).normal(size=X.shape)
    equal, distinct = (PreVal(1.0).fit(rows, y, groups=groups) for rows in (X, perturbed))
    np.testing.assert_allclose(equal.loo_proba_, distinct.loo_proba_, atol=1e-6)


def test_class_weight_for_unobserved_class_is_accepted():
    X, y, X_test, _ = make_gaussian(100, 4)
    with_extra = PreVal(class_weight={0: 1, 1: 3, 2: 5}).fit(X, y)
    assert_same_model(with_extra, PreVal(class_weight={0: 1, 1: 3}).fit(X, y), X_test)


def test_balancing_ignores_zero_weight_class():
    X, y, *_ = make_gaussian(150, 4, 3)
    model = PreVal(30.0, class_weight="balanced")
    expected = model.fit(X[y > 0], y[y > 0]).path_
    np.testing.assert_allclose(model.fit(X, y, y > 0).path_, expected)
