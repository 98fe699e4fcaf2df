"""Open a container as a table.

Any library that offers the Arrow C stream is read through that. pandas and polars are read through
their own methods, because they are often installed without PyArrow.
"""

import sys
from decimal import Decimal
from itertools import groupby
from types import NoneType
from typing import Any

import numpy as np

from preval._inputs.tables.table import CodedColumn, Table, count_rows, factorize_objects
from preval._utils.arrays import is_instance
from preval._utils.types import Host

_MAX_PYTHON_ROWS = 1000  # up to this, factorizing in Python is faster than polars' call overhead
_NUMBER_TYPES = int, float, Decimal, np.bool_, np.integer, np.floating, NoneType


def open_table(X: Any) -> Table | None:
    """Return None if X is not a data frame."""
    if is_instance(X, "pandas", "DataFrame"):
        return PandasTable(X)
    if is_instance(X, "polars", "DataFrame"):
        return PolarsTable(X)
    return ArrowTable(X) if hasattr(type(X), "__arrow_c_stream__") else None


def open_column(X: Any) -> Table | None:
    """Return a table of one column, or None if X is not a data frame's column."""
    if is_instance(X, "pandas", "Series") or is_instance(X, "polars", "Series"):
        return open_table(X.to_frame())
    if is_instance(X, "pyarrow", "Array") or is_instance(X, "pyarrow", "ChunkedArray"):
        return ArrowTable({"X": X})
    return None


class ArrayTable(Table):
    """A NumPy matrix of numbers, text, dates or Python objects."""

    def __init__(self, X: Host, columns: list[Any] | None = None) -> None:
        candidates = () if X.dtype.kind in "biuf" else X.T
        coded = [index for index, column in enumerate(candidates) if not _is_numeric(column)]
        super().__init__((X.shape[0], X.shape[1]), columns, coded, X.dtype == np.float32)
        self._X = X

    def read_numbers(
        self, rows: slice | Host, columns: slice | list[int], dtype: np.dtype[Any]
    ) -> Host:
        return np.asarray(self._X[rows][:, columns], dtype)

    def read_temporal(self, index: int) -> Host | None:
        return self._X[:, index] if self._X.dtype.kind in "mM" else None

    def _factorize(self, index: int) -> CodedColumn:
        column = self._X[:, index]  # tolist turns nanoseconds into integers
        return factorize_objects(list(column) if column.dtype.kind in "mM" else column.tolist())


def _is_numeric(column: Host) -> bool:
    types = set(map(type, column))  # NumPy counts timedelta64 as an integer
    return np.timedelta64 not in types and all(issubclass(kind, _NUMBER_TYPES) for kind in types)


class PandasTable(Table):
    def __init__(self, frame: Any) -> None:
        types = frame.dtypes.tolist()
        distinct = {id(dtype): dtype for dtype, _ in groupby(types)}.values()  # runs are long
        numeric = [dtype for dtype in distinct if dtype.kind in "biuf"]
        coded = []
        if len(numeric) < len(distinct):
            coded = [index for index, dtype in enumerate(types) if dtype.kind not in "biuf"]
        is_float32 = all(d.kind == "f" and getattr(d, "itemsize", 8) <= 4 for d in numeric)
        super().__init__(frame.shape, frame.columns.tolist(), coded, is_float32)
        self._frame, self._types = frame, types

    def read_numbers(
        self, rows: slice | Host, columns: slice | list[int], dtype: np.dtype[Any]
    ) -> Host:
        part = self._frame
        row_key, column_key = (rows, slice(None)), (slice(None), columns)
        # A slice is a view, so it goes first.
        for key in (row_key, column_key) if isinstance(rows, slice) else (column_key, row_key):
            part = part if all(map(_selects_all, key)) else part.iloc[key]
        try:
            return np.asarray(part.to_numpy(dtype))
        except (TypeError, ValueError):  # pandas.NA
            return np.asarray(part.astype("Float64").to_numpy(dtype, na_value=np.nan))

    def read_temporal(self, index: int) -> Host | None:
        dtype = self._types[index]
        if is_instance(dtype, "pandas", "PeriodDtype"):
            return np.asarray(self._frame.iloc[:, index].dt.to_timestamp())
        if dtype.kind not in "mM":
            return None
        values = self._frame.iloc[:, index].array
        if is_instance(dtype, "pandas", "ArrowDtype"):
            return ArrowTable({"X": values}).read_temporal(0)
        return np.asarray(values, f"{dtype.kind}8[us]")

    def _factorize(self, index: int) -> CodedColumn:
        column = self._frame.iloc[:, index]
        if hasattr(column.dtype, "categories"):
            return CodedColumn(column.cat.categories.tolist(), column.cat.codes.to_numpy(), True)
        if is_instance(column.dtype, "pandas", "ArrowDtype"):
            return ArrowTable({"X": column.array}).read_coded(0)
        try:
            codes, values = column.factorize()
        except TypeError:  # vectors
            return factorize_objects(column.to_numpy())
        return CodedColumn(values.tolist(), codes)


