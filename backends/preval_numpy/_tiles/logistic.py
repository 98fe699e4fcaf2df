"""The gradient of a logistic model, in one pass over X.

Each tile of rows is standardized, scored and added to the gradient while it is in cache.
"""

from typing import Any

import numpy as np

from preval._utils.types import Host
from preval_numpy._jit import cast_like, kernel, slice_row, slice_vector
from preval_numpy._layout import allocate_aligned
from preval_numpy._softmax_kernels import compute_tile_residuals
from preval_numpy._threads import ThreadPool
from preval_numpy._tiles.microkernels import TILE_HEIGHT, TILE_WIDTH, dot_tile, sum_tile
from preval_numpy._tiles.vectors import VECTOR_BYTES, standardize_row

MAX_COEFFICIENT_COUNT = 100_000
"""Above this, the coefficients and the gradient exceed the L2 cache, and BLAS is faster."""

_TILE_BYTES = 32 << 10
_PREFETCH_BYTES = 4096


def add_logistic_gradient(
    gradient: Host, coefficients: Host, X: Host, vectors: tuple[Any, ...], threads: ThreadPool
) -> float:
    """``vectors`` holds the kernel's arguments from ``row_indices`` to ``label_mass``."""
    (k, width), dtype = gradient.shape, gradient.dtype
    aligned_coefficients = allocate_aligned((k, width - 1), dtype)
    intercepts = coefficients[:, -1].astype(np.float64)
    aligned_coefficients[...] = coefficients[:, :-1]
    tile_rows = min(max(_TILE_BYTES // (max(width, k) * dtype.itemsize) // 32, 1), 8) * 32

    def process_chunk(start: int, stop: int) -> tuple[float, Host]:
        sums = allocate_aligned((k, width), dtype)
        Z = allocate_aligned((tile_rows, width - 1), dtype)
        logits, scratch = np.empty((k, tile_rows), dtype), np.empty((k + 3, tile_rows), dtype)
        sums[...] = 0
        return _accumulate_gradient(
            X, *vectors, aligned_coefficients, intercepts, Z, logits, scratch, sums, start, stop
        ), sums

    loss = 0.0
    row_cost = width * (2 + k // 6) + 8 * k
    for chunk_loss, sums in threads.map(process_chunk, len(vectors[0]), row_cost):
        loss += chunk_loss
        gradient += sums
    return loss


@kernel
def _accumulate_gradient(
    X: Host,
    row_indices: Host,
    center: Host,
    scale: Host,
    labels: Host,
    weights: Host,
    floor: Host,
    label_mass: float,
    coefficients: Host,
    intercepts: Host,
    Z: Host,
    logits: Host,
    scratch: Host,
    sums: Host,
    start: int,
    stop: int,
) -> float:
    (k, p), loss, one = coefficients.shape, 0.0, cast_like(Z, 1)
    tile_columns = TILE_WIDTH * VECTOR_BYTES // Z.itemsize
    prefetch_distance = 1 + _PREFETCH_BYTES // (p * X.itemsize)
    for tile_start in range(start, stop, len(Z)):
        size = min(len(Z), stop - tile_start)
        for i in range(size):
            next_row = row_indices[min(tile_start + i + prefetch_distance, stop - 1)]
            standardize_row(X, row_indices[tile_start + i], center, scale, Z, i, next_row)
        for c in range(k):
            target = slice_row(logits, c, 0, size)
            for i in range(size):
                target[i] = 0
        for i in range(0, size, TILE_WIDTH):
            for c in range(0, k, TILE_HEIGHT):
                dot_tile(coefficients, Z, logits, one, False, c, i, size, 0, p)
        tile_labels = slice_vector(labels, tile_start, size)
        row_weights = slice_vector(weights, tile_start, size)
        loss += compute_tile_residuals(
            logits, intercepts, tile_labels, row_weights, floor, label_mass, scratch, 0, size
        )
        for j in range(0, p, tile_columns):
            for c in range(0, k, TILE_HEIGHT):
                sum_tile(logits, Z, sums, one, False, c, j, p, 0, size)
        for c in range(k):
            residuals, total = slice_row(logits, c, 0, size), cast_like(Z, 0)
            for i in range(size):
                total += residuals[i]
            sums[c, p] += total
    return loss
