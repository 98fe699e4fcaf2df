"""SciPy's BLAS on array views.

Unlike ``scipy.linalg.blas``, these calls release the GIL and work on slices in place. Large
products avoid NumPy's ``@``, whose separate BLAS thread pool would contend with SciPy's.
BLAS reads a C-ordered matrix as its transpose, which explains every flag below.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import scipy
from numba.extending import get_cython_function_address

from preval._utils.types import Host
from preval_numpy._layout import as_row_major, orient_row_major

_ROUTINE_PREFIXES = {"f": "s", "d": "d"}
_SCALAR_TYPES: dict[str, Any] = {"f": ctypes.c_float, "d": ctypes.c_double}
# From SciPy 1.18, a build may give cython_blas and cython_lapack 64-bit integers (ILP64).
_BLAS_CONFIG = scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]
_INTEGER_TYPE = ctypes.c_int64 if _BLAS_CONFIG.get("cython blas ilp64") else ctypes.c_int32


def gemm(out: Host, A: Host, B: Host, weight: float = 1.0, out_weight: float = 0.0) -> None:
    """Replace a matrix that has contiguous rows with weight·A·B + out_weight·out."""
    (a, is_a_transposed), (b, is_b_transposed) = orient_row_major(A), orient_row_major(B)
    flags = _get_transpose_flag(is_b_transposed), _get_transpose_flag(is_a_transposed)
    sizes = B.shape[1], A.shape[0], A.shape[1]
    _call_routine("blas", "gemm", out, *flags, *sizes, weight, b, a, out_weight, out)


def syrk(gram: Host, Z: Host, weight: float) -> None:
    """Add weight·Z·Zᵀ to the upper triangle of a matrix with contiguous rows."""
    z, is_transposed = orient_row_major(Z)
    _call_routine(
        "blas",
        "syrk",
        gram,
        b"L",
        _get_transpose_flag(not is_transposed),
        *Z.shape,
        weight,
        z,
        1.0,
        gram,
    )


def trmm(B: Host, U: Host, transpose: bool) -> None:
    """Replace B with B·U or B·Uᵀ, for an upper triangle U."""
    b, is_transposed = orient_row_major(B)
    side, flag = b"R" if is_transposed else b"L", _get_transpose_flag(transpose != is_transposed)
    _call_routine(
        "blas", "trmm", b, side, b"L", flag, b"N", b.shape[1], b.shape[0], 1.0, as_row_major(U), b
    )
    if b.flags.owndata and b is not B:
        B[...] = b


def invert_cholesky(M: Host) -> bool:
    """Replace the upper triangle of M = RᵀR with R⁻¹, and return whether M is positive definite."""
    info = _INTEGER_TYPE()
    _call_routine("lapack", "potrf", M, b"L", len(M), M, ctypes.byref(info))
    if not info.value:
        _call_routine("lapack", "trtri", M, b"L", b"N", len(M), M, ctypes.byref(info))
    return not info.value


def _get_transpose_flag(transposed: bool) -> bytes:
    return b"T" if transposed else b"N"


@cache
def _load_routine(library: str, name: str) -> Any:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None)(address)


def _call_routine(library: str, name: str, result: Host, *arguments: Any) -> None:
    """Pass everything by reference, and follow each matrix with its leading dimension."""
    type_code = result.dtype.char
    pointers: list[Any] = []
    for argument in arguments:
        if type(argument) is int:
            pointers.append(ctypes.byref(_INTEGER_TYPE(argument)))
        elif type(argument) is float:
            pointers.append(ctypes.byref(_SCALAR_TYPES[type_code](argument)))
        elif isinstance(argument, np.ndarray):
            if argument.dtype != result.dtype:
                raise TypeError(f"{name} was given both {argument.dtype} and {result.dtype}.")
            leading_dimension = max(argument.strides[0] // argument.itemsize, argument.shape[1])
            pointers += [
                ctypes.c_void_p(argument.ctypes.data),
                ctypes.byref(_INTEGER_TYPE(leading_dimension)),
            ]
        else:
            pointers.append(argument)
    _load_routine(library, _ROUTINE_PREFIXES[type_code] + name)(*pointers)
