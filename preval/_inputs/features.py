"""Detect the container type of X, and validate X without copying it."""

from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.labels import get_pandas_index
from preval._inputs.stores import (
    FloatStore,
    SparseStore,
    StoreSubset,
    fill_masked_with_nan,
    is_sparse_store,
    open_backed_view,
    read_store,
)
from preval._inputs.tables.readers import ArrayTable, open_column, open_table
from preval._inputs.tables.table import Table
from preval._inputs.tables.vectors import find_vector_length, read_vectors
from preval._utils.arrays import is_dask, is_gpu_sparse, is_instance, is_on_gpu, is_sparse
from preval._utils.types import Host, Matrix
from preval.backend._devices import to_host


class Features(NamedTuple):
    values: Any
    """A real matrix, a ``Table`` or a ``DaskTable``."""
    columns: list[Any] | None = None
    """A data frame's column labels."""
    index: Any = None
    """Its row labels, as a pandas index."""

    @property
    def is_matrix(self) -> bool:
        return hasattr(self.values, "dtype")


def check_features(X: Any) -> Features:
    """Check X's shape and type. Its values are checked later, as they are read."""
    features = Features(X) if type(X) is np.ndarray else _open_features(X)
    X = features.values
    if isinstance(X, np.ndarray) and X.dtype.names and X.ndim == 1:
        features = Features(_convert_records(X), list(X.dtype.names))
        X = features.values
    _check_shape(X.shape)
    if not features.is_matrix or X.dtype.kind in "biuf":
        return features
    if X.dtype.kind == "c":
        raise ValueError("Complex data not supported: X must contain real numbers.")
    if np.can_cast(X.dtype, np.float32):  # bfloat16, and other types from outside NumPy
        return features._replace(values=X.astype(np.float32) if is_dask(X) else FloatStore(X))
    if X.dtype.kind not in "mMOSTU":
        raise TypeError(f"X must contain numbers, text or dates; got dtype {X.dtype}.")
    return features._replace(values=convert_to_table(X, features.columns))


def convert_to_table(X: Matrix, columns: list[Any] | None) -> Any:
    """Wrap a matrix as a table, so that its columns can be parsed as text or categories."""
    if is_dask(X):
        from preval._inputs.tables.dask import DaskTable

        return DaskTable(X)
    matrix = to_host(read_block(X, slice(None)))
    return ArrayTable(matrix.toarray() if is_sparse(matrix) else matrix, columns)


def read_block(X: Matrix, rows: slice | Host, columns: slice = slice(None)) -> Any:
    """Return part of X as a NumPy, SciPy sparse or GPU array, and a view where possible."""
    if isinstance(X, np.ndarray):
        if X.flags.f_contiguous and not isinstance(rows, slice):  # fancy indexing is slow
            block = X.T[columns].take(rows, axis=1).T
        else:
            block = X[rows, columns]
    elif is_sparse(X):
        column_key, row_key = (slice(None), columns), (rows, slice(None))
        for key in (column_key, row_key) if X.format == "csc" else (row_key, column_key):
            X = X if all(isinstance(k, slice) and k == slice(None) for k in key) else X[key]
        return X
    elif is_on_gpu(X):
        return X[rows, columns]
    else:
        block = read_store(X, rows, columns)
    return block if is_on_gpu(block) or is_sparse(block) else fill_masked_with_nan(block)


def check_same_columns(expected: list[Any], actual: list[Any]) -> None:
    """Raise ValueError for different string labels, or for labels of any type reordered."""
    if expected == actual:
        return
    missing, unexpected = set(expected) - set(actual), set(actual) - set(expected)
    if not missing and not unexpected and len(expected) == len(actual):
        pairs = enumerate(zip(expected, actual, strict=True))
        index = next(i for i, pair in pairs if len({*pair}) > 1)
        raise ValueError(
            f"X's columns are in another order than before: column {index} is {actual[index]!r}, "
            f"but was {expected[index]!r}."
        )
    if isinstance(expected[0], str) and isinstance(actual[0], str):
        raise ValueError(
            f"X's feature names differ from before. Missing: {sorted(missing, key=str)[:5]}. "
            f"Unexpected: {sorted(unexpected, key=str)[:5]}."
        )


