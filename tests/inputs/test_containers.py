"""Unusual layouts and types of the supported containers."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from preval import PreVal
from tests.support import assert_same_model, make_gaussian

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])

X, y, *_ = make_gaussian(360, 3)
X = (8 * X).round()


def assert_fits_like_array(container, array=X, **vectors):
    model = PreVal().fit(container, y, **vectors)
    assert_same_model(PreVal().fit(array, y, **vectors), model, array, 1e-5, container)


def test_arrow_dictionaries_that_overflow_their_index_type_together():
    indices = pa.array(np.arange(180) % 90, pa.int8())
    chunks = [pa.DictionaryArray.from_arrays(indices, [f"{p}{i}" for i in range(90)]) for p in "ab"]
    column = pa.chunked_array(chunks)
    assert_fits_like_array(pa.table({"c": column}), pd.DataFrame({"c": column.to_pylist()}))


def test_an_empty_arrow_chunk(monkeypatch):
    monkeypatch.setattr("preval._inputs.tables.matrix._MAX_EAGER_ENTRIES", 0)
    chunked_column = pa.chunked_array([X[:50, 0], X[:0, 0], X[50:, 0]])
    assert_fits_like_array(
        pa.table([chunked_column, X[:, 1], X[:, 2]], list("abc")), groups=np.arange(360) % 40
    )


@pytest.mark.parametrize("list_type", [pa.list_view, pa.large_list_view])
def test_a_sliced_list_view(list_type):
    expected = X.copy()
    expected[5] = np.nan
    column = pa.array(
        [[0.0] * 3, None, *X[:5].tolist(), None, *X[6:].tolist()], list_type(pa.float64())
    )
    assert_fits_like_array(pa.table({"v": column})[2:], expected)


def test_an_arrow_tensor_in_pandas():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(X)
    assert_fits_like_array(pd.DataFrame({"v": pd.arrays.ArrowExtensionArray(tensors)}))


@pytest.mark.skipif(not hasattr(pl, "Int128"), reason="polars has no Int128")
def test_128_bit_integers():
    assert_fits_like_array(pl.DataFrame(X).cast(pl.Int128))


def test_bfloat16(fit):
    rounded = X.astype(pytest.importorskip("ml_dtypes").bfloat16)
    if fit.args[0] != "sparse":  # SciPy has no such type
        assert_same_model(PreVal().fit(X, y), fit(rounded, y), X, 1e-5, rounded)


class RectilinearStore:
    shape, dtype = X.shape, X.dtype

    @property
    def chunks(self):
        raise NotImplementedError("The chunks are not regular.")

    def __getitem__(self, key):
        return X[key]


class ShardedArray:
    def __dlpack_device__(self):
        raise BufferError("The array is on several devices.")

    def __array__(self, dtype=None, copy=None):
        return X


class DeviceSparseArray:
    def get(self):
        return sparse.csr_array(X)


@pytest.mark.parametrize("container", [RectilinearStore(), ShardedArray()], ids=["zarr", "jax"])
def test_containers_whose_optional_members_raise(container):
    assert_fits_like_array(container)


def test_a_cupy_sparse_array(monkeypatch):
    module = SimpleNamespace(sparray=DeviceSparseArray)
    monkeypatch.setitem(sys.modules, "cupyx.scipy.sparse", module)
    model = PreVal(backend="numpy").fit(DeviceSparseArray(), y)
    assert_same_model(PreVal().fit(X, y), model, X, 1e-6, DeviceSparseArray())
