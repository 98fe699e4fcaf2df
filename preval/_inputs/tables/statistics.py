"""Summarize the non-numeric columns of a training table, one partition at a time."""

from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from preval._inputs.tables.calendar import TemporalStatistics
from preval._inputs.tables.dates import parse_temporal, read_seconds
from preval._inputs.tables.inference import MAX_VERSION_COUNT
from preval._inputs.tables.numbers import parse_numerals
from preval._inputs.tables.table import CodedColumn, Table
from preval._inputs.tables.text import is_missing_marker, normalize_value, quote_value
from preval._inputs.tables.vectors import find_vector_length
from preval._utils.arrays import is_missing
from preval._utils.types import Host

_SCALAR_TYPES = str, bytes, Real, Decimal, np.bool_


@dataclass
class ColumnStatistics:
    """One column's statistics over rows of positive weight. The key None counts missing values."""

    name: Any
    row_counts: Counter[Any] = field(default_factory=Counter)
    weights: Counter[Any] = field(default_factory=Counter)
    raw_spellings: dict[str, str | None] = field(default_factory=dict)
    """The strings that normalization changed."""
    is_categorical: bool = False
    vector_length: int | None = None
    temporal: TemporalStatistics | None = None
    is_complete: bool = True
    """False if some partition's values were not counted, since they were numbers or dates."""

    @property
    def needs_recount(self) -> bool:
        """Whether the partitions disagree about the type, as the chunks of a CSV file can."""
        has_values = not all(map(is_missing_marker, self.row_counts))
        return has_values and (self.temporal is not None or not self.is_complete)

    def merge(self, other: "ColumnStatistics") -> None:
        self.row_counts.update(other.row_counts)
        self.weights.update(other.weights)
        self.raw_spellings |= other.raw_spellings
        self.is_categorical |= other.is_categorical
        self.vector_length = self.vector_length or other.vector_length
        self.is_complete &= other.is_complete
        if self.temporal and other.temporal:
            self.temporal = self.temporal.merge(other.temporal)
        self.temporal = self.temporal or other.temporal


TableStatistics = dict[int, ColumnStatistics]


def compute_statistics(
    table: Table, weights: Host, recounted_columns: frozenset[int]
) -> TableStatistics:
    """Summarize the coded columns. Count the values of ``recounted_columns`` whatever the type."""
    return {
        index: _summarize_column(table, index, weights, index in recounted_columns)
        for index in sorted(recounted_columns.union(table.coded_columns))
    }


def merge_statistics(a: TableStatistics, b: TableStatistics) -> TableStatistics:
    """Merge ``b`` into ``a`` and return ``a``. Both arguments may be modified."""
    for index in a.keys() ^ b.keys():
        a.setdefault(index, b.get(index) or a[index]).is_complete = False
    for index, other in b.items():
        if a[index] is not other:
            a[index].merge(other)
    return a


def _summarize_column(
    table: Table, index: int, weights: Host, is_recounted: bool
) -> ColumnStatistics:
    statistics = ColumnStatistics(table.get_name(index))
    column = table.read_coded(index) if table.read_temporal(index) is None else None
    if column is not None and column.is_categorical:
        statistics.is_categorical = True
        return _count_values(statistics, column, weights)
    if column is not None and (length := find_vector_length(column)) is not None:
        statistics.vector_length = length
        return statistics
    if not is_recounted:
        if (seconds := read_seconds(table, index)) is not None and seconds.kind:
            statistics.temporal = TemporalStatistics.from_seconds(seconds, weights)
            return statistics
        if _are_quantities(table, index):
            statistics.is_complete = False
            return statistics
    _check_scalars(table.read_coded(index), statistics.name)
    return _count_values(statistics, table.read_coded(index), weights)


def _are_quantities(table: Table, index: int) -> bool:
    """Return whether the values are numerals that cannot be codes or versions."""
    values = table.read_coded(index).values
    if len(values) <= 2 * MAX_VERSION_COUNT or (numbers := parse_numerals(table, index)) is None:
        return False
    present_codes = np.flatnonzero(~np.isnan(numbers))
    if not np.isfinite(numbers[present_codes]).all() or (numbers[present_codes] % 1).any():
        return True
    return len({len(values[code].strip()) for code in present_codes.tolist()}) > 1


def _check_scalars(column: CodedColumn, name: Any) -> None:
    other_types = {t for t in set(map(type, column.values)) if not issubclass(t, _SCALAR_TYPES)}
    for value in column.values if other_types else ():
        if type(value) in other_types and not is_missing(value) and not parse_temporal(value):
            raise TypeError(
                f"Column {name!r} of X contains {quote_value(value)}, of type "
                f"{type(value).__name__}. Each value in that argument must be a string, a real "
                "number, a date or a vector of numbers, unless its column has a categorical type."
            )


def _count_values(
    statistics: ColumnStatistics, column: CodedColumn, weights: Host
) -> ColumnStatistics:
    bins, values = np.add(column.codes, 1, dtype=np.intp), [None, *column.values]
    counts = np.bincount(bins, None if weights.all() else weights > 0).astype(np.intp)
    totals, used_codes = np.bincount(bins, weights), np.flatnonzero(counts)
    row_counts, level_weights = statistics.row_counts, statistics.weights
    for code, count, total in zip(
        used_codes.tolist(), counts[used_codes].tolist(), totals[used_codes].tolist(), strict=True
    ):
        text = normalize_value(value := values[code])
        row_counts[text] = row_counts.get(text, 0) + count
        level_weights[text] = level_weights.get(text, 0) + total
        if isinstance(value, str) and value != text:
            statistics.raw_spellings[str(value)] = text
    return statistics
