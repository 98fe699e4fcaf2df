"""Encode the columns of X as terms, which are the columns of the design matrix."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.features import Features, convert_to_table
from preval._inputs.labels import check_weights
from preval._inputs.missing_values import NonFiniteValueError
from preval._inputs.tables.expansions import (
    Diagnostics,
    Expansions,
    choose_expansions,
    compute_term_starts,
)
from preval._inputs.tables.matrix import Schema, build_matrix
from preval._inputs.tables.statistics import TableStatistics, compute_statistics, merge_statistics
from preval._inputs.tables.table import Table
from preval._utils.types import Host, Matrix

Partitions = Iterable[tuple[Features, Any]]
"""Row partitions of X, each with its sample weights."""


class Encoding(NamedTuple):
    """Each column's terms are contiguous and in column order. Missing numbers stay NaN."""

    width: int
    """The number of X's columns."""
    columns: list[Any] | None
    expansions: Expansions
    allow_missing: bool
    diagnostics: Diagnostics = Diagnostics({}, [])
    empty_columns: frozenset[int] = frozenset()
    """The columns that were missing in every training row of positive weight."""

    @classmethod
    def from_partitions(
        cls, first: Features, partitions: Callable[[], Partitions], allow_missing: bool
    ) -> "Encoding":
        """``partitions`` is read only if the ``first`` partition has a non-numeric column."""
        column_count = first.values.shape[1]
        if first.is_matrix or not first.values.coded_columns:
            return cls(column_count, first.columns, {}, allow_missing)
        expansions, diagnostics = choose_expansions(partial(_summarize_partitions, partitions))
        empty = frozenset(diagnostics.ignored_columns.keys() - expansions)
        return cls(column_count, first.columns, expansions, allow_missing, diagnostics, empty)

    @property
    def schema(self) -> Schema:
        return Schema(self.expansions, self.allow_missing, self.empty_columns)

    def build_matrix(self, features: Features, max_sparse_bytes: float = 0) -> Matrix:
        """Return the terms. A Dask frame's are gathered if sparse, up to ``max_sparse_bytes``."""
        if features.is_matrix and not self.expansions:
            return features.values
        X = get_table(features)
        if isinstance(X, Table):
            return build_matrix(X, self.schema)
        return X.build_matrix(self.schema, max_sparse_bytes)

    def get_term_starts(self) -> Host:
        """Return each column's first term, and then the number of terms."""
        return compute_term_starts(self.expansions, self.width)

    def find_source_columns(self, terms: Any) -> Any:
        return np.searchsorted(self.get_term_starts(), terms, "right") - 1

    def get_label(self, index: int) -> Any:
        return self.columns[index] if self.columns else index

    def get_term_names(self, labels: Sequence[Any] | None = None) -> list[str]:
        names: list[str] = []
        for index, label in enumerate(labels or self.columns or range(self.width)):
            name = f"x{label}" if type(label) is int else str(label)
            expansion = self.expansions.get(index)
            names += [name] if expansion is None else expansion.get_term_names(name)
        return names

    def locate_error(self, error: NonFiniteValueError) -> NonFiniteValueError:
        """Return ``error`` with its term index replaced by the source column of X."""
        if len(error.args) > 3:  # it already names a column
            return error
        is_missing, row, term = error.args
        index = int(self.find_source_columns(term))
        return NonFiniteValueError(
            is_missing, row, index, *([self.columns[index]] if self.columns else [])
        )


def get_table(features: Features) -> Any:
    """Return a ``Table`` or a ``DaskTable``."""
    return (
        convert_to_table(features.values, features.columns)
        if features.is_matrix
        else features.values
    )


def _summarize_partitions(
    partitions: Callable[[], Partitions], recounted_columns: frozenset[int]
) -> TableStatistics:
    def summarize(features: Features, sample_weight: Any) -> Any:
        X = get_table(features)
        weights = check_weights(sample_weight, X.shape[0])
        if isinstance(X, Table):
            return compute_statistics(X, weights, recounted_columns)
        return X.compute_statistics(weights, recounted_columns)

    return reduce(merge_statistics, starmap(summarize, partitions()))
