"""Kernels for a block of X with missing values. Each call processes ``start:stop``."""

import numpy as np

from preval._utils.types import Host
from preval_numpy._jit import cast_like, kernel, slice_row, slice_vector

_TILE_SIZE = 1024  # keeps the accumulators in the L1 cache


@kernel
def sum_by_rows(
    X: Host,
    weights: Host,
    labels: Host,
    sums: Host,
    missing_weights: Host,
    start: int,
    stop: int,
) -> None:
    """Add to the outputs of ``summarize_gaps``, for X with contiguous rows."""
    for tile_start in range(0, X.shape[1], _TILE_SIZE):
        size = min(_TILE_SIZE, X.shape[1] - tile_start)
        tile_sums = slice_vector(sums, tile_start, size)
        for i in range(start, stop):
            row = slice_row(X, i, tile_start, size)
            class_missing_weights = slice_row(missing_weights, labels[i], tile_start, size)
            weight = weights[i]
            for j in range(size):
                value = np.float64(row[j])
                tile_sums[j] += weight * (value if value == value else 0.0)
                class_missing_weights[j] += 0.0 if value == value else weight


@kernel
def sum_by_columns(
    XT: Host,
    weights: Host,
    labels: Host,
    sums: Host,
    missing_weights: Host,
    missing_rows: Host,
    start: int,
    stop: int,
) -> None:
    """``sum_by_rows`` for the transpose of X. ``missing_rows`` is scratch of length n."""
    n = XT.shape[1]
    for j in range(start, stop):
        column, total, missing_count = slice_row(XT, j, 0, n), 0.0, 0
        for i in range(n):
            value = np.float64(column[i])
            total += weights[i] * (value if value == value else 0.0)
        for i in range(n):  # branch-free, which avoids mispredictions
            missing_rows[np.uintp(missing_count)] = i
            missing_count += column[i] != column[i]
        for index in range(missing_count):
            missing_weights[labels[missing_rows[index]], j] += weights[missing_rows[index]]
        sums[j] = total


@kernel
def impute(X: Host, fill_values: Host, transposed: bool, out: Host, start: int, stop: int) -> None:
    """Replace NaN with ``fill_values``. If ``transposed``, X's rows are the data's columns."""
    size = X.shape[1]
    for i in range(start, stop):
        source, target = slice_row(X, i, 0, size), slice_row(out, i, 0, size)
        if transposed:
            fill_value = cast_like(X, fill_values[i])
            for j in range(size):
                target[j] = source[j] if source[j] == source[j] else fill_value
        else:
            for j in range(size):
                fill_value = cast_like(X, fill_values[j])
                target[j] = source[j] if source[j] == source[j] else fill_value
