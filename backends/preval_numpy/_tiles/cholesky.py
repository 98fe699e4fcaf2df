"""Cholesky factor and its inverse for a small matrix, where LAPACK runs at a tenth of peak."""

import numpy as np

from preval._utils.types import Host
from preval_numpy._jit import cast_like, kernel, slice_row
from preval_numpy._tiles.microkernels import TILE_HEIGHT, TILE_WIDTH, sum_tile
from preval_numpy._tiles.vectors import VECTOR_BYTES


def invert_cholesky(M: Host) -> bool:
    """Replace the upper triangle of M = RᵀR with R⁻¹, and return whether M is positive definite."""
    order = len(M)
    workspace = np.zeros((2, order, -(-order // 16) * 16 + 16), M.dtype)[:, :, :order]
    return bool(_eliminate(M, workspace[0], workspace[0].T, workspace[1]))


@kernel
def _eliminate(M: Host, R: Host, RT: Host, inverse: Host) -> bool:
    """Reduce [M | I] to [R | R⁻ᵀ] by left-looking elimination, a block of rows at a time."""
    order, tile_columns = len(M), TILE_WIDTH * VECTOR_BYTES // M.itemsize
    for i in range(order):
        source, target = slice_row(M, i, i, order - i), slice_row(R, i, i, order - i)
        for j in range(order - i):
            target[j] = source[j]
        inverse[i, i] = 1
    for row_start in range(0, order, TILE_HEIGHT):
        for column_start in range(row_start // 16 * 16, order, tile_columns):
            sum_tile(RT, R, R, -1.0, True, row_start, column_start, order, 0, row_start)
        for column_start in range(0, row_start, tile_columns):
            sum_tile(
                RT,
                inverse,
                inverse,
                -1.0,
                False,
                row_start,
                column_start,
                row_start,
                column_start,
                row_start,
            )
        for i in range(row_start, min(row_start + TILE_HEIGHT, order)):
            factor_row, inverse_row = slice_row(R, i, i, order - i), slice_row(inverse, i, 0, i + 1)
            for pivot in range(row_start, i):
                pivot_factor_row = slice_row(R, pivot, i, order - i)
                pivot_inverse_row = slice_row(inverse, pivot, 0, i)
                ratio = pivot_factor_row[0]
                for j in range(order - i):
                    factor_row[j] -= ratio * pivot_factor_row[j]
                for j in range(i):
                    inverse_row[j] -= ratio * pivot_inverse_row[j]
            if not factor_row[0] > 0:
                return False
            scale = cast_like(M, 1) / np.sqrt(factor_row[0])
            for j in range(order - i):
                factor_row[j] *= scale
            for j in range(i + 1):
                inverse_row[j] *= scale
    for i in range(order):
        for j in range(i, order):
            M[i, j] = inverse[j, i]
    return True
