"""Skinny matrix products: one long axis and two short ones, or one short operand.

BLAS spends most of such a product packing its operands, and parallelizes it poorly. These kernels
read the operands in place, and accumulate a tile of the result in vector registers.
"""

import math

import numpy as np

from preval._utils.types import Host
from preval_numpy._jit import kernel
from preval_numpy._layout import orient_row_major
from preval_numpy._threads import ThreadPool
from preval_numpy._tiles.microkernels import TILE_HEIGHT, TILE_WIDTH, dot_tile, sum_tile
from preval_numpy._tiles.vectors import VECTOR_BYTES

_MAX_SKINNY_ROWS = 32  # BLAS amortizes its packing over a taller A
_MIN_CONTIGUOUS_LENGTH = 64  # with shorter contiguous runs, most vector lanes are masked
_MAX_SMALL_PRODUCT_SIZE = 4_000_000  # multiplications: cheaper than waking BLAS's threads
_MAX_GRAM_ORDER = 1024 if VECTOR_BYTES == 64 else 160  # AVX2 tiles are slower than BLAS above 160
# Cache blocking sizes, so that the operands that a tile reuses stay in cache.
_DOT_BYTES, _DOT_ROWS, _SUM_DEPTH = 4096, 96, 128
_GRAIN_SIZE = 16  # entries: its multiples are cache-line-aligned in float32 and float64


def is_faster_than_blas(A: Host, B: Host, upper: bool = False) -> bool:
    """Return whether ``add_product`` is expected to compute ``A @ B`` faster than BLAS."""
    row_count, depth = A.shape
    contiguous_length = B.shape[0 if B.strides[0] == B.itemsize else 1]
    is_skinny = (
        row_count <= min(_MAX_GRAM_ORDER, 0.8 * depth) if upper else row_count <= _MAX_SKINNY_ROWS
    )
    is_small = row_count * depth * B.shape[1] <= _MAX_SMALL_PRODUCT_SIZE
    return bool(
        (is_skinny and contiguous_length >= _MIN_CONTIGUOUS_LENGTH)
        or (is_small and contiguous_length >= _GRAIN_SIZE)
    )


def add_product(
    A: Host, B: Host, out: Host, threads: ThreadPool, weight: float = 1.0, upper: bool = False
) -> None:
    """Add weight·A·B to ``out``, or only to its upper triangle."""
    (row_count, depth), width = A.shape, B.shape[1]
    row_major, transposed = orient_row_major(B)
    add_tiles = _add_dot_tiles if transposed else _add_sum_tiles
    A = np.ascontiguousarray(A) if transposed and A.strides[1] != A.itemsize else A
    cost = 1 + row_count // (10 if upper else 5)

    def process_columns(start: int, stop: int) -> None:
        add_tiles(A, row_major, out, weight, upper, 0, depth, start, stop)

    def process_row_band(start: int, stop: int) -> None:
        row_start, row_stop = (
            _find_row_at_area(index / row_count, row_count) for index in (start, stop)
        )
        trailing = row_major[row_start:] if transposed else row_major[:, row_start:]
        A_band, out_band = A[row_start:row_stop], out[row_start:row_stop, row_start:]
        add_tiles(A_band, trailing, out_band, weight, upper, 0, depth, 0, width - row_start)

    def process_depth_slice(start: int, stop: int) -> Host:
        total = out if start == 0 else np.zeros(out.shape, out.dtype)
        add_tiles(A, row_major, total, weight, upper, start, stop, 0, width)
        return total

    if depth > (16 * width if upper else width):
        for total in threads.map(process_depth_slice, depth, width * cost, _GRAIN_SIZE)[1:]:
            out += total
    else:
        threads.map(
            process_row_band if upper else process_columns, width, depth * cost, _GRAIN_SIZE
        )


def _find_row_at_area(fraction: float, order: int) -> int:
    """Return the vector-aligned row that has ``fraction`` of an upper triangle above it."""
    row = int(order * (1 - math.sqrt(1 - fraction)) + _GRAIN_SIZE / 2) // _GRAIN_SIZE * _GRAIN_SIZE
    return order if fraction == 1 else row


@kernel
def _add_sum_tiles(
    A: Host,
    B: Host,
    out: Host,
    weight: float,
    upper: bool,
    start: int,
    stop: int,
    j_start: int,
    j_stop: int,
) -> None:
    """Add ``weight * A[:, start:stop] @ B[start:stop, j_start:j_stop]`` to those columns of out."""
    tile_columns = TILE_WIDTH * VECTOR_BYTES // B.itemsize
    # Hardware prefetchers track only a few rows at a time.
    is_streamed = j_stop - j_start > 8 * tile_columns and not upper
    block_depth = 16 if is_streamed and stop - start > _SUM_DEPTH else _SUM_DEPTH
    # The partial tile comes first, where an upper triangle has the fewest rows.
    padding = (j_start - j_stop) % tile_columns // _GRAIN_SIZE * _GRAIN_SIZE
    for k_start in range(start, stop, block_depth):
        k_stop = min(k_start + block_depth, stop)
        for j in range(j_start - padding, j_stop, tile_columns):
            tile_stop = min(j + tile_columns, j_stop)
            for i in range(0, min(tile_stop, A.shape[0]) if upper else A.shape[0], TILE_HEIGHT):
                sum_tile(A, B, out, weight, upper, i, max(j, j_start), tile_stop, k_start, k_stop)


@kernel
def _add_dot_tiles(
    A: Host,
    BT: Host,
    out: Host,
    weight: float,
    upper: bool,
    start: int,
    stop: int,
    j_start: int,
    j_stop: int,
) -> None:
    """``_add_sum_tiles`` for a B with contiguous columns, each of which is dotted with A's rows."""
    block_depth = _DOT_BYTES // BT.itemsize
    for k_start in range(start, stop, block_depth):
        k_stop = min(k_start + block_depth, stop)
        for row_start in range(0, A.shape[0], _DOT_ROWS):
            row_stop = min(row_start + _DOT_ROWS, A.shape[0])
            for j in range(row_start if upper else j_start, j_stop, TILE_WIDTH):
                i_stop = min(j + TILE_WIDTH, row_stop) if upper else row_stop
                for i in range(row_start, i_stop, TILE_HEIGHT):
                    dot_tile(A, BT, out, weight, upper, i, j, j_stop, k_start, k_stop)
