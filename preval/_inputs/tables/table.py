"""The interface of a table, independent of the library that stores it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from preval._utils.types import Host


class CodedColumn(NamedTuple):
    """A column as its distinct values, and each row's index into them."""

    values: Sequence[Any] | Host
    codes: Host
    """−1 is a missing value. So is a value such as None."""
    is_categorical: bool = False
    """Whether the column has a categorical type."""

    def list_used_codes(self) -> list[int]:
        """A categorical type may list values that occur in no row."""
        is_used = np.zeros(len(self.values) + 1, bool)
        is_used[self.codes] = True
        return list(np.flatnonzero(is_used[:-1]).tolist())

    def expand(self, values: Host, missing_value: Any) -> Host:
        """Return each row's entry of ``values``, which is indexed by code."""
        return np.append(values, np.array(missing_value, values.dtype)).take(self.codes)


class Table(ABC):
    """Columns of a numeric type are read in bulk. The ``coded_columns`` are read one by one."""

    def __init__(
        self,
        shape: tuple[int, int],
        columns: list[Any] | None,
        coded_columns: list[int],
        is_float32: bool,
    ) -> None:
        self.shape, self.columns, self.coded_columns = shape, columns, coded_columns
        self.is_float32 = is_float32
        """Whether float32 represents all numeric columns exactly."""
        self._coded: dict[int, CodedColumn] = {}
        self.parsed: dict[tuple[str, int], Any] = {}
        """Parsed text by kind and column index. A fit needs it for statistics and for terms."""

    @abstractmethod
    def read_numbers(
        self, rows: slice | Host, columns: slice | list[int], dtype: np.dtype[Any]
    ) -> Host:
        """Return some numeric columns, with NaN for missing values."""

    @abstractmethod
    def read_temporal(self, index: int) -> Host | None:
        """Return a column as datetime64 in UTC or as timedelta64, or None for another type."""

    @abstractmethod
    def _factorize(self, index: int) -> CodedColumn: ...

    def read_coded(self, index: int) -> CodedColumn:
        if index not in self._coded:
            self._coded[index] = self._factorize(index)
        return self._coded[index]

    def get_name(self, index: int) -> Any:
        return self.columns[index] if self.columns else index


def factorize_objects(items: Sequence[Any] | Host) -> CodedColumn:
    try:
        codes = {value: code for code, value in enumerate(dict.fromkeys(items))}
    except TypeError:  # vectors cannot be hashed
        return CodedColumn(items, np.arange(len(items)))
    return CodedColumn(list(codes), np.fromiter(map(codes.__getitem__, items), np.intp, len(items)))


def count_rows(rows: slice | Host, row_count: int) -> int:
    return len(range(row_count)[rows] if isinstance(rows, slice) else rows)
