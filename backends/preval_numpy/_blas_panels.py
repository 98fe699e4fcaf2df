"""Split BLAS products into panels, for the fit's own threads."""

import math
from collections import deque
from contextlib import suppress
from itertools import combinations, pairwise

import numpy as np

from preval._utils.types import Host
from preval_numpy import _blas
from preval_numpy._threads import ThreadPool

_PRODUCTS_PER_ELEMENT = 8  # BLAS's multiplications in the time that a kernel takes for an element
_GRAIN_SIZE = 16  # a multiple of the SIMD width
_MIN_TILE_ORDER = 128  # BLAS spends much of a smaller tile's time packing its operands
_TILES_PER_THREAD = 4


def multiply(A: Host, B: Host, threads: ThreadPool) -> Host:
    """Return A @ B, splitting its longer axis."""
    out = np.empty((len(A), B.shape[1]), A.dtype)

    def multiply_rows(start: int, stop: int) -> None:
        _blas.gemm(out[start:stop], A[start:stop], B)

    def multiply_columns(start: int, stop: int) -> None:
        _blas.gemm(out[:, start:stop], A, B[:, start:stop])

    task = multiply_rows if len(A) > B.shape[1] else multiply_columns
    cost = A.shape[1] * (1 + min(out.shape) // _PRODUCTS_PER_ELEMENT)
    threads.map_blas(task, max(out.shape), cost, _GRAIN_SIZE)
    return out


def multiply_triangular(B: Host, U: Host, transpose: bool, threads: ThreadPool) -> None:
    """Replace B with B·U or B·Uᵀ."""
    cost = len(U) * (1 + len(U) // (2 * _PRODUCTS_PER_ELEMENT))
    threads.map_blas(
        lambda start, stop: _blas.trmm(B[start:stop], U, transpose), len(B), cost, _GRAIN_SIZE
    )


def add_gram(gram: Host, Z: Host, weight: float, threads: ThreadPool) -> None:
    """Add weight·Z·Zᵀ to an upper triangle."""
    order, depth = Z.shape
    column_cost = order * (1 + order // (2 * _PRODUCTS_PER_ELEMENT))
    tile_count = min(
        math.isqrt(2 * _TILES_PER_THREAD * threads.blas_count), order // _MIN_TILE_ORDER
    )
    # A Gram matrix for each thread then takes less memory than Z.
    if threads.blas_count == 1 or depth >= order * threads.blas_count or tile_count < 2:
        _add_gram_by_columns(gram, Z, weight, column_cost, threads)
    else:
        _add_gram_by_tiles(gram, Z, weight, column_cost * depth, tile_count, threads)


def _add_gram_by_columns(
    gram: Host, Z: Host, weight: float, column_cost: int, threads: ThreadPool
) -> None:
    def add_columns(start: int, stop: int) -> Host:
        total = gram if start == 0 else np.zeros(gram.shape, gram.dtype)
        _blas.syrk(total, Z[:, start:stop], weight)
        return total

    for total in threads.map_blas(add_columns, Z.shape[1], column_cost, _GRAIN_SIZE)[1:]:
        gram += total


def _add_gram_by_tiles(
    gram: Host, Z: Host, weight: float, cost: int, panel_count: int, threads: ThreadPool
) -> None:
    """Threads take the next tile when they are free. The result does not depend on which does."""
    bounds = [len(Z) * i // panel_count // _GRAIN_SIZE * _GRAIN_SIZE for i in range(panel_count)]
    panels = [slice(*pair) for pair in pairwise([*bounds, len(Z)])]
    tiles = deque([*combinations(panels, 2), *zip(panels, panels, strict=True)])

    def add_tiles(*_: int) -> None:
        with suppress(IndexError):  # no tile is left
            while True:
                rows, columns = tiles.popleft()
                if rows is columns:
                    _blas.syrk(gram[rows, rows], Z[rows], weight)
                else:
                    _blas.gemm(gram[rows, columns], Z[rows], Z[columns].T, weight, 1.0)

    threads.map_blas(add_tiles, len(tiles), cost // len(tiles))
