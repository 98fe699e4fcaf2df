"""``predict_set``. Its coverage is simulated in ``tests/evidence/test_guarantees.py``."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import preval
from preval import NotFittedError, PreVal
from preval.backend._devices import to_host
from tests.support import ROOT, make_gaussian, run_python

X, y, X_test, y_test = make_gaussian(3000, 10, 3, prior=[0.8, 0.15, 0.05], n_test=20_000)


@pytest.fixture(scope="module")
def model():
    return PreVal().fit(X, y)


def compute_coverages(sets):
    is_covered = sets[np.arange(len(y_test)), y_test]
    return is_covered.mean(), np.bincount(y_test, is_covered) / np.bincount(y_test)


@pytest.mark.parametrize("coverage", [0.8, 0.9, 0.975])
def test_per_class_coverage(model, coverage):
    np.testing.assert_allclose(
        compute_coverages(model.predict_set(X_test, coverage))[1], coverage, atol=0.06
    )


def test_marginal_coverage_undercovers_rare_class(model):
    sets = model.predict_set(X_test, per_class=False)
    overall, by_class = compute_coverages(sets)
    assert overall == pytest.approx(0.9, abs=0.015)
    assert by_class[2] < 0.7
    assert sets.sum() < model.predict_set(X_test).sum()


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.floats(0.01, 0.999), st.booleans(), st.integers(12, 200))
def test_no_set_is_empty(coverage, per_class, n):
    model = PreVal().fit(X[:n], np.append(y[: n - 2], [1, 2]))
    sets = model.predict_set(np.vstack([X_test[:50], 1e6 * X_test[:50]]), coverage, per_class)
    assert sets.dtype == bool
    assert sets.any(axis=1).all()


@pytest.mark.parametrize("class_count", [2, 12])
def test_row_below_all_thresholds_gets_smallest_set_reaching_coverage(class_count):
    X, y, *_ = make_gaussian(900, 25, class_count, separation=7)
    model = PreVal().fit(X, y)
    between_classes = 0.05 * np.random.default_rng(0).normal(size=(200, 25)) + X.mean(axis=0)
    proba, sets = model.predict_proba(between_classes), model.predict_set(between_classes, 0.8)
    mass, smallest = (proba * sets).sum(axis=1), np.where(sets, proba, 1).min(axis=1)
    assert (mass - smallest < 0.8).all()
    assert (mass >= 0.8).all()
    assert (smallest > (proba * ~sets).max(axis=1)).all()
    assert (sets.sum(axis=1) > 1).mean() > 0.5


def test_low_threshold_class_is_not_a_singleton_out_of_distribution():
    rng, y = np.random.default_rng(0), np.arange(1500) % 10
    # Class 0 is hard to recognize, so out-of-distribution rows reach only its threshold.
    scale = np.where(y == 0, 4, 1)[:, None]
    model = PreVal().fit(scale * rng.normal(size=(1500, 10)) + 6 * np.eye(10)[y], y)
    X_shifted = 0.5 * rng.normal(size=(500, 10)) - np.eye(10)[0]
    is_uncertain = model.predict_proba(X_shifted).max(axis=1) < 0.5
    assert is_uncertain.sum() > 100
    assert model.predict_set(X_shifted)[is_uncertain].sum(axis=1).min() > 1


def test_coverage_is_weighted_by_sample_weight():
    weights = np.array([0.05, 1, 1])[y]
    sets = PreVal().fit(X, y, weights).predict_set(X_test, per_class=False)
    is_covered = sets[np.arange(len(y_test)), y_test]
    assert np.average(is_covered, weights=np.array([0.05, 1, 1])[y_test]) == pytest.approx(
        0.9, abs=0.03
    )


def test_rare_class_is_always_included_and_zero_weight_class_never():
    labels, weights = np.append(y[:-4], [3, 3, 3, 4]), np.arange(len(y)) < len(y) - 1
    sets = PreVal().fit(X, labels, weights).predict_set(X_test)
    assert (sets[:, 3].all(), sets[:, 4].any()) == (True, False)


def test_few_shot_classes_use_pooled_threshold():
    X, y, X_test, y_test = make_gaussian(200, 50, 40, separation=7)
    sets = PreVal().fit(X, y).predict_set(X_test)
    assert sets[np.arange(len(y_test)), y_test].mean() > 0.88
    assert sets.sum(axis=1).mean() < 2


def test_saved_model_gives_same_sets_with_only_numpy(tmp_path):
    model = PreVal().fit(X, y)
    model.save(tmp_path / "model")
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["numba", "scipy", "sklearn", "pandas"]))
import preval
print(preval.load("model").predict_set({X_test[:50].tolist()}, 0.95).tolist())
"""
    assert run_python(code, cwd=tmp_path) == str(model.predict_set(X_test[:50], 0.95).tolist())


def test_refit_resets_thresholds():
    model = PreVal().fit(X[:100], y[::-1][:100])
    model.predict_set(X_test)
    np.testing.assert_array_equal(model.fit(X, y).predict_set(X), PreVal().fit(X, y).predict_set(X))


def test_older_stored_models():
    model, features, *_ = pickle.loads((ROOT / "tests/data/format_1.pickle").read_bytes())[0]
    assert model.predict_set(features).any(axis=1).all()
    with pytest.raises(ValueError, match="a saved one keeps none"):
        preval.load(ROOT / "tests/data/format_4.npz").predict_set(features)
    model, features, *_ = pickle.loads((ROOT / "tests/data/format_5.pickle").read_bytes())[0]
    saved = preval.load(ROOT / "tests/data/format_5.npz")
    np.testing.assert_array_equal(
        saved.predict_set(features, 0.7), model.predict_set(features, 0.7)
    )


def test_sets_are_computed_on_input_device(cupy):
    model = PreVal().fit(X + 2 * np.eye(3, 10)[y], y)  # many test rows then reach no threshold
    on_gpu = model.predict_set(cupy.asarray(X_test))
    assert isinstance(on_gpu, cupy.ndarray)
    np.testing.assert_array_equal(to_host(on_gpu), model.predict_set(X_test))
    lazy = model.predict_set(pytest.importorskip("dask.array").from_array(X_test, (7000, -1)))
    np.testing.assert_array_equal(lazy.compute(), model.predict_set(X_test))


def test_multilabel_coverage():
    Y = np.eye(3)[y]
    Y[:500, 0] = np.nan
    np.testing.assert_allclose(
        compute_coverages(PreVal().fit(X, Y).predict_set(X_test))[1], 0.9, atol=0.04
    )


def test_unfitted_model_and_invalid_coverage_raise(model):
    with pytest.raises(NotFittedError):
        PreVal().predict_set(X)
    for coverage in (0, 1, 90, np.nan, "high"):
        with pytest.raises(ValueError, match="coverage must be from"):
            model.predict_set(X, coverage)
