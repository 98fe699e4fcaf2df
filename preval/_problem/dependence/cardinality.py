"""Distinguish low-cardinality rows, which collide at random, from duplicates of one observation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from preval._problem.design import Design
from preval._problem.splitter import SearchSample
from preval._sources.arrays import read_rows
from preval._utils.arrays import is_sparse, split_range
from preval._utils.types import Host

# Enough to estimate collision probabilities, and fast to sort.
_SAMPLE_ROWS, _SAMPLE_ENTRIES = 512, 1 << 22
_MIN_EXPECTED_COLLISIONS = 0.5  # pairs of equal rows
_MIN_MIXED_FRACTION = 0.25  # of the distinct rows: too many for occasional duplicates
_RELATIVE_TOLERANCE = 1e-5  # of a column's range: smaller differences are rounding errors
_RANK_ROWS = 48  # more than the binary logarithm of any number of rows


class Cardinality:
    """Tests the cardinality of the features, reading a sample of X lazily.

    A cell is a set of rows with equal features. It is mixed if their labels differ.
    """

    def __init__(self, design: Design, search: SearchSample) -> None:
        self._design, self._search = design, search

    @cached_property
    def cells(self) -> Host | None:
        """The cell index of each distinct row, or None if no cell is mixed."""
        if self._design.duplicates.are_features_distinct:
            return None
        hashes = self._design.statistics.hashes[self._design.duplicates.first_indices]
        values, cells = np.unique(hashes, return_inverse=True)
        return cells if len(values) < len(cells) else None

    @cached_property
    def is_mixed(self) -> Host:
        """The mask of the distinct rows that are in a mixed cell."""
        if self.cells is None:
            return np.zeros(len(self._design.distinct), bool)
        return np.asarray(np.bincount(self.cells).take(self.cells) > 1)

    def is_low_cardinality(self, observation_count: float) -> bool:
        """Return whether ``observation_count`` independent observations would share cells."""
        has_few_cells = self._cell_count**2 <= observation_count
        if has_few_cells and self._design.varying_columns <= self._cell_count:  # a few levels
            return True
        if self.is_mixed.mean() >= _MIN_MIXED_FRACTION and (
            # The test below assumes independent columns, so it misses a single dose or factor.
            # Items with several annotations differ from those by having many cells and high rank.
            has_few_cells or self._has_low_rank()
        ):
            return True
        expected_collisions = self._pair_count
        for values, _ in self._iterate_blocks():
            expected_collisions *= float(_compute_collision_probabilities(values).prod())
            if expected_collisions < _MIN_EXPECTED_COLLISIONS:
                return False
        return True

    def is_mostly_low_cardinality(self) -> bool:
        """Return whether rows would collide at random in columns with half of the variance.

        Rows that share a category are then close without being duplicates. This uses entropy,
        because sparse rows often agree in their zeros, which does not make them closer.
        """
        parts = [
            (_compute_entropy(X), _compute_variance(X, scale))
            for X, scale in self._iterate_blocks()
        ]
        entropy, variance = (np.concatenate(part) for part in zip(*parts, strict=True))
        order = np.argsort(entropy / np.maximum(variance, 1e-300))
        max_entropy = np.log(self._pair_count / _MIN_EXPECTED_COLLISIONS)
        is_colliding = entropy[order].cumsum() <= max_entropy
        return bool(2 * variance[order[is_colliding]].sum() >= variance.sum())

    @property
    def _cell_count(self) -> int:
        return len(self._design.distinct) if self.cells is None else int(self.cells.max()) + 1

    @property
    def _pair_count(self) -> float:
        return max(self._cell_count * (self._cell_count - 1) / 2, _MIN_EXPECTED_COLLISIONS)

    def _has_low_rank(self) -> bool:
        products = np.zeros((min(self._sample.shape[0], _RANK_ROWS),) * 2)
        for values, scale in self._iterate_dense_blocks():
            Z = (values[:_RANK_ROWS] - values[0]) * scale
            products += np.einsum("ij,kj->ik", Z, Z)
        rank = np.linalg.matrix_rank(products, hermitian=True, rtol=1e-9)
        return bool(rank <= np.log2(self._cell_count) + 1)

    def _iterate_blocks(self) -> Iterator[tuple[Any, Host]]:
        """Like ``_iterate_dense_blocks``, but yield a sparse sample as one sparse block."""
        if is_sparse(self._sample):
            yield self._sample, self._design.scaling.scale
        else:
            yield from self._iterate_dense_blocks()

    def _iterate_dense_blocks(self) -> Iterator[tuple[Host, Host]]:
        """Yield the sample's values and scales, some columns at a time."""
        X, scale = self._sample, self._design.scaling.scale
        columns = np.flatnonzero(np.diff(X.indptr)) if is_sparse(X) else np.arange(X.shape[1])
        for block_slice in split_range(max(len(columns), 1), 256):
            values = X[:, columns[block_slice]]
            yield (
                (values.toarray() if is_sparse(X) else values).astype(float),
                scale[columns[block_slice]],
            )

    @cached_property
    def _sample(self) -> Any:
        """One row from each cell in a sample of the cells."""
        source, rows, row_indices = self._search
        entries_per_row = source.shape[1] * source.density
        sample_size = int(np.clip(_SAMPLE_ENTRIES / max(entries_per_row, 1), 16, _SAMPLE_ROWS))
        _, first_indices = np.unique(self._design.statistics.hashes[row_indices], return_index=True)
        X = read_rows(source, replace(rows, groups=None)[np.sort(first_indices[:sample_size])])
        return X.tocsc() if is_sparse(X) else X


