"""Register-tiled kernels for skinny products and small factorizations, where BLAS is slow.

They are optional. ``NumpyBackend(tiles=False)`` does the same work with BLAS and LAPACK.
"""

from preval_numpy._tiles.cholesky import invert_cholesky
from preval_numpy._tiles.compressed import multiply_compressed
from preval_numpy._tiles.logistic import MAX_COEFFICIENT_COUNT, add_logistic_gradient
from preval_numpy._tiles.products import add_product, is_faster_than_blas
from preval_numpy._tiles.vectors import IS_SUPPORTED

__all__ = [
    "IS_SUPPORTED",
    "MAX_COEFFICIENT_COUNT",
    "add_logistic_gradient",
    "add_product",
    "invert_cholesky",
    "is_faster_than_blas",
    "multiply_compressed",
]