def _open_features(X: Any) -> Features:
    index = get_pandas_index(X)
    if (table := open_column(X)) is not None:
        return Features(_read_vector_column(table), None, index)
    if is_instance(X, "dask.dataframe", "DataFrame"):
        from preval._inputs.tables.dask import DaskTable

        X = DaskTable(X)
    if is_instance(X, "preval._inputs.tables.dask", "DaskTable"):
        return Features(X, X.columns, X.index)
    if (table := open_table(X)) is not None:
        return Features(table, table.columns, index)
    if is_instance(X, "anndata", "AnnData"):
        matrix = open_backed_view(X) if X.isbacked and X.is_view else X.X
        if matrix is None:
            raise ValueError("This AnnData has no X. Pass one of its layers, or an entry of obsm.")
        return Features(_convert_to_array(matrix), X.var_names.tolist(), X.obs_names)
    if is_instance(X, "polars", "LazyFrame"):
        raise TypeError("X is a polars LazyFrame. Call its collect() first.")
    return Features(_convert_to_array(X))


def _read_vector_column(table: Table) -> Host:
    """Return the (rows, length) matrix of a single column that has a vector in each row."""
    length = find_vector_length(table.read_coded(0)) if table.coded_columns else None
    if length is None:
        _check_shape(table.shape[:1])
    return read_vectors(table.read_coded(0), length or 0, table.get_name(0))


def _convert_records(X: Host) -> Host:
    """Return an object matrix. Dates are cast first: ``tolist`` makes nanoseconds integers."""
    types = [(name, X.dtype[name]) for name in X.dtype.names or ()]
    types = [(name, np.dtype(f"{t.kind}8[us]") if t.kind in "mM" else t) for name, t in types]
    return np.array(X.astype(types, copy=False).tolist(), object)


def _convert_to_array(X: Any) -> Any:
    if is_instance(X, "xarray", "DataArray"):
        X = X.data
    if isinstance(X, SparseStore | StoreSubset):
        return X
    if is_dask(X):
        return X.copy().compute_chunk_sizes() if np.isnan(X.shape).any() else X
    if is_gpu_sparse(X):  # a small transfer; the fit uploads the entries again after scaling
        X = X.get()
    if is_sparse(X):
        _check_shape(X.shape)
        X = X if X.format in ("csr", "csc") else X.tocsr()
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        return X
    if is_sparse_store(X):
        return SparseStore(X)
    if is_on_gpu(X) and (find_spec("cupy") or not is_instance(X, "torch", "Tensor")):
        from preval.backend import get_backend

        return get_backend("cupy").to_device(X)
    X = to_host(X)
    is_store = hasattr(type(X), "chunks") or hasattr(X, "chunks")  # the property may raise
    if is_store and isinstance(getattr(X, "dtype", None), np.dtype):  # HDF5 or Zarr
        return X
    try:
        if isinstance(X, list | tuple) and any(
            is_instance(row, "numpy.ma", "MaskedArray") for row in X
        ):
            X = np.ma.stack(X)
        is_masked_array = is_instance(X, "numpy.ma", "MaskedArray")
        if is_masked_array and X.dtype.names:
            return np.array(X.tolist(), object)
        if is_masked_array and np.ma.is_masked(X):
            return FloatStore(X) if X.dtype.kind in "biuf" else np.where(X.mask, None, X.data)
        return np.asarray(X)
    except ValueError as error:
        raise ValueError(f"X must be a table with rows of equal length. {error}") from None


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"X must be 2-D, of shape (rows, features), but has shape {shape}. Reshape your data "
            "with X.reshape(-1, 1) for one feature or X.reshape(1, -1) for one row."
        )
    if 0 in shape:
        kind = "feature(s)" if shape[0] else "row(s)"
        raise ValueError(f"X has 0 {kind} (shape={shape}) while a minimum of 1 is required.")
