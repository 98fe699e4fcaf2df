"""Convert a table to a matrix of terms."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.missing_values import MIN_WARNING_ROWS, NonFiniteValueError, warn_if_all_missing
from preval._inputs.tables.calendar import TemporalTerms
from preval._inputs.tables.dates import parse_temporal, read_seconds
from preval._inputs.tables.expansions import Expansions, compute_term_starts
from preval._inputs.tables.inference import describe_invalid_date
from preval._inputs.tables.levels import MISSING, UNSEEN, Levels
from preval._inputs.tables.numbers import parse_numbers
from preval._inputs.tables.table import Table, count_rows
from preval._inputs.tables.vectors import Vectors, read_vectors
from preval._utils.types import Host, Matrix

_MAX_EAGER_ENTRIES = 1 << 23  # an eager conversion of this size needs only a few blocks' memory
_CACHE_BYTES = 6 << 20  # indicators are written faster in chunks that stay in the cache
_MIN_SPARSE_RATIO = 20  # terms per non-zero value, above which sparse products are faster
_MAX_UNSEEN_FRACTION = 0.9
_MAX_EXPECTED_UNSEEN_FRACTION = 0.5  # the singleton fraction estimates it (Good-Turing)


class Schema(NamedTuple):
    """The parameters for converting any rows of a table to terms."""

    expansions: Expansions
    allow_missing: bool
    empty_columns: frozenset[int] = frozenset()
    """Columns that had no value in training. They are not parsed."""
    is_prediction: bool = False

    def count_terms(self, column_count: int) -> tuple[int, int]:
        """Return the number of terms, and the maximum number of non-zero terms in a row."""
        term_count = nonzero_count = int(compute_term_starts(self.expansions, column_count)[-1])
        for expansion in self.expansions.values():
            if isinstance(expansion, Levels):
                nonzero_count -= expansion.term_count - 1
            elif isinstance(expansion, TemporalTerms):
                nonzero_count -= expansion.term_count - 1 - len(expansion.cycles)
        return term_count, nonzero_count

    def is_sparse(self, column_count: int) -> bool:
        term_count, nonzero_count = self.count_terms(column_count)
        return term_count >= _MIN_SPARSE_RATIO * nonzero_count


def build_matrix(table: Table, schema: Schema) -> Matrix:
    """Return an array or a sparse matrix if that is small, and otherwise a lazy matrix."""
    matrix = TermMatrix(table, schema)
    if schema.is_sparse(table.shape[1]):
        return matrix.to_csr()
    return matrix[:, :] if matrix.shape[0] * matrix.shape[1] <= _MAX_EAGER_ENTRIES else matrix


class TermMatrix:
    """Converts only the slices that are requested. Missing numbers are NaN."""

    def __init__(self, table: Table, schema: Schema) -> None:
        self._table, self._schema = table, schema
        self._starts = compute_term_starts(schema.expansions, table.shape[1])
        self.shape = table.shape[0], int(self._starts[-1])
        self.indicators: list[Host] = []
        """For each set of exclusive terms, the term that is 1 in each row, or −1."""
        self._parsed: dict[int, Host] = {}  # by first term, (rows, terms)
        converted = sorted({*table.coded_columns, *schema.expansions})
        for index in converted:
            self._convert_column(index)
        if self.indicators:
            self.read_chunk_bytes = _CACHE_BYTES
        self._numeric_columns = np.delete(np.arange(table.shape[1]), converted)
        self.value_terms = np.concatenate(
            [self._starts[self._numeric_columns]]
            + [start + np.arange(values.shape[1]) for start, values in self._parsed.items()]
        )
        """The terms that are not indicators, in the order of ``read_values``."""
        types = {values.dtype for values in self._parsed.values()}
        if len(self._numeric_columns):
            types.add(np.dtype(np.float32 if table.is_float32 else np.float64))
        self.dtype = np.dtype(np.float32 if types == {np.dtype(np.float32)} else np.float64)

    def __getitem__(self, key: tuple[slice | Host, slice]) -> Host:
        rows, terms = key
        if not (self.indicators or self._parsed):
            return self._table.read_numbers(rows, terms, self.dtype)
        first, stop, _ = terms.indices(self.shape[1])
        block = np.zeros((count_rows(rows, self.shape[0]), stop - first), self.dtype)
        starts = self._starts[self._numeric_columns]
        if (is_selected := (first <= starts) & (starts < stop)).any():
            columns = self._numeric_columns[is_selected].tolist()
            block[:, starts[is_selected] - first] = self._table.read_numbers(
                rows, columns, self.dtype
            )
        for start, values in self._parsed.items():
            left, right = max(start, first), min(start + values.shape[1], stop)
            if left < right:
                block[:, left - first : right - first] = values[rows, left - start : right - start]
        offsets = np.arange(len(block)) * block.shape[1] - first
        for indicator in self.indicators:
            active = indicator[rows]
            block.reshape(-1)[(offsets + active)[(first <= active) & (active < stop)]] = 1
        return block

    def read_values(self, rows: slice) -> Host:
        """Return the ``value_terms`` of some rows."""
        parts = [values[rows] for values in self._parsed.values()]
        if len(self._numeric_columns):
            parts.insert(
                0, self._table.read_numbers(rows, self._numeric_columns.tolist(), self.dtype)
            )
        if not parts:
            return np.empty((count_rows(rows, self.shape[0]), 0), self.dtype)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1, dtype=self.dtype)

    def to_csr(self) -> Any:
        from scipy import sparse

        values = self.read_values(slice(None))
        terms = np.column_stack([np.broadcast_to(self.value_terms, values.shape), *self.indicators])
        values = np.concatenate(
            [values, terms[:, values.shape[1] :] >= 0], axis=1, dtype=self.dtype
        )
        is_stored = values != 0
        row_starts = np.append(0, is_stored.sum(axis=1).cumsum())
        matrix = sparse.csr_array((values[is_stored], terms[is_stored], row_starts), self.shape)
        matrix.sort_indices()
        return matrix

    def _convert_column(self, index: int) -> None:
        table, start = self._table, int(self._starts[index])
        expansion, indicators = self._schema.expansions.get(index), []
        if isinstance(expansion, Levels):
            indicators = [self._find_level_terms(index, expansion)]
        elif isinstance(expansion, TemporalTerms):
            trend, indicators = expansion.encode(self._read_seconds(index, expansion.kind))
            self._parsed[start] = trend[:, None]
        elif isinstance(expansion, Vectors):
            column, name = table.read_coded(index), table.get_name(index)
            self._parsed[start] = read_vectors(column, expansion.term_count, name)
        elif index in self._schema.empty_columns:
            self._parsed[start] = np.full((table.shape[0], 1), np.nan)
        else:
            self._parsed[start] = parse_numbers(table, index)[:, None]
        self.indicators += [np.where(terms < 0, -1, terms + start) for terms in indicators]

    def _read_seconds(self, index: int, kind: str) -> Host:
        seconds = read_seconds(self._table, index)
        if seconds is not None and (seconds.kind == kind or np.isnan(seconds.values).all()):
            return seconds.values
        values = self._table.read_coded(index).values
        invalid = next(v for v in values if (parse_temporal(v) or "?")[0] not in (kind, None))
        raise ValueError(describe_invalid_date(self._table.get_name(index), invalid))

    def _find_level_terms(self, index: int, levels: Levels) -> Host:
        """Return each row's index among the column's terms, or −1 if it has none."""
        terms, name = levels.find_levels(self._table.read_coded(index)), self._table.get_name(index)
        if terms.min() >= 0:
            return terms
        is_missing, is_unseen = terms == MISSING, terms == UNSEEN
        if not self._schema.allow_missing and is_missing.any():
            raise NonFiniteValueError(True, int(is_missing.argmax()), index, name)
        if self._schema.is_prediction:
            present_count = len(terms) - np.count_nonzero(is_missing)
            if not (present_count or levels.had_missing or levels.missing_term >= 0):
                warn_if_all_missing([name], len(terms))
            if levels.singleton_fraction < _MAX_EXPECTED_UNSEEN_FRACTION:
                _warn_if_unseen(name, int(np.count_nonzero(is_unseen)), int(present_count))
        terms[is_missing], terms[is_unseen] = levels.missing_term, levels.unseen_term
        return terms


def _warn_if_unseen(name: Any, unseen_count: int, row_count: int) -> None:
    if row_count >= MIN_WARNING_ROWS and unseen_count >= _MAX_UNSEEN_FRACTION * row_count:
        warnings.warn(
            f"Column {name!r} of X contains levels that were not seen in training in "
            f"{unseen_count:,} of {row_count:,} rows. Check its spelling and coding.",
            stacklevel=2,
        )
