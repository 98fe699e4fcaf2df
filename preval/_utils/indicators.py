"""A 0/1 matrix with a row for each row of X, packed eight columns to a byte."""

from typing import Any

import numpy as np

from preval._utils.arrays import split_range
from preval._utils.types import Host

UNPACKED_ENTRIES = 1 << 20  # at a time


def pack_indicators(values: Host) -> Host:
    """Pack (k, n) truth values into (n, bytes)."""
    if len(values) == 1:  # packbits is slow along a short axis
        return np.asarray((values.T != 0).view(np.uint8) << np.uint8(7))
    return np.ascontiguousarray(np.packbits(values, axis=0).T)


def unpack_indicators(packed: Host, k: int) -> Host:
    """Return (k, n) zeros and ones, as uint8."""
    return unpack_columns(packed, np.arange(k))


def unpack_columns(packed: Host, columns: Host) -> Host:
    """Return (len(columns), n) zeros and ones, as uint8."""
    shifted = packed.T[columns >> 3] >> (7 - (columns & 7)).astype(np.uint8)[:, None]
    return np.ascontiguousarray(shifted & 1)


def sum_indicator_weights(packed: Host, k: int, weights: Host) -> Host:
    """Return for each of k indicators the weight of the rows in which it is 1."""
    total: Any = sum(
        np.einsum("kn,n->k", unpack_indicators(packed[rows], k), weights[rows])
        for rows in split_range(len(packed), UNPACKED_ENTRIES // k)
    )
    return np.asarray(total)


def view_as_keys(packed: Host) -> Host:
    """View each row as one value, which can be sorted and compared like any label."""
    return np.ascontiguousarray(packed).view(f"S{packed.shape[1]}")[:, 0]


def from_keys(keys: Host, size: int) -> Host:
    """Return rows of ``size`` bytes. A shorter key ends in zeros."""
    return keys.astype(f"S{size}").view(np.uint8).reshape(len(keys), size)