def _compute_collision_probabilities(X: Any) -> Host:
    """Return, for each column, the probability that two different rows have equal values."""
    n, (columns, counts) = X.shape[0], _count_values(X)
    return np.bincount(columns, counts * (counts - 1)) / (n * (n - 1)) if n > 1 else np.ones(1)


def _compute_entropy(X: Any) -> Host:
    """Return each column's entropy in nats."""
    columns, counts = _count_values(X)
    frequencies = counts / X.shape[0]
    return np.bincount(columns, -frequencies * np.log(np.where(counts > 0, frequencies, 1)))


def _compute_variance(X: Any, scale: Host) -> Host:
    if not is_sparse(X):
        return np.asarray((X * scale).var(axis=0))
    (n, p), stored_counts = X.shape, np.diff(X.indptr)
    columns = np.arange(p).repeat(stored_counts)
    values = X.data * scale.take(columns)
    mean = np.bincount(columns, values, p) / n
    squares = np.bincount(columns, (values - mean.take(columns)) ** 2, p)
    return np.asarray((squares + (n - stored_counts) * mean**2) / n)


def _count_values(X: Any) -> tuple[Host, Host]:
    """For each value in each column of a dense or CSC matrix, return its column and its count."""
    n, p = X.shape
    if is_sparse(X):
        columns, values = np.arange(p).repeat(np.diff(X.indptr))[X.data != 0], X.data[X.data != 0]
        values = values.take(np.lexsort((values, columns))).astype(float)
        ranges = (X.max(axis=0).astype(float) - X.min(axis=0)).toarray().ravel()
    else:
        columns, values = np.arange(p).repeat(n), np.sort(X.T, axis=1).ravel()
        ranges = values[n - 1 :: n] - values[::n]
    tolerances, is_new = _RELATIVE_TOLERANCE * ranges, np.ones(len(values), bool)
    is_new[1:] = (np.diff(values) > tolerances.take(columns[1:])) | (columns[1:] != columns[:-1])
    starts, zero_counts = np.flatnonzero(is_new), n - np.bincount(columns, minlength=p)
    counts = np.diff(starts, append=len(values))
    return np.append(columns.take(starts), np.arange(p)), np.append(counts, zero_counts)
