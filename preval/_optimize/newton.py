"""Damped Newton's method, with a lower bound on the first parameter."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dgesv

from preval._utils.types import Host

_MAX_STEP_LENGTH = 4.0
_MAX_BATCHED_ORDER = 64
_BACKTRACKING = 3  # the divisor of a step that raised the objective


class Derivatives(NamedTuple):
    values: Host
    gradients: Host
    hessians: Host


def minimize_newton(
    evaluate: Callable[[Host, Host], Derivatives],
    start: Host,
    lower_bounds: Host,
    inspect_steps: Callable[[Host, Host, Host, Host, Host], tuple[Host, Host]],
    max_iterations: int = 100,
) -> tuple[Host, Host]:
    """Return the (problems, d) minimizers, and the minimum of each problem.

    ``evaluate`` takes points and the indices of their problems. ``inspect_steps`` takes those, the
    values, the next steps and their predicted gains. It returns the steps' lengths, in units over
    which the objective is roughly quadratic, and whether each problem has converged.
    """
    active: Host = np.arange(len(start))
    damping: Host = np.ones(len(start))
    points, current = start, evaluate(start, active)
    minimizers, minima = np.empty(start.shape), np.empty(len(start))
    for _ in range(max_iterations):
        steps, gains = _compute_steps(current, lower_bounds - points[:, 0])
        lengths, is_done = inspect_steps(points, active, current.values, steps, gains)
        if done_count := np.count_nonzero(is_done):  # the last step needs no evaluation
            minimizers[active] = points + steps / np.maximum(lengths, 1)[:, None]
            minima[active] = current.values - gains
            if done_count == len(active):
                return minimizers, minima
            arrays = active, points, steps, gains, lengths, damping, lower_bounds, *current
            active, points, steps, gains, lengths, damping, lower_bounds, *rest = (
                array[~is_done] for array in arrays
            )
            current = Derivatives(*rest)
        fractions = damping / np.maximum(lengths / _MAX_STEP_LENGTH, 1)
        trials = points + steps * fractions[:, None]
        at_trials = evaluate(trials, active)
        # Armijo's condition, with a margin for the rounding of float32 sums.
        is_accepted = at_trials.values <= current.values * (1 + 1e-6) - 1e-3 * fractions * gains
        if np.count_nonzero(is_accepted) < len(active):
            for new, old in zip((trials, *at_trials), (points, *current), strict=True):
                new[~is_accepted] = old[~is_accepted]
            damping /= _BACKTRACKING
        points, current, damping[is_accepted] = trials, at_trials, 1
    minimizers[active], minima[active] = points, current.values
    return minimizers, minima


def _compute_steps(derivatives: Derivatives, min_first: Host) -> tuple[Host, Host]:
    """Minimize each quadratic model over the steps whose first entry is at least ``min_first``.

    Also return the gains that the models predict.
    """
    _, gradients, hessians = derivatives
    steps = _solve(hessians, -gradients)
    if not np.count_nonzero(is_bound := steps[:, 0] < min_first):
        return steps, np.einsum("bi,bi->b", steps, gradients) / -2
    first, bound = min_first[is_bound, None], hessians[is_bound]
    rest = _solve(bound[:, 1:, 1:], -gradients[is_bound, 1:] - first * bound[:, 1:, 0])
    steps[is_bound] = np.hstack([first, rest])
    mean_gradients = gradients + np.einsum("bij,bj->bi", hessians, steps) / 2
    return steps, -np.einsum("bi,bi->b", steps, mean_gradients)


def _solve(matrices: Host, rhs: Host) -> Host:
    """NumPy batches small systems. On large ones its LAPACK threads would spin against SciPy's."""
    if len(rhs) <= rhs.shape[1] or rhs.shape[1] > _MAX_BATCHED_ORDER:
        return np.array([dgesv(matrix, b)[2] for matrix, b in zip(matrices, rhs, strict=True)])
    return np.asarray(np.linalg.solve(matrices, rhs[:, :, None])[:, :, 0])
