"""Detect array types without importing the libraries that define them."""

import sys
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

_DLPACK_CUDA = (2, 13)  # device and managed memory


def is_instance(value: Any, module: str, name: str) -> bool:
    """Return ``isinstance(value, module.name)``, which is False if ``module`` is not imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_sparse(value: Any) -> bool:
    return not isinstance(value, np.ndarray) and (
        is_instance(value, "scipy.sparse", "sparray")
        or is_instance(value, "scipy.sparse", "spmatrix")
    )


def is_gpu_sparse(value: Any) -> bool:
    module = "cupyx.scipy.sparse"
    return is_instance(value, module, "spmatrix") or is_instance(value, module, "sparray")


def is_missing(value: Any) -> bool:
    """Return whether a Python value is None, NaN, NaT, pandas' NA or NumPy's masked constant."""
    equal = value == value
    return value is None or not isinstance(equal, bool | np.bool_) or not equal


def is_dask(value: Any) -> bool:
    return is_instance(value, "dask.array", "Array")


def is_dask_frame(value: Any) -> bool:
    """Return whether ``value`` is a Dask DataFrame or Series."""
    return any(is_instance(value, "dask.dataframe", name) for name in ("DataFrame", "Series"))


def is_dask_collection(value: Any) -> bool:
    return "dask" in sys.modules and (is_dask(value) or is_dask_frame(value))


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, np.ndarray) or not hasattr(type(value), "__dlpack_device__"):
        return False
    try:
        return value.__dlpack_device__()[0] in _DLPACK_CUDA
    except (BufferError, RuntimeError, TypeError, ValueError):
        # Sharded arrays, and arrays on devices unknown to DLPack, can still be copied to the host.
        return False


def get_chunk_shape(X: Any) -> Any:
    """Return a store's chunk shape, or None if it is unchunked or has irregular chunks."""
    try:
        return getattr(X, "chunks", None)
    except NotImplementedError:  # Zarr's rectilinear chunks
        return None


def compute_density(X: Any) -> float:
    """Return the fraction of X's entries that are stored."""
    return float(X.nnz / (X.shape[0] * X.shape[1])) if hasattr(X, "nnz") else 1.0


@cache
def get_float_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return float32 if it holds every value of ``dtype``, else float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def split_range(total: int, length: int) -> Iterator[slice]:
    """Split ``range(total)`` into the fewest near-equal slices of at most ``length``."""
    slice_count = -(-total // max(length, 1))
    for index in range(slice_count):
        yield slice(total * index // slice_count, total * (index + 1) // slice_count)


def split_by_entries(indptr: Any, length: int) -> list[slice]:
    """Split the rows of a compressed matrix into slices of about ``length`` stored entries."""
    inner_boundaries = np.searchsorted(
        indptr, [entries.start for entries in split_range(int(indptr[-1]), length)]
    )
    boundaries = np.unique([0, *inner_boundaries, len(indptr) - 1]).tolist()
    return [slice(*pair) for pair in pairwise(boundaries)]
