"""Dependent rows do not leak their labels, and similar independent rows are not grouped."""

import numpy as np
import pytest

from preval import PreVal
from tests.support import assert_same_model, compute_log_loss, make_gaussian

SHAPES = [(70, 450), (260, 80)]


def assert_grouped_as(model, X, y, groups, X_test):
    expected = PreVal().fit(X, y, groups=groups)
    assert_same_model(model, expected, X_test, 1e-4)
    np.testing.assert_allclose(model.loo_proba_, expected.loo_proba_, atol=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("transform", [np.asarray, np.sign])
def test_annotations_of_one_item_are_grouped(fit, shape, transform):
    X, y, X_test, _ = make_gaussian(*shape, 3, separation=4)
    rng = np.random.default_rng(0)
    item = rng.permutation(np.repeat(np.arange(len(y)), rng.integers(1, 7, len(y))))
    annotations = np.where(rng.random(len(item)) < 0.3, rng.integers(3, size=len(item)), y[item])
    X = transform(X)[item]
    assert_grouped_as(fit(X, annotations), X, annotations, item, X_test)


PERTURBATIONS = {
    "jittered": lambda X, rng: X + 0.15 * rng.normal(size=X.shape),
    "rounded": lambda X, rng: X.round(1),
    "half precision": lambda X, rng: X.astype("f2"),
    "some entries changed": lambda X, rng: X * (rng.random(X.shape) > 0.01) * 1.001,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", PERTURBATIONS)
def test_near_duplicates_are_grouped(fit, shape, kind):
    X, y, X_test, _ = make_gaussian(*shape, 3, separation=4)
    rng = np.random.default_rng(0)
    duplicated_rows = rng.permutation(len(y))[: len(y) // 2]
    X, item = (
        np.r_[X, PERTURBATIONS[kind](X[duplicated_rows], rng)],
        np.r_[np.arange(len(y)), duplicated_rows],
    )
    assert_grouped_as(fit(X, y[item]), X, y[item], item, X_test)


@pytest.mark.parametrize("shape", SHAPES)
def test_matched_pairs_with_opposite_labels_are_grouped(fit, shape):
    rng, (n, p) = np.random.default_rng(0), shape
    subject, y = np.arange(2 * n) // 2, np.arange(2 * n) % 2
    X = rng.normal(size=(n, p))[subject] + 0.1 * rng.normal(size=(2 * n, p)) + 0.1 * y[:, None]
    assert_grouped_as(fit(X, y), X, y, subject, X)


@pytest.mark.parametrize("encoding", ["counts", "binary"])
def test_documents_differing_by_one_word_are_grouped(fit, encoding):
    rng = np.random.default_rng(0)
    words = np.floor(900 ** rng.random((120, 25))).astype(int)
    X, y = np.zeros((2, 120, 900)), np.tile(np.arange(120) % 2, 2)
    for version, kept in zip(X, (words, words[:, 1:]), strict=True):
        np.add.at(version, (np.arange(120)[:, None], kept), 1)
    X = X.reshape(240, 900)
    assert fit(X if encoding == "counts" else X.clip(max=1), y).loo_accuracy_ < 0.68


def test_nested_near_duplicates_form_one_group():
    X, y, X_test, _ = make_gaussian(50, 300, separation=4)
    jittered = X + 0.2 * np.random.default_rng(0).normal(size=X.shape)
    X, y = np.r_[X, X.round(2), jittered, jittered.round(2)], np.tile(y, 4)
    assert_grouped_as(PreVal().fit(X, y), X, y, np.arange(200) % 50, X_test)


def test_near_duplicates_are_found_when_rows_exceed_sample_size(backend):
    X, y, *_ = make_gaussian(2500, 200, separation=0)
    X = np.repeat(X, 4, axis=0) + 0.05 * np.random.default_rng(0).normal(size=(10_000, 200))
    assert PreVal(backend=backend).fit(X, np.repeat(y, 4)).loo_accuracy_ < 0.535


def generate_smote_rows(minority, count, rng):
    distances = ((minority[:, None] - minority) ** 2).sum(axis=2)
    start = rng.integers(len(minority), size=count)
    end = np.argsort(distances)[start, rng.integers(1, 6, count)]
    return minority[start] + rng.random((count, 1)) * (minority[end] - minority[start])


@pytest.mark.parametrize("shape", [(130, 600), (500, 120)])
@pytest.mark.parametrize("minority_fraction", [0.08, 0.3])
def test_interpolated_rows_act_as_sample_weights(fit, shape, minority_fraction):
    X, y, X_test, y_test = make_gaussian(
        *shape, separation=3, prior=[1 - minority_fraction, minority_fraction]
    )
    count = len(y) - 2 * y.sum()
    synthetic = generate_smote_rows(X[y == 1], count, np.random.default_rng(0))
    model = fit(np.r_[X, synthetic].astype("f4"), np.r_[y, [1] * count])
    balanced = PreVal(class_weight="balanced").fit(X, y)
    assert compute_log_loss(model, X_test, y_test) < 1.25 * compute_log_loss(
        balanced, X_test, y_test
    )
    assert model.loo_accuracy_ == pytest.approx(balanced.loo_accuracy_, abs=0.07)
    recall = model.loo_proba_[len(y) :].argmax(axis=1).mean()
    assert recall == pytest.approx(balanced.loo_proba_[y == 1].argmax(axis=1).mean(), abs=0.15)


@pytest.mark.parametrize(("shape", "mean"), [((150, 350), 2), ((450, 90), 12)])
@pytest.mark.parametrize("cast", [np.trunc, np.round])
def test_interpolated_rows_are_found_after_a_cast_to_integers(fit, shape, mean, cast):
    rng, row_count = np.random.default_rng(0), shape[0]
    X, y = rng.poisson(mean, shape), (np.arange(row_count) % 6 == 0).astype(int)
    synthetic = cast(generate_smote_rows(X[y == 1], row_count * 2 // 3, rng)).astype(int)
    model = fit(np.r_[X, synthetic], np.r_[y, np.ones(len(synthetic), int)])
    assert model.loo_log_loss_ > 0.65


@pytest.mark.parametrize("curve", [np.asarray, np.sin])
@pytest.mark.parametrize("seed", range(3))
def test_rounded_rows_on_a_curve_are_not_flagged_as_interpolated(curve, seed):
    rng, y = np.random.default_rng(seed), np.arange(2300) % 2
    X = np.round(60 * curve(np.outer(rng.normal(size=2300) + y, rng.normal(size=40))))
    actual, expected = (
        compute_log_loss(PreVal().fit(X[:300], y[:300], groups=groups), X[300:], y[300:])
        for groups in (None, np.arange(300))
    )
    assert actual < 1.02 * expected


def make_similar_independent_rows(kind, rng):
    """Return independent rows that are close or collinear."""
    y = np.arange(300) % 2
    if kind == "two dimensions":
        return (rng.normal(size=(300, 2)) + y[:, None]) @ rng.normal(size=(2, 6)), y
    if kind == "one line":
        return np.outer(rng.normal(size=300) + y, rng.normal(size=5)), y
    if kind == "a lattice":
        return rng.integers(6, size=(300, 4)) + y[:, None] + 0.0, y
    if kind == "compact classes":
        return rng.normal(size=(5, 200))[np.arange(60) % 5] + rng.normal(size=(60, 200)) / 50, None
    level = rng.integers(50, size=300)  # a high-cardinality category, plus one numeric column
    return np.c_[np.eye(50)[level], rng.normal(size=300)], level % 2


@pytest.mark.parametrize(
    "kind",
    ["two dimensions", "one line", "a lattice", "compact classes", "categories"],
)
@pytest.mark.parametrize("seed", range(3))
def test_similar_independent_rows_are_not_grouped(kind, seed, monkeypatch):
    X, y = make_similar_independent_rows(kind, np.random.default_rng(seed))
    y = np.arange(60) % 5 if y is None else y
    model = PreVal().fit(X, y)
    monkeypatch.setattr("preval._problem.dependence.find._is_harmful", lambda *_: False)
    assert_same_model(model, PreVal().fit(X, y), X, 0.01)


def test_explicit_groups_disable_detection():
    X, y, *_ = make_gaussian(40, 300, separation=0)
    X, y = np.r_[X, X + 1e-3], np.r_[y, y]
    assert PreVal().fit(X, y, groups=np.arange(80)).loo_accuracy_ > 0.9


def test_near_duplicates_within_compact_classes_are_found():
    rng, y = np.random.default_rng(0), np.arange(60) % 20
    X = 6 * rng.normal(size=(20, 300))[y] + rng.normal(size=(60, 300))
    X, y = np.r_[X, X + 0.1 * rng.normal(size=X.shape)], np.r_[y, y]
    expected = PreVal().fit(X, y, groups=np.arange(120) % 60)
    np.testing.assert_allclose(PreVal().fit(X, y).path_, expected.path_)
