"""The leverages ‖zU‖² of scaled rows. Exact ones cost as much as the Gram matrix did.

Low leverages hardly change a held-out score, so a random projection of zU estimates them.
"""

import math
from typing import NamedTuple

import numpy as np

from preval._utils.types import Device
from preval.backend import Backend

# Standard errors of a leverage, and so of a held-out residual relative to its size. Any row with
# a larger one than the second is computed exactly.
_MEAN_ERROR, _MAX_ERROR = 0.01, 0.03
_MIN_WIDTH = 16  # a leverage of 0.9 then passes for a low one in one row of a million
_MAX_WIDTH_FRACTION = 0.25  # of the columns: a wider projection would not halve the cost
_MIN_COLUMNS = 256  # with fewer, reading and scaling the rows costs about as much as the product


class LeverageSketch(NamedTuple):
    matrix: Device
    """(width, p): R·Uᵀ, where R holds random signs over √width."""

    @classmethod
    def from_factor(
        cls, backend: Backend, U: Device, mean_leverage: float
    ) -> "LeverageSketch | None":
        """Return None if the leverages should be exact, as they always are in float64."""
        width = _MIN_WIDTH * max(math.ceil(2 * (mean_leverage / _MEAN_ERROR) ** 2 / _MIN_WIDTH), 1)
        if U.dtype == np.float64 or len(U) < _MIN_COLUMNS or width > _MAX_WIDTH_FRACTION * len(U):
            return None
        signs = np.random.default_rng(0).choice([-1, 1], (width, len(U))) / math.sqrt(width)
        return cls(backend.multiply_triangular(backend.to_device(signs.astype(U.dtype)), U, True))

    def estimate(self, backend: Backend, Z: Device) -> Device:
        return backend.squared_norms(backend.multiply(self.matrix, Z.T).T)

    def mark_inaccurate(self, leverages: Device) -> Device:
        return leverages * math.sqrt(2 / len(self.matrix)) > _MAX_ERROR


def compute_leverages(backend: Backend, Z: Device, U: Device) -> Device:
    """This overwrites Z."""
    return backend.squared_norms(backend.multiply_triangular(Z, U))
