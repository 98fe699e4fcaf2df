"""Order discrete rows independently of the units of X.

Samples and folds are ordered by row sum, and then by hash. Discrete rows often have equal sums, and
a hash depends on the units. A fixed projection of the scaled rows does not.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from operator import add

import numpy as np

from preval._problem.dataset import Dataset
from preval._problem.problem import compute_sum_resolution
from preval._problem.scaling import Scaler, choose_scaling
from preval._runtime.runtime import Runtime
from preval._sources.blocks import RowBlock, Rows
from preval._sources.sizing import compute_block_length, is_wide
from preval._utils.hashing import hash_integers
from preval._utils.types import Device, Host

_TIE_PROBABILITY = 1e-6  # upper bound for equal sums of two continuous rows
_ROWS_PER_LAG = 100_000  # with more rows, only a longer run of equal sums is significant


def break_ties(data: Dataset, runtime: Runtime) -> Dataset:
    """Add the rows' projections to ``data`` if X is tall and many row sums are tied."""
    source, backend, (n, p) = data.source, runtime.backend, data.source.shape
    if is_wide(n, p) or not _has_ties(data):
        return data
    scaling = choose_scaling(data.statistics.columns, source.dtype, standardize=True)
    direction = backend.to_device(hash_integers(np.arange(p))[None] / 2.0**64 - 0.5)
    task = partial(
        _project_blocks, Scaler.from_scaling(scaling, backend, np.dtype(np.float64)), direction
    )
    rows = Rows(np.arange(n), data.weights)
    length = compute_block_length(runtime, source, 2 * p, is_for_gram=False)
    runtime.progress.set_stage("order of discrete rows")
    projections = np.empty(n)
    for row_indices, values in source.reduce_rows(task, add, rows, length):
        projections[row_indices] = values
    return replace(data, projections=projections)


def _has_ties(data: Dataset) -> bool:
    """Duplicates are excluded, since they are merged."""
    statistics = data.statistics
    has_weight = slice(None) if data.weights.all() else data.weights > 0
    sums = np.sort(statistics.sums[has_weight])
    lag = 1 + len(sums) // _ROWS_PER_LAG
    tie_count = np.count_nonzero(sums[lag:] - sums[:-lag] <= compute_sum_resolution(statistics))
    if tie_count <= _compute_max_random_ties(len(sums)):
        return False
    hashes = np.sort(statistics.hashes[has_weight])
    duplicate_count = np.count_nonzero(hashes[lag:] == hashes[:-lag])
    return bool(
        tie_count - duplicate_count > _compute_max_random_ties(len(sums) - int(duplicate_count))
    )


def _compute_max_random_ties(row_count: int) -> float:
    return 3 + _TIE_PROBABILITY * row_count * min(row_count, _ROWS_PER_LAG)


def _project_blocks(
    scaler: Scaler, direction: Device, blocks: Iterable[RowBlock]
) -> list[tuple[Host, Host]]:
    backend = scaler.backend
    return [
        (rows.index, backend.to_host(backend.multiply(direction, scaler.apply(X).T))[0])
        for X, rows in blocks
    ]
