"""Compile kernels once per combination of dtypes, independently of the array layouts."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import extending
from numba.core import cgutils, types

from preval_numpy._cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])

# Enough to vectorize reductions. Full fastmath assumes no NaNs, which must be detected.
_OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}

if numba.config.DISABLE_JIT:
    raise ImportError("preval's kernels cannot run as plain Python. Unset NUMBA_DISABLE_JIT.")


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use. Callers pass arrays whose last axis is contiguous.

    Numba's own dispatch would compile again for sliced and for read-only arrays.
    """
    dispatcher = numba.njit(no_cfunc_wrapper=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # no writable cache directory
        dispatcher._cache = KernelCache(function)
    compiled: dict[tuple[Any, ...], Any] = {}

    @wraps(function)
    def call(*arguments: Any) -> Any:
        key = tuple([getattr(argument, "dtype", None) for argument in arguments])
        if key not in compiled:
            compiled[key] = dispatcher.compile(tuple(map(_get_generic_type, arguments)))
        return compiled[key](*arguments)

    return call


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    return cast(Function, numba.njit(**options)(function))


def intrinsic(definition: Callable[..., Any]) -> Any:
    """Define an operation for kernels in LLVM instructions."""
    return extending.intrinsic(definition)


def _get_generic_type(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return numba.typeof(value)
    return types.Array(numba.from_dtype(value.dtype), value.ndim, "C" if value.ndim == 1 else "A")


def _build_view(context: Any, builder: Any, vector_type: Any, pointer: Any, size: Any) -> Any:
    view = context.make_array(vector_type)(context, builder)
    itemsize = context.get_constant(types.intp, vector_type.dtype.bitwidth // 8)
    context.populate_array(
        view, data=pointer, shape=[size], strides=[itemsize], itemsize=itemsize, meminfo=None
    )
    return view._getvalue()


@intrinsic
def slice_row(_: Any, matrix: Any, row: Any, start: Any, size: Any) -> Any:
    """``matrix[row, start:start + size]``, known to be contiguous, so that loops vectorize.

    The view is not reference-counted, because threads would contend for the count.
    """
    vector_type = types.Array(matrix.dtype, 1, "C")

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array = context.make_array(matrix)(context, builder, values[0])
        offset = builder.mul(values[1], builder.extract_value(array.strides, 0))
        pointer = builder.gep(cgutils.pointer_add(builder, array.data, offset), [values[2]])
        return _build_view(context, builder, vector_type, pointer, values[3])

    return vector_type(matrix, types.intp, types.intp, types.intp), generate


@intrinsic
def slice_vector(_: Any, vector: Any, start: Any, size: Any) -> Any:
    """``vector[start:start + size]``, as a contiguous view that is not reference-counted."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        array = context.make_array(vector)(context, builder, values[0])
        return _build_view(
            context, builder, vector, builder.gep(array.data, [values[1]]), values[2]
        )

    return vector(vector, types.intp, types.intp), generate


@intrinsic
def cast_like(_: Any, array: Any, value: Any) -> Any:
    """Convert a number to an array's element type, so that float32 loops stay float32."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return context.cast(builder, values[1], value, array.dtype)

    return array.dtype(array, value), generate