class PolarsTable(Table):
    def __init__(self, frame: Any) -> None:
        polars, types = sys.modules["polars"], frame.dtypes
        classes = [*map(type, types)]  # polars compares the types themselves slowly
        distinct = {kind: types[classes.index(kind)] for kind in set(classes)}
        numeric = {kind for kind, d in distinct.items() if d.is_numeric() or d == polars.Boolean}
        coded = []
        if len(numeric) < len(distinct):
            coded = [index for index, kind in enumerate(classes) if kind not in numeric]
        super().__init__(frame.shape, frame.columns, coded, numeric <= {polars.Float32})
        self._frame, self._polars, self._classes = frame, polars, classes
        # NumPy has no decimals, 128-bit integers or booleans with nulls.
        self._needs_cast = any(
            kind in (polars.Decimal, polars.Boolean) or "128" in kind.__name__ for kind in numeric
        )

    def read_numbers(
        self, rows: slice | Host, columns: slice | list[int], dtype: np.dtype[Any]
    ) -> Host:
        selects_all = _selects_all(rows) and _selects_all(columns)
        part = self._frame if selects_all else self._frame[rows, columns]
        part = part.cast(self._polars.Float64) if self._needs_cast else part
        return np.asarray(part.to_numpy(), dtype)

    def read_temporal(self, index: int) -> Host | None:
        polars = self._polars
        if self._classes[index] not in (polars.Date, polars.Datetime, polars.Duration):
            return None
        # As integers, since polars 1.0 crashes when it builds a datetime64 array for NumPy 2.
        is_duration = self._classes[index] is polars.Duration
        column = self._frame.to_series(index)
        column = column.cast((polars.Duration if is_duration else polars.Datetime)("us"))
        ticks = column.to_physical().fill_null(np.iinfo(np.int64).min).to_numpy()  # NaT
        return np.asarray(ticks).view("m8[us]" if is_duration else "M8[us]")

    def _factorize(self, index: int) -> CodedColumn:
        polars, column = self._polars, self._frame.to_series(index)
        if column.dtype in (polars.List, polars.Array):
            return CodedColumn(column.to_numpy(), np.arange(len(column)))
        is_categorical = column.dtype in (polars.Categorical, polars.Enum)
        if not (is_categorical or column.dtype == polars.String):
            return factorize_objects(column.to_list())
        if len(column) <= _MAX_PYTHON_ROWS:
            return factorize_objects(column.to_list())._replace(is_categorical=is_categorical)
        column = column.cast(polars.String)
        values = column.drop_nulls().unique(maintain_order=True)
        codes = column.cast(polars.Enum(values)).to_physical().cast(polars.Int32).fill_null(-1)
        return CodedColumn(values.to_list(), codes.to_numpy(), is_categorical)


class ArrowTable(Table):
    def __init__(self, stream: Any) -> None:
        import pyarrow

        table, types = pyarrow.table(stream), pyarrow.types
        # A table made from a pandas frame may include that frame's index, which is not a feature.
        index_names = (table.schema.pandas_metadata or {}).get("index_columns", [])
        table = table.drop_columns([name for name in table.column_names if name in index_names])
        if table.num_columns and not all(map(len, table.column(0).chunks)):  # they break take()
            table = pyarrow.Table.from_batches(filter(len, table.to_batches()), table.schema)
        predicates = types.is_floating, types.is_integer, types.is_boolean, types.is_decimal
        kinds = table.schema.types
        numeric = {kind for kind in set(kinds) if any(predicate(kind) for predicate in predicates)}
        coded = [index for index, kind in enumerate(kinds) if kind not in numeric]
        super().__init__(table.shape, table.column_names, coded, numeric <= {pyarrow.float32()})
        self._columns, self._arrow = table.columns, pyarrow

    def read_numbers(
        self, rows: slice | Host, columns: slice | list[int], dtype: np.dtype[Any]
    ) -> Host:
        indices = np.arange(self.shape[1])[columns]
        values = np.empty((len(indices), count_rows(rows, self.shape[0])), dtype)
        for destination, index in zip(values, indices, strict=True):
            column = self._columns[index]
            if not _selects_all(rows):
                column = column[rows] if isinstance(rows, slice) else column.take(rows)
            destination[:] = column.to_numpy()
        return values.T

    def read_temporal(self, index: int) -> Host | None:
        column, types = self._columns[index], self._arrow.types
        predicates = types.is_timestamp, types.is_date, types.is_duration
        return (
            np.asarray(column.to_numpy())
            if any(predicate(column.type) for predicate in predicates)
            else None
        )

    def _factorize(self, index: int) -> CodedColumn:
        arrow, column = self._arrow, self._columns[index]
        types, kind = arrow.types, column.type
        if types.is_list_view(kind) or types.is_large_list_view(kind):  # to_numpy misreads slices
            return factorize_objects(column.to_pylist())
        if types.is_nested(getattr(kind, "storage_type", kind)):
            return CodedColumn(column.to_numpy(), np.arange(len(column)))
        if is_categorical := types.is_dictionary(kind):
            # The union of the chunks' dictionaries may overflow their index type.
            column = column.cast(arrow.dictionary(arrow.int32(), kind.value_type))
        elif not (types.is_string(kind) or types.is_large_string(kind)):
            return factorize_objects(column.to_pylist())
        coded = column.dictionary_encode().combine_chunks()
        codes = coded.indices.fill_null(-1).to_numpy()
        return CodedColumn(coded.dictionary.to_pylist(), codes, is_categorical)


def _selects_all(key: Any) -> bool:
    return isinstance(key, slice) and key == slice(None)
