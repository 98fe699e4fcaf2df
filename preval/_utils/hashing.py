"""A 64-bit integer hash."""

import numpy as np

from preval._utils.types import Host


def hash_integers(integers: Host) -> Host:
    """Map ``integers`` to pseudorandom uint64 values."""
    bits = integers.astype(np.uint64)
    bits += np.uint64(1)
    for factor, shift in ((0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 31)):
        bits *= np.uint64(factor)
        bits ^= bits >> np.uint64(shift)
    return bits
