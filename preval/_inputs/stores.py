"""Matrix interfaces for containers that are read in chunks."""

from typing import Any

import numpy as np

from preval._utils.arrays import get_chunk_shape, get_float_dtype, split_range
from preval._utils.types import Host

_PART_ENTRIES = 1 << 22
_SUBSET_PART_ENTRIES = 1 << 18


def read_store(X: Any, rows: slice | Host, columns: slice) -> Any:
    """Stores require increasing row indices, and read a range far faster than a list."""
    if isinstance(rows, slice):
        return X[rows, columns]
    start, stop = int(rows.min()), int(rows.max()) + 1
    if stop - start <= 2 * len(rows):
        return X[start:stop, columns][rows - start]
    sorted_rows, inverse = np.unique(rows, return_inverse=True)
    return X[sorted_rows, columns][inverse]


class FloatStore:
    """A matrix whose blocks are converted to floats, with NaN for masked entries."""

    def __init__(self, X: Any) -> None:
        self._X, self.shape, self.dtype = X, X.shape, get_float_dtype(X.dtype)
        self.chunks = get_chunk_shape(X)

    def __getitem__(self, key: Any) -> Host:
        return fill_masked_with_nan(self._X[key]).astype(self.dtype, copy=False)


def fill_masked_with_nan(block: Any) -> Host:
    if type(block) is not np.ndarray and np.ma.is_masked(block):
        return np.asarray(block.astype(get_float_dtype(block.dtype)).filled(np.nan))
    return np.asarray(block)


class StoreSubset:
    """A row and column subset of a dense store."""

    def __init__(self, store: Any, rows: Host, columns: Host) -> None:
        self._store, self._rows, self._columns = store, rows, columns
        self.shape, self.dtype = (len(rows), len(columns)), store.dtype

    def __getitem__(self, key: tuple[slice | Host, slice]) -> Host:
        rows, columns = self._rows[key[0]], self._columns[key[1]]
        start, stop = int(columns.min()), int(columns.max()) + 1
        block, order = np.empty((len(rows), len(columns)), self.dtype), rows.argsort()
        for part in split_range(len(rows), _SUBSET_PART_ENTRIES // (stop - start)):
            values = read_store(self._store, rows[order[part]], slice(start, stop))
            block[order[part]] = values[:, columns - start]
        return block


class SparseStore:
    """An on-disk CSR or CSC matrix of AnnData, or a row and column subset of one.

    The file can be sliced only along its major axis.
    """

    def __init__(self, store: Any, rows: Host | None = None, columns: Host | None = None) -> None:
        self._store, self.format, self.dtype = store, store.format, np.dtype(store.dtype)
        self._indices = [rows, columns]
        self.shape = tuple(
            size if indices is None else len(indices)
            for size, indices in zip(store.shape, self._indices, strict=True)
        )
        self._major_axis = int(self.format == "csc")
        major = self._indices[self._major_axis]
        sizes = np.diff(store.group["indptr"][:])
        self._read_count = int((sizes if major is None else sizes[major]).sum())
        self.nnz = min(self._read_count, self.shape[0] * self.shape[1] - 1)
        """An upper bound, if part of the minor axis is selected."""

    def __getitem__(self, key: tuple[slice | Host, slice]) -> Any:
        from scipy import sparse

        axis, parts = self._major_axis, []
        selectors = [k if i is None else i[k] for k, i in zip(key, self._indices, strict=True)]
        major, minor = np.arange(self._store.shape[axis])[selectors[axis]], selectors[1 - axis]
        for chunk in split_range(
            len(major), _PART_ENTRIES * self.shape[axis] // max(self._read_count, 1)
        ):
            selected: Any = major[chunk]
            if (np.diff(selected) == 1).all():  # a range is read far faster than a list
                selected = slice(int(selected[0]), int(selected[-1]) + 1)
            part = self._store[:, selected].T if axis else self._store[selected]
            parts.append(sparse.csr_array(part)[:, minor])
        block = sparse.vstack(parts, "csr")
        block.sum_duplicates()
        return block.T if axis else block


def is_sparse_store(X: Any) -> bool:
    return hasattr(type(X), "to_memory") and getattr(X, "format", None) in ("csr", "csc")


def open_backed_view(view: Any) -> StoreSubset | SparseStore:
    """Return the matrix of a view of a backed AnnData, whose own ``X`` would load all of it."""
    store = view._adata_ref.X
    rows, columns = (
        np.arange(size)[selector].reshape(-1)
        for size, selector in zip(store.shape, (view._oidx, view._vidx), strict=True)
    )
    return (SparseStore if is_sparse_store(store) else StoreSubset)(store, rows, columns)
