"""Logistic refinement makes few passes over X and respects `max_memory`."""

import numpy as np
import pytest

from preval import PreVal
from tests.sources.test_batches import MultiPassIterable, split_batches
from tests.support import assert_same_model, compute_log_loss, make_skewed, measure_peak_bytes


@pytest.fixture(autouse=True)
def disable_outlier_detection(monkeypatch):
    """Log-normal columns would trigger outlier detection, which adds passes over X."""
    monkeypatch.setattr("preval._fit.outliers.measure_rows", lambda *_: None)


@pytest.mark.parametrize(("n", "max_passes"), [(8000, 6), (90_000, 11)])
def test_shuffled_batches_give_same_model_within_max_passes(backend, n, max_passes):
    X, y, X_test, _ = make_skewed(n, 6)
    orders = [
        np.random.default_rng(pass_index).permutation(n) for pass_index in range(max_passes + 1)
    ]
    batches = MultiPassIterable(
        lambda pass_index: split_batches(X[orders[pass_index]], y[orders[pass_index]], size=5000)
    )
    model = PreVal(backend=backend, dtype="float64").fit_batches(batches)
    expected = PreVal(dtype="float64").fit(X, y)
    assert expected.logistic_share_ > 0.9
    assert_same_model(model, expected, X_test, 1e-6)
    expected_loo_proba = expected.loo_proba_[orders[batches.count]]
    np.testing.assert_allclose(model.loo_proba_, expected_loo_proba, atol=1e-6)


def test_batches_may_reuse_their_buffer():
    X, y, X_test, _ = make_skewed(4000, 6)
    buffer = np.empty((1000, 6))

    def refill_buffer(_):
        for batch, labels in split_batches(X, y, size=1000):
            buffer[:] = batch
            yield buffer, labels

    model = PreVal(max_memory=5e6).fit_batches(MultiPassIterable(refill_buffer))
    assert_same_model(model, PreVal().fit(X, y), X_test, 1e-6)


@pytest.mark.parametrize("is_grouped", [False, True])
def test_sampled_refinement_approximates_full_refinement(is_grouped, monkeypatch):
    X, y, X_test, y_test = make_skewed(90_000, 6)
    groups = np.arange(len(y)) % 3 if is_grouped else None
    sampled = PreVal().fit(X, y, groups=groups)
    monkeypatch.setattr("preval._fit.candidates.logistic.objective._MIN_ROWS", np.inf)
    unsampled = PreVal().fit(X, y, groups=groups)
    assert sampled.loo_log_loss_ != unsampled.loo_log_loss_
    assert sampled.loo_log_loss_ == pytest.approx(unsampled.loo_log_loss_, rel=0.01)
    assert compute_log_loss(sampled, X_test, y_test) < 1.005 * compute_log_loss(
        unsampled, X_test, y_test
    )


@pytest.mark.parametrize("storage", ["array", "file"])
@pytest.mark.parametrize(("n", "p", "k"), [(100_000, 100, 2), (60_000, 30, 20), (8000, 300, 8)])
def test_peak_memory_is_below_max_memory(storage, n, p, k, tmp_path):
    X, y, X_test, y_test = make_skewed(n, p, k, strength=6)
    X, max_memory = X.astype("f4"), 3e7
    unlimited_loss = compute_log_loss(PreVal().fit(X, y), X_test, y_test)
    if storage == "file":
        np.save(tmp_path / "X.npy", np.asfortranarray(X))
        X = np.load(tmp_path / "X.npy", mmap_mode="r")
    model = PreVal(max_memory=max_memory)
    assert measure_peak_bytes(lambda: model.fit(X, y)) < max_memory
    assert compute_log_loss(model, X_test, y_test) < 1.06 * unlimited_loss


def test_in_memory_array_is_not_copied():
    X, y, *_ = make_skewed(40_000, 400, 2, strength=8)
    model = PreVal()
    assert measure_peak_bytes(lambda: model.fit(X, y)) < X.nbytes / 2
    assert model.logistic_share_ > 0.5


def test_hdf5_dataset_gives_same_model(tmp_path):
    X, y, X_test, _ = make_skewed(8000, 6)
    with pytest.importorskip("h5py").File(tmp_path / "X.h5", "w") as file:
        model = PreVal().fit(file.create_dataset("X", data=X, chunks=(500, 6)), y)
    assert model.logistic_share_ > 0.9
    assert_same_model(model, PreVal().fit(X, y), X_test, 1e-6)
