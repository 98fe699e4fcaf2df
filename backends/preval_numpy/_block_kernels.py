"""Kernels that read a block of X. Each call processes one thread's chunk, ``start:stop``."""

import numpy as np

from preval._utils.types import Host
from preval_numpy._jit import kernel, slice_row, slice_vector
from preval_numpy._math import hash_entry

_TILE_SIZE = 512  # keeps the accumulators in the L1 cache


@kernel
def sum_by_rows(
    X: Host,
    shift: Host,
    weights: Host,
    keys: Host,
    moments: Host,
    hashes: Host,
    sums: Host,
    start: int,
    stop: int,
) -> None:
    """Add to the outputs of ``shifted_sums``, for X with contiguous rows."""
    for tile_start in range(0, X.shape[1], _TILE_SIZE):
        size = min(_TILE_SIZE, X.shape[1] - tile_start)
        first = slice_row(moments, 0, tile_start, size)
        second = slice_row(moments, 1, tile_start, size)
        third = slice_row(moments, 2, tile_start, size)
        fourth = slice_row(moments, 3, tile_start, size)
        tile_shift = slice_vector(shift, tile_start, size)
        tile_keys = slice_vector(keys, tile_start, size)
        # Unrolling by two rows halves the memory traffic on ``moments``. An unpaired last row is
        # repeated with zero weight.
        for i in range(start, stop, 2):
            i_next = min(i + 1, stop - 1)
            row_a, row_b = slice_row(X, i, tile_start, size), slice_row(X, i_next, tile_start, size)
            weight_a, weight_b = weights[i], weights[i_next] if i_next > i else 0.0
            hash_a, hash_b, sum_a, sum_b = hashes[i], hashes[i_next], sums[i], sums[i_next]
            for j in range(size):
                value_a, value_b = np.float64(row_a[j]), np.float64(row_b[j])
                a, b = value_a - tile_shift[j], value_b - tile_shift[j]
                power_a, power_b = weight_a * a, weight_b * b
                first[j] += power_a + power_b
                power_a, power_b = power_a * a, power_b * b
                second[j] += power_a + power_b
                power_a, power_b = power_a * a, power_b * b
                third[j] += power_a + power_b
                fourth[j] += power_a * a + power_b * b
                hash_a += hash_entry(value_a, tile_keys[j])
                hash_b += hash_entry(value_b, tile_keys[j])
                sum_a += value_a
                sum_b += value_b
            hashes[i], hashes[i_next], sums[i], sums[i_next] = hash_a, hash_b, sum_a, sum_b


@kernel
def sum_by_columns(
    XT: Host,
    shift: Host,
    weights: Host,
    keys: Host,
    moments: Host,
    hashes: Host,
    sums: Host,
    start: int,
    stop: int,
) -> None:
    """``sum_by_rows`` for the transpose of X with contiguous columns."""
    for tile_start in range(start, stop, _TILE_SIZE):
        size = min(_TILE_SIZE, stop - tile_start)
        tile_hashes = slice_vector(hashes, tile_start, size)
        tile_sums = slice_vector(sums, tile_start, size)
        tile_weights = slice_vector(weights, tile_start, size)
        for j in range(XT.shape[0]):
            column, column_shift, key = slice_row(XT, j, tile_start, size), shift[j], keys[j]
            first = second = third = fourth = 0.0
            for i in range(size):
                value = np.float64(column[i])
                deviation = value - column_shift
                weighted, square = tile_weights[i] * deviation, deviation * deviation
                first += weighted
                second += weighted * deviation
                third += weighted * square
                fourth += weighted * deviation * square
                tile_hashes[i] += hash_entry(value, key)
                tile_sums[i] += value
            moments[0, j] += first
            moments[1, j] += second
            moments[2, j] += third
            moments[3, j] += fourth


@kernel
def standardize(
    X: Host,
    center: Host,
    scale: Host,
    row_scale: Host,
    transposed: bool,
    Z: Host,
    start: int,
    stop: int,
) -> None:
    """Center and scale X into Z. If ``transposed``, their rows are the columns of the data."""
    size = X.shape[1]
    for i in range(start, stop):
        source, target = slice_row(X, i, 0, size), slice_row(Z, i, 0, size)
        if transposed:
            column_center, factor = center[i], scale[i]
            for j in range(size):
                target[j] = (source[j] - column_center) * factor * row_scale[j]
        else:
            factor = row_scale[i]
            for j in range(size):
                target[j] = (source[j] - center[j]) * scale[j] * factor
