"""Solve the ridge problem for several folds and all responses at once.

Over a fold's training rows the dual coefficients b solve (K + λ/w)·b = y − intercept with Σb = 0,
and the coefficients are Zᵀb. Arrays are (n, folds · responses), with each fold's columns together.
"""

from collections.abc import Callable

import numpy as np

from preval._ridge.cg.low_rank import LowRankGram
from preval._utils.types import Device, Host
from preval.backend import Backend

TOLERANCE = 0.04
"""The fitted values err by at most the residual, which must be under this fraction of them."""


class FoldIteration:
    """Preconditioned conjugate gradients. It keeps its solution as the start for the next λ."""

    def __init__(
        self,
        backend: Backend,
        gram: Callable[[Device], Device],
        low_rank: LowRankGram,
        responses: Device,
        weights: Host,
        training_weights: Host,
    ) -> None:
        """``gram`` multiplies by K. ``responses`` is (n, responses).

        ``training_weights`` is (n, folds): each row's weight in each fold's fit.
        """
        self._backend, self._gram, self._low_rank = backend, gram, low_rank
        self._weights = weights
        self._training_weights = training_weights
        self._response_count = responses.shape[1]
        self._responses = backend.xp.concatenate([responses] * training_weights.shape[1], axis=1)
        self._fractions = backend.to_device(
            (training_weights / training_weights.sum(axis=0)).T.astype(responses.dtype, order="C")
        )
        columns = np.arange(self._responses.shape[1])
        self._own_folds = backend.to_device(
            columns // self._response_count * len(columns) + columns
        )
        self._ones = backend.xp.ones((1, len(weights)), responses.dtype)
        self.dual = backend.xp.zeros(self._responses.shape, responses.dtype)
        self.fitted = self.dual.copy()
        """K·b, for the held-out rows too, less its mean over the training rows."""

    def solve(self, penalty: float, max_iterations: int) -> bool:
        """Return whether it converged."""
        xp = self._backend.xp
        ridge = self._expand_to_columns(
            penalty / np.where(self._training_weights > 0, self._training_weights, np.inf)
        )
        precondition = self._build_preconditioner(penalty)
        residual = self._center(self._responses - self.fitted - ridge * self.dual)
        direction, previous_size = 0.0, xp.zeros(self.dual.shape[1])
        for _ in range(max_iterations):
            # A column that has converged is frozen, or rounding would make it diverge.
            if not (is_active := self._mark_unconverged(residual)).any():
                return True
            step = precondition(residual)
            size = self._sum_columns(residual * step) * is_active
            step += direction * self._divide(size, previous_size)
            direction, previous_size, change = step, size, self._center(self._gram(step))
            image = ridge * direction
            image += change
            length = self._divide(size, self._sum_columns(direction * image))
            change *= length
            self.fitted += change
            self.dual += xp.multiply(direction, length, out=change)
            image *= length
            residual -= image
        return not self._mark_unconverged(residual).any()

    def sum_duals(self) -> Device:
        """Return (n, responses): the sum over the folds."""
        return self.dual.reshape(len(self.dual), -1, self._response_count).sum(axis=1)

    def _mark_unconverged(self, residual: Device) -> Device:
        """Return True for the columns that have not converged, or are no longer finite."""
        errors, sizes = (self._average_columns(A * A) for A in (residual, self.fitted))
        rounding = 10 * float(np.finfo(self.dual.dtype).eps)
        return (errors <= TOLERANCE**2 * sizes + rounding**2) == 0

    def _divide(self, numerators: Device, denominators: Device) -> Device:
        xp, is_positive = self._backend.xp, (numerators > 0) * (denominators > 0)
        return (numerators * is_positive / xp.where(is_positive, denominators, 1)).astype(
            self.dual.dtype
        )

    def _build_preconditioner(self, penalty: float) -> Callable[[Device], Device]:
        """Invert UUᵀ + D on each fold's rows by Woodbury's identity.

        A column of ones with no prior joins U. It is the intercept, and makes every step sum to 0.
        """
        backend, xp, dtype = self._backend, self._backend.xp, self.dual.dtype
        n, folds = self._training_weights.shape
        residual_diagonal = self._low_rank.residual_diagonal
        full_inverse = self._weights / (residual_diagonal * self._weights + penalty)
        inverse = self._training_weights / (
            residual_diagonal[:, None] * self._training_weights + penalty
        )
        U = xp.concatenate([self._low_rank.U, xp.ones((n, 1), dtype)], axis=1)
        # Each fold's sum of outer products is that of all the rows, less what it holds out.
        parts = xp.zeros((folds + 1, U.shape[1], U.shape[1]))
        for index, row_weights in enumerate([full_inverse, *(full_inverse - inverse.T)]):
            if len(rows := np.flatnonzero(row_weights > 0)):
                roots = backend.to_device(np.sqrt(row_weights.take(rows)))[:, None]
                backend.add_gram(parts[index], (U.take(backend.to_device(rows), axis=0) * roots).T)
        capacitances = backend.to_host(parts[:1] - parts[1:])
        capacitances += np.triu(capacitances, 1).transpose(0, 2, 1) + np.diag(
            [1] * (U.shape[1] - 1) + [0]
        )
        inverse_capacitances = backend.to_device(np.linalg.inv(capacitances))
        diagonal = self._expand_to_columns(inverse)
        totals = self._sum_columns(diagonal)

        def apply(residual: Device) -> Device:
            projections = backend.multiply(U.T, residual * diagonal)
            projections = (
                projections.reshape(-1, folds, self._response_count)
                .transpose(1, 0, 2)
                .astype(float)
            )
            projections = (inverse_capacitances @ projections).transpose(1, 0, 2).astype(dtype)
            step = backend.multiply(U, projections.reshape(U.shape[1], -1))
            step = xp.subtract(residual, step, out=step)
            step *= diagonal
            # Rounding must not break the constraint, since K may not be centered.
            step -= diagonal * (self._sum_columns(step) / totals).astype(dtype)
            return step

        return apply

    def _expand_to_columns(self, by_fold: Host) -> Device:
        return self._backend.to_device(
            by_fold.astype(self.dual.dtype).repeat(self._response_count, axis=1)
        )

    def _sum_columns(self, A: Device) -> Device:
        """A product sums columns faster than a reduction does, and as accurately."""
        return self._backend.multiply(self._ones, A)[0].astype(float)

    def _average_columns(self, A: Device) -> Device:
        """Return each column's weighted mean over its own fold's training rows."""
        return self._backend.multiply(self._fractions, A).take(self._own_folds)

    def _center(self, A: Device) -> Device:
        A -= self._average_columns(A)
        return A
