"""Memory layouts for compiled kernels, which assume that an array's last axis is contiguous."""

from typing import Any

import numpy as np

from preval._utils.types import Host

_CACHE_LINE_BYTES = 64


def orient_row_major(A: Host) -> tuple[Host, bool]:
    """Return A or A.T, whichever has contiguous rows, and whether it is the transpose."""
    (row_count, column_count) = A.shape
    (row_stride, column_stride) = A.strides
    itemsize = A.itemsize
    if A.flags.aligned:
        if (
            column_stride == itemsize
            and row_stride >= column_count * itemsize
            and (column_count > 1 or row_stride > itemsize)
        ):
            return A, False
        if row_stride == itemsize and column_stride >= row_count * itemsize:
            return A.T, True
    return np.array(A, order="C"), False


def as_row_major(A: Host) -> Host:
    """Return A if its rows are contiguous and in order, and otherwise a copy in which they are."""
    (row_stride, column_stride), itemsize = A.strides, A.itemsize
    return (
        A
        if column_stride == itemsize and row_stride >= A.shape[1] * itemsize
        else np.array(A, order="C")
    )


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Host:
    """Return an uninitialized matrix with cache-line-aligned rows.

    The row stride is an odd number of cache lines, which avoids cache set conflicts.
    """
    (row_count, column_count), entries_per_cache_line = shape, _CACHE_LINE_BYTES // dtype.itemsize
    if column_count < 8 * entries_per_cache_line:  # padding would cost more than it saves
        return np.empty(shape, dtype)
    row_stride = (-(-column_count // entries_per_cache_line) | 1) * entries_per_cache_line
    buffer = np.empty(row_count * row_stride + entries_per_cache_line, dtype)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // dtype.itemsize
    return buffer[start : start + row_count * row_stride].reshape(row_count, row_stride)[
        :, :column_count
    ]
