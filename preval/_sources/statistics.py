"""The first pass over X: the moments of each column, and the hash and sum of each row."""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.missing_values import raise_non_finite_error
from preval._runtime.runtime import Runtime
from preval._sources.blocks import ColumnBlock, RowBlock, Rows, Source
from preval._sources.sizing import compute_scan_length, is_read_by_rows
from preval._utils.hashing import hash_integers
from preval._utils.types import Host
from preval.backend import Backend

_Moments = tuple[Host, ...]


class ColumnStatistics(NamedTuple):
    """The weighted moments of X's columns."""

    mean: Host
    variance: Host
    kurtosis: Host
    """NaN where it is not known."""


class DataStatistics(NamedTuple):
    columns: ColumnStatistics
    hashes: Host
    """One for each row, and equal for rows with equal features."""
    sums: Host
    """Each row's sum of features."""


class PartialStatistics(NamedTuple):
    """The statistics of some blocks. The arrays are concatenated only in ``finalize``."""

    weight: float
    moments: dict[int, _Moments]
    """Keyed by a block's first column: the means, then the central sums of powers 2, 3 and 4."""
    hashes: list[Host]
    sums: list[Host]

    def finalize(self) -> DataStatistics:
        parts = [self.moments[first_column] for first_column in sorted(self.moments)]
        mean, squares, fourths = (_concatenate([part[i] for part in parts]) for i in (0, 1, 3))
        variance = np.maximum(squares, 0) / (self.weight or 1.0)
        with np.errstate(all="ignore"):
            kurtosis = fourths / squares / variance
        kurtosis[kurtosis < 0.5] = np.nan  # kurtosis ≥ 1 unless the powers underflowed
        columns = ColumnStatistics(mean, variance, kurtosis)
        return DataStatistics(columns, _concatenate(self.hashes), _concatenate(self.sums))


def compute_statistics(source: Source, weights: Host, runtime: Runtime) -> DataStatistics:
    rows, length = Rows(np.arange(len(weights)), weights), compute_scan_length(runtime, source)
    runtime.progress.set_stage("moments")
    if is_read_by_rows(source):
        row_task = partial(_summarize_rows, runtime.backend)
        return source.reduce_rows(row_task, merge_rows, rows, length).finalize()
    column_task = partial(_summarize_columns, runtime.backend, rows.weights)
    return source.reduce_columns(column_task, _merge_columns, rows.index, length).finalize()


def summarize_block(
    backend: Backend, X: Any, weights: Host, index: Host, first_column: int = 0
) -> PartialStatistics:
    keys = hash_integers(np.arange(first_column, first_column + X.shape[1], dtype=np.uint64))
    keys |= np.uint64(1)
    with np.errstate(all="ignore"):
        summary = backend.summarize(backend.load(X), weights, keys)
    if not (np.isfinite(summary.squares).all() and np.isfinite(summary.sums).all()):
        row = int(np.isfinite(summary.sums).argmin())
        raise_non_finite_error(X[row : row + 1], index[row:], first_column)
    higher_moments = np.full((2, X.shape[1]), np.nan) if summary.tails is None else summary.tails
    moments = summary.mean, summary.squares, higher_moments[0], higher_moments[1]
    return PartialStatistics(
        float(weights.sum()), {first_column: moments}, [summary.hashes], [summary.sums]
    )


def merge_rows(left: PartialStatistics, right: PartialStatistics) -> PartialStatistics:
    weight = left.weight + right.weight
    if left.weight == 0 or right.weight == 0:
        moments = left.moments[0] if right.weight == 0 else right.moments[0]
    else:
        mean_difference = right.moments[0][0] - left.moments[0][0]
        with np.errstate(all="ignore"):
            left_shift = right.weight / weight * mean_difference
            right_shift = -left.weight / weight * mean_difference
            sums = _shift_moments(left, left_shift) + _shift_moments(right, right_shift)
        moments = left.moments[0][0] + left_shift, *sums
    return PartialStatistics(
        weight, {0: moments}, left.hashes + right.hashes, left.sums + right.sums
    )


def _concatenate(arrays: list[Host]) -> Host:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _shift_moments(part: PartialStatistics, shift: Host) -> Host:
    """Return the sums of powers 2 to 4 about the point ``mean + shift``."""
    _, squares, cubes, fourths = part.moments[0]
    shift_squares = part.weight * shift * shift
    fourths = fourths - shift * (4 * cubes - shift * (6 * squares + shift_squares))
    return np.array(
        [squares + shift_squares, cubes - shift * (3 * squares + shift_squares), fourths]
    )


def _summarize_rows(backend: Backend, blocks: Iterable[RowBlock]) -> PartialStatistics:
    parts = (summarize_block(backend, X, rows.weights, rows.index) for X, rows in blocks)
    return reduce(merge_rows, parts)


def _summarize_columns(
    backend: Backend, weights: Host, blocks: Iterable[ColumnBlock]
) -> PartialStatistics:
    index = np.arange(len(weights))
    parts = (summarize_block(backend, X, weights, index, columns.start) for X, columns in blocks)
    return reduce(_merge_columns, parts)


def _merge_columns(left: PartialStatistics, right: PartialStatistics) -> PartialStatistics:
    hashes, sums = [left.hashes[0] + right.hashes[0]], [left.sums[0] + right.sums[0]]
    return PartialStatistics(left.weight, left.moments | right.moments, hashes, sums)
