"""L-BFGS with a backtracking line search. SciPy's takes neither a batch nor device arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from preval._utils.types import Device, Host
from preval.backend import Backend

_HISTORY_LENGTH = 8  # a good preconditioner leaves little for a longer one to learn
_ARMIJO_FRACTION = 1e-4

Objective = Callable[[Device, Host], tuple[Device, Device]]
"""Takes (count, d) points and the indices of their problems. Returns values and gradients."""


class _InverseHessians(NamedTuple):
    """The compact form of Byrd, Nocedal and Schnabel, whose operation count is constant.

    Each array has an entry for each problem. The updates are in a ring buffer.
    """

    steps: Device
    """S: (problems, updates, d)."""
    changes: Device
    """Y: the changes in the gradient."""
    curvatures: Device
    """The diagonal of S·Yᵀ."""
    inverses: Device
    """R⁻¹, where R is the upper triangle of S·Yᵀ with the updates in order of time."""
    scales: Device
    """(problems, 1): the initial inverse Hessian."""

    @classmethod
    def allocate(cls, xp: Any, points: Device, length: int) -> "_InverseHessians":
        count, d = points.shape
        shapes = (length, d), (length, d), (length,), (length, length)
        arrays = (xp.zeros((count, *shape), points.dtype) for shape in shapes)
        return cls._make([*arrays, xp.ones((count, 1), points.dtype)])

    def multiply(self, xp: Any, vectors: Device, update_count: int) -> Device:
        if not update_count:
            return vectors.copy()
        used = slice(update_count)
        S, Y, inverses = self.steps[:, used], self.changes[:, used], self.inverses[:, used, used]
        alphas = xp.einsum("bij,bj->bi", inverses, xp.einsum("bid,bd->bi", S, vectors))
        products = vectors - xp.einsum("bi,bid->bd", alphas, Y)
        products *= self.scales
        residuals = self.curvatures[:, used] * alphas - xp.einsum("bid,bd->bi", Y, products)
        products += xp.einsum("bi,bid->bd", xp.einsum("bi,bij->bj", residuals, inverses), S)
        return products

    def update(self, xp: Any, steps: Device, changes: Device, update_count: int) -> None:
        """An update without positive curvature gets a weight of 0, and leaves the scale."""
        index, used = update_count % self.steps.shape[1], slice(update_count + 1)
        self.steps[:, index], self.changes[:, index] = steps, changes
        products = xp.einsum("bid,bd->bi", self.steps[:, used], changes)
        self.curvatures[:, index] = curvatures = products[:, index]
        is_convex, inverses = curvatures > 0, self.inverses[:, used, used]
        rho = 1 / xp.where(is_convex, curvatures, np.inf)
        inverses[:, index] = 0  # the oldest update's row, which holds its only entries
        inverses[:, :, index] = xp.einsum("bij,bj->bi", inverses, products) * -rho[:, None]
        inverses[:, index, index] = rho
        squares = xp.where(is_convex, xp.einsum("bd,bd->b", changes, changes), 1)
        self.scales[:, 0] = xp.where(is_convex, curvatures, self.scales[:, 0]) / squares


def minimize_lbfgs(
    backend: Backend,
    evaluate: Objective,
    start: Device,
    tolerances: Host,
    max_evaluations: int,
    at_start: tuple[Device, Device] | None = None,
) -> tuple[Device, Host]:
    """Return the (problems, d) minimizers, and the minimum of each problem.

    The Hessians should be close to the identity. A problem stops when its predicted gain is under
    its tolerance. Its result does not depend on the other problems of the batch.
    """
    active, points, minimizers = np.arange(len(start)), start, start.copy()
    values, gradients = evaluate(start, active) if at_start is None else at_start
    values, lengths = backend.to_host(values).astype(float), np.ones(len(start))
    xp, minima, is_backtracking = backend.xp, values.copy(), False
    hessians = _InverseHessians.allocate(xp, start, min(_HISTORY_LENGTH, max_evaluations - 1))
    for iteration in range(max_evaluations - 1):
        steps = hessians.multiply(xp, -gradients, iteration)
        slopes = backend.to_host(xp.einsum("bd,bd->b", steps, gradients)).astype(float)
        is_active = (slopes < -2 * tolerances) & (slopes * lengths < -1e-3 * tolerances)
        if np.count_nonzero(is_active) < len(active):
            # A last step within the tolerance needs no evaluation, once the curvature is known.
            is_trusted = (lengths == 1) & (slopes < 0) & (iteration > 0)
            last_steps = steps * backend.to_device(is_trusted.astype(steps.dtype)[:, None])
            minimizers[backend.to_device(active)] = points + last_steps
            minima[active] = values + slopes / 2 * is_trusted
            if not is_active.any():
                return minimizers, minima
            kept = backend.to_device(np.flatnonzero(is_active))
            points, gradients, steps = (A[kept] for A in (points, gradients, steps))
            hessians = _InverseHessians(*(A[kept] for A in hessians))
            active, values, slopes, lengths, tolerances = (
                A[is_active] for A in (active, values, slopes, lengths, tolerances)
            )
        if is_backtracking:
            steps *= backend.to_device(lengths.astype(steps.dtype)[:, None])
            slopes *= lengths
        new_values, new_gradients = evaluate(points + steps, active)
        new_values, changes = backend.to_host(new_values).astype(float), new_gradients - gradients
        is_rejected = ~(new_values <= values + _ARMIJO_FRACTION * slopes)
        if is_backtracking := bool(np.count_nonzero(is_rejected)):
            # Those problems stay, and retry at the minimum of a parabola.
            factors = slopes / 2 / np.minimum(values + slopes - new_values, -1e-300)
            lengths = np.where(is_rejected, lengths * np.fmax(np.fmin(factors, 0.5), 0.1), 1)
            rejected = backend.to_device(np.flatnonzero(is_rejected))
            steps[rejected] = changes[rejected] = 0
            new_values[is_rejected] = values[is_rejected]
        else:
            lengths[:] = 1
        hessians.update(xp, steps, changes, iteration)
        points, values, gradients = points + steps, new_values, gradients + changes
    minimizers[backend.to_device(active)], minima[active] = points, values
    return minimizers, minima
