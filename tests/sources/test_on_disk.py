import numpy as np
import pytest

from preval import PaperPreVal, PreVal
from preval._sources.arrays import split_read_chunks
from tests.support import assert_same_model, make_gaussian, measure_peak_bytes


@pytest.fixture(autouse=True)
def use_small_read_chunks(monkeypatch):
    monkeypatch.setattr("preval._runtime.memory.READ_CHUNK_BYTES", 300_000)


@pytest.fixture(params=["memmap", "hdf5", "zarr"])
def write_store(request, tmp_path):
    def write(X):
        chunks = (min(X.shape[0] // 7, 900), X.shape[1] // 3)
        if request.param == "memmap":
            np.save(tmp_path / "X.npy", X)
            return np.load(tmp_path / "X.npy", mmap_mode="r")
        if request.param == "zarr":
            return pytest.importorskip("zarr").create_array(tmp_path / "X", data=X, chunks=chunks)
        file = pytest.importorskip("h5py").File(tmp_path / "X.h5", "w")
        request.addfinalizer(file.close)
        return file.create_dataset("X", data=X, chunks=chunks)

    return write


@pytest.mark.parametrize("shape", [(9000, 20), (500, 20), (80, 2000)])
def test_store_matches_in_memory_fit(backend, write_store, shape):
    X, y, *_ = make_gaussian(*shape, 3, separation=5)
    rng, stored = np.random.default_rng(0), write_store(X)
    weights, groups = rng.integers(3, size=len(y)), rng.integers(12, size=len(y))
    for fit_arguments in (
        {},
        {"sample_weight": weights},
        {"sample_weight": weights, "groups": groups},
    ):
        model = PreVal(backend=backend).fit(stored, y, **fit_arguments)
        expected = PreVal().fit(X, y, **fit_arguments)
        assert_same_model(expected, model, X, 1e-6, stored)
        np.testing.assert_allclose(model.loo_proba_, expected.loo_proba_, atol=1e-6)
    assert_same_model(PaperPreVal().fit(X, y), PaperPreVal(backend=backend).fit(stored, y), X, 1e-5)


def test_nan_is_located_in_a_store(write_store):
    X, y, *_ = make_gaussian(9000, 20)
    model = PreVal(missing="error").fit(X, y)
    X[8123, 17] = np.nan
    stored = write_store(X)
    for action in (lambda: model.fit(stored, y), lambda: model.predict(stored)):
        with pytest.raises(ValueError, match="row 8123, column 17"):
            action()


def test_store_is_streamed(write_store):
    X, y, *_ = make_gaussian(60_000, 200, n_test=1)
    stored = write_store(X)
    assert measure_peak_bytes(lambda: PreVal().fit(stored, y).predict(stored)) < 0.6 * X.nbytes


class CountingStore:
    chunks = None

    def __init__(self, X):
        self._X, self.shape, self.dtype, self.read_entry_count = X, X.shape, X.dtype, 0

    def __getitem__(self, key):
        self.read_entry_count += self._X[key].size
        return self._X[key].copy()


def test_matrix_can_lower_the_read_chunk_size():
    X = CountingStore(np.zeros((100, 10)))
    assert split_read_chunks(X, 0, 8000) == [slice(0, 100)]
    X.read_chunk_bytes = 4000
    assert split_read_chunks(X, 0, 8000) == [slice(0, 50), slice(50, 100)]


@pytest.mark.parametrize("shape", [(20_000, 60), (2000, 60), (100, 3000)])
@pytest.mark.parametrize("variant", ["plain", "weights", "small groups", "large groups"])
def test_x_is_read_at_most_three_times(shape, variant):
    X, y, *_ = make_gaussian(*shape, 3)
    rows, stored = np.arange(len(y)), CountingStore(X)
    weights = 1 + rows % 3 if variant == "weights" else None
    groups = {"small groups": rows // 5, "large groups": rows * 3 // len(y)}.get(variant)
    is_small = shape == (2000, 60)  # refinement always runs on small X, adding two passes
    PreVal(refine=not is_small).fit(stored, y, weights, groups)
    # Distinguishing duplicates from random collisions needs one more pass.
    extra_pass_count = shape[0] < shape[1] and variant == "weights"
    assert stored.read_entry_count <= (3 + extra_pass_count) * X.size
