"""Invert a penalized Gram matrix."""

from typing import Any, NamedTuple

import numpy as np

from preval._problem.design import Design
from preval._problem.scaling import Scaling
from preval._utils.types import Device, Host
from preval.backend import Backend

_MAX_RELATIVE_ERROR = 1e-3  # in the scores
MAX_EFFECTIVE_RANK = 12  # held-out scores from this many directions do not fit by chance


class Penalty(NamedTuple):
    size: float
    """λ, for the scaled columns."""
    uses_penalty_factors: bool = False
    """Whether each column's penalty is multiplied by the scaling's ``penalty_factors``."""
    needs_effective_rank: bool = True
    """Where that is low, computing it costs half as much as the fit."""

    def get_factors(self, scaling: Scaling) -> Host:
        """Return the factor on each column's penalty."""
        factors = scaling.penalty_factors if self.uses_penalty_factors else None
        return np.ones(len(scaling.scale)) if factors is None else factors


class ResidualFreedom(NamedTuple):
    """The residual degrees of freedom of a fit whose hat matrix is H."""

    trace: float
    """tr(I − H)."""
    effective_rank: float = MAX_EFFECTIVE_RANK
    """tr(I − H)²/tr((I − H)²), up to that maximum."""


class Factor(NamedTuple):
    """U·Uᵀ is the inverse of a penalized Gram matrix."""

    U: Device
    diagonal: Host
    """Of that inverse."""
    is_accurate: bool
    penalties: Any
    """What was added to the diagonal: a number, or a vector."""

    def compute_residual_freedom(
        self, backend: Backend, penalty: Penalty, unfitted: int, padded: int, padded_value: float
    ) -> ResidualFreedom:
        """Each eigenvalue e contributes λ/(e + λ), and each of the ``unfitted`` directions 1.

        The matrix also has ``padded`` directions that are not the data's. Each of those has
        contributed ``padded_value``.
        """
        contributions = self.diagonal * self.penalties
        trace = float(contributions.sum()) + unfitted - padded * padded_value
        # No direction contributes more than 1, so the effective rank is at least the trace.
        if trace >= MAX_EFFECTIVE_RANK or not penalty.needs_effective_rank:
            return ResidualFreedom(trace)
        roots = np.full(len(self.diagonal), self.penalties**0.5, self.U.dtype)
        V = self.U * backend.to_device(roots)[:, None]
        upper = backend.xp.zeros(V.shape, V.dtype)
        backend.add_gram(upper, V)
        squares = 2 * float(backend.squared_norms(upper).sum()) - float((contributions**2).sum())
        squares += unfitted - padded * padded_value**2
        rank = max(trace**2 / squares, 1) if squares > 0 else 1
        return ResidualFreedom(trace, min(rank, MAX_EFFECTIVE_RANK))


def factorize(backend: Backend, gram: Device, penalties: Any, diagonal: Host) -> Factor | None:
    """``diagonal`` is that of the matrix whose rounding errors ``gram`` carries."""
    largest = penalties.max() if isinstance(penalties, np.ndarray) else penalties
    if not largest < np.finfo(gram.dtype).max:
        return None
    if (U := invert_with_diagonal(backend, gram, penalties)) is None:
        return None
    inverse_diagonal = backend.to_host(backend.squared_norms(U))
    # Rounding errors grow by the largest variance inflation factor.
    inflation = float((inverse_diagonal * (diagonal + penalties)).max())
    if not inflation < np.inf:
        return None
    return Factor(U, inverse_diagonal, is_error_tolerable(inflation, gram.dtype), penalties)


def invert_with_diagonal(backend: Backend, matrix: Device, shifts: float | Host) -> Device:
    """Return triangular U with U·Uᵀ = (``matrix`` + diag(``shifts``))⁻¹, or None."""
    if not isinstance(shifts, np.ndarray):
        return backend.inverse_factor(matrix, shifts)
    indices, original = backend.xp.arange(len(matrix)), matrix.diagonal().copy()
    matrix[indices, indices] = original + backend.to_device(shifts)
    U = backend.inverse_factor(matrix, 0.0)
    matrix[indices, indices] = original
    return U


def invert_gram_diagonal(design: Design, penalty: Penalty) -> tuple[Host, float]:
    """Return the inverse root of the penalized diagonal, and its degrees of freedom."""
    squares = len(design.distinct) * design.scaled_variances
    inverse = 1 / (squares + penalty.size * penalty.get_factors(design.scaling))
    return np.sqrt(inverse), float((squares * inverse).sum())


def solve_with_factor(backend: Backend, rhs: Device, U: Device) -> Device:
    """Return rhs·U·Uᵀ."""
    whitened = backend.multiply_triangular(rhs.copy(), U)
    return backend.multiply_triangular(whitened, U, transpose=True)


def multiply_factor(backend: Backend, B: Device, U: Device, transpose: bool = False) -> Device:
    """Return B·U or B·Uᵀ, and overwrite B. U is upper triangular, or only a diagonal."""
    return B * U if U.ndim == 1 else backend.multiply_triangular(B, U, transpose)


def is_error_tolerable(amplification: float, dtype: np.dtype[Any]) -> bool:
    return amplification * float(np.finfo(dtype).eps) < _MAX_RELATIVE_ERROR


def has_eigenvalue_below(backend: Backend, gram: Device, threshold: float) -> bool:
    """A Cholesky factorization fails exactly where the shifted matrix has a negative one."""
    return backend.inverse_factor(gram, -threshold) is None
