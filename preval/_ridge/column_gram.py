"""The p × p Gram matrix G = ZᵀZ of the columns.

With (G + λI)⁻¹ = UUᵀ, a row z has leverage 1/W + ‖zU‖² for each unit of its weight.
"""

import numpy as np

from preval._problem.design import Design
from preval._ridge.factor import Factor, Penalty, ResidualFreedom, factorize, is_error_tolerable
from preval._utils.types import Device
from preval.backend import Backend

# A row that is alone in some direction has 1 − h ≈ λ/Gⱼⱼ, so its score amplifies rounding by the
# inverse of that. Such rows are few, so their error may be this many times the others'.
_HIGH_LEVERAGE_TOLERANCE = 10


class ColumnGram:
    def __init__(self, design: Design, backend: Backend, matrix: Device) -> None:
        self._design, self._backend, self.matrix = design, backend, matrix
        self._diagonal = backend.to_host(matrix.diagonal()).astype(float)
        self._mean_diagonal = float(self._diagonal.mean())
        # A constant column is all zeros. Padding its diagonal changes no result, and keeps the λ
        # search from probing that direction.
        if len(constant := np.flatnonzero(design.scaling.scale == 0)):
            self._diagonal[constant] = self._mean_diagonal
            constant = backend.to_device(constant)
            matrix[constant, constant] = self._mean_diagonal

    def factorize(self, penalty: Penalty, downdated: Device = None) -> Factor | None:
        """Invert G, or a ``downdated`` matrix from which some rows were subtracted."""
        factors = penalty.get_factors(self._design.scaling) if penalty.uses_penalty_factors else 1
        matrix = self.matrix if downdated is None else downdated
        return factorize(self._backend, matrix, penalty.size * factors, self._diagonal)

    def are_leverages_accurate(self, penalty: Penalty) -> bool:
        amplification = self._mean_diagonal / penalty.size / _HIGH_LEVERAGE_TOLERANCE
        dtype = self.matrix.dtype
        return dtype == np.float64 or is_error_tolerable(amplification, dtype)

    def compute_residual_freedom(self, factor: Factor, penalty: Penalty) -> ResidualFreedom:
        n, varying = len(self._design.distinct), self._design.varying_columns
        padded_value = penalty.size / (self._mean_diagonal + penalty.size)
        return factor.compute_residual_freedom(
            self._backend, penalty, n - 1 - varying, len(self.matrix) - varying, padded_value
        )
