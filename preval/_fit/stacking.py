"""Blend a candidate into the model, with weights that are fitted to both's held-out logits."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from preval._fit.comparison import compare_candidates, estimate_gains
from preval._fit.context import Candidate, Model, RidgeFit
from preval._fit.folds import sample_rows
from preval._fit.losses import LOSS_FLOOR, Loss
from preval._optimize.lbfgs import minimize_lbfgs
from preval._utils.types import Device, Host
from preval.backend import get_backend

_TOLERANCE, _MIN_GAIN = 5e-4, 1e-3  # of the loss
_MAX_EVALUATIONS = 7
_SCALE_DEVIATION = 0.25  # about a mean of 1, since both models are calibrated already
_SAMPLE_LOSS = 4000  # nats: on rows with this much loss, the weights' error costs 0.03% of it
_STANDARD_ERRORS = 3  # they are estimated from a few groups, to which the weights were fitted

Proposer = Callable[[RidgeFit, Model], Candidate | None]
"""Returns a kind of candidate, or None where that cannot help."""


class Blend(NamedTuple):
    """Logits are ``scales * ((1 - weights) * A + weights * B) + offsets``, for each target."""

    scales: Host
    weights: Host
    offsets: Host

    def extrapolate(self, row_ratio: float) -> "Blend":
        """A candidate of ``row_ratio`` times the rows has less variance, and gets more weight."""
        return self._replace(
            weights=row_ratio * self.weights / (1 + (row_ratio - 1) * self.weights)
        )

    def combine_logits(self, loss: Loss, first: Device, second: Device) -> Device:
        """Return ``first``, updated in place. This overwrites ``second`` too."""
        first *= loss.upload(self.scales * (1 - self.weights))
        second *= loss.upload(self.scales * self.weights)
        first += second
        first += loss.upload(self.offsets)
        return first

    def combine(self, first: Host, second: Host) -> Host:
        shape = (-1,) + (1,) * (first.ndim - 1)
        scales, weights = (values.reshape(shape).astype(first.dtype) for values in self[:2])
        return np.asarray(scales * (1 - weights) * first + scales * weights * second)


def stack_candidates(ridge: RidgeFit, model: Model, proposers: Iterable[Proposer]) -> None:
    """Update ``model`` in place with each kind of candidate in turn."""
    for propose in proposers if ridge.holdout.testable.any() else ():
        if (candidate := propose(ridge, model)) is not None:
            _stack_candidate(ridge, model, candidate)
        del candidate  # before the next one is allocated


def fit_stacking_weights(
    loss: Loss, first: Device, second: Device, size: float, is_complementary: bool
) -> tuple[Blend, Host, Host]:
    """Return the best blend of two models' logits, the first one's mean losses, and the gains.

    There are ``size`` observations. Complementary models hold different evidence, so their weights
    sum to over 1, and their common base rate must count only once.
    """
    backend, n, count = loss.backend, loss.row_count, len(first)
    scale_precision, origins = 1 / (_SCALE_DEVIATION**2 * size), loss.base_logits * is_complementary
    directions = backend.xp.empty((count, 2, *first.shape[1:]), first.dtype)
    backend.xp.subtract(first, loss.upload(origins), out=directions[:, 0])
    backend.xp.subtract(second, first, out=directions[:, 1])
    directions = directions.reshape(count, 2, -1)

    def evaluate(points: Host, targets: Host) -> tuple[Host, Host]:
        """A point holds the scale less 1, and the scale's product with the weight."""
        own = [*enumerate(directions[target] for target in targets.tolist())]
        steps, sums = backend.to_device(points.astype(first.dtype)), backend.xp.empty((len(own), 3))
        parts = [backend.multiply(steps[index : index + 1], D) for index, D in own]
        logits = parts[0] if len(own) == 1 else backend.xp.concatenate(parts)
        residuals = logits.reshape(len(own), *first.shape[1:])
        residuals += select_targets(loss, first, targets)
        sums[:, 0] = loss.select(targets).compute_residuals(residuals)
        for index, D in own:
            sums[index, 1:] = backend.multiply(logits[index : index + 1], D.T)[0]
        sums, prior_slopes = backend.to_host(sums) / n, scale_precision * points[:, 0]
        sums[:, 1] += prior_slopes
        return sums[:, 0] + prior_slopes * points[:, 0] / 2, sums[:, 1:]

    points, gains = np.zeros((count, 2)), np.zeros(count)
    losses, first_gradients = evaluate(points, np.arange(count))
    if len(active := np.flatnonzero(first_gradients[:, 1] < 0)):
        # The loss is close to a parabola between the two models, which gives its curvature.
        middle, references = points[active] + (0, 0.5), losses[active] + LOSS_FLOOR
        values, gradients = evaluate(middle, active)
        secants = np.fmax(2 * (gradients - first_gradients[active])[:, 1], 1e-12)
        units = np.column_stack([references + scale_precision, secants]) ** -0.5

        def evaluate_scaled(steps: Host, indices: Host) -> tuple[Host, Host]:
            values, gradients = evaluate(middle[indices] + steps * units[indices], active[indices])
            return values, gradients * units[indices]

        steps, minima = minimize_lbfgs(
            get_backend("numpy"),
            evaluate_scaled,
            0 * middle,
            _TOLERANCE * references,
            _MAX_EVALUATIONS,
            (values, gradients * units),
        )
        points[active], gains[active] = middle + steps * units, losses[active] - minima
    scales = 1 + points[:, 0]
    gains *= (scales > 0) & (points[:, 1] > 0)
    weights = np.clip(points[:, 1] / np.fmax(scales, 1e-12), 0, 1)
    return Blend(scales, weights, -points[:, :1] * origins), losses, gains


def select_targets(loss: Loss, logits: Device, positions: Host) -> Device:
    return logits if len(positions) == len(logits) else logits[loss.backend.to_device(positions)]


def _stack_candidate(ridge: RidgeFit, model: Model, candidate: Candidate) -> None:
    logits = ridge.loss.place(candidate.logits)
    blend, losses, gains = _evaluate_candidate(ridge, model, candidate, logits)
    if not len(accepted := np.flatnonzero(gains)):
        return
    positions, blend = candidate.positions[accepted], Blend(*(each[accepted] for each in blend))
    loss, final = ridge.loss.select(positions), blend.extrapolate(1 / candidate.training_fraction)
    coefficients, intercepts = candidate.fit_all_rows(accepted, final.weights)
    model.coefficients[positions] = final.combine(model.coefficients[positions], coefficients)
    model.intercepts[positions] = (
        final.combine(model.intercepts[positions], intercepts) + final.offsets
    )
    first = select_targets(loss, model.logits, positions)
    second = select_targets(loss, loss.place(candidate.logits), accepted)
    if blend.combine_logits(loss, first, second) is not model.logits:
        model.logits[loss.backend.to_device(positions)] = first
    model.losses[positions] = (losses - gains)[accepted]
    model.ridge_weights[positions] *= 1 - final.weights * (1 - candidate.ridge_weight)
    if candidate.logistic_weight is not None:
        changes = candidate.logistic_weight - model.logistic_weights[positions]
        model.logistic_weights[positions] += final.weights * changes


def _evaluate_candidate(
    ridge: RidgeFit, model: Model, candidate: Candidate, second: Device
) -> tuple[Blend, Host, Host]:
    """Like ``fit_stacking_weights``, but the gain is 0 where the candidate is rejected."""
    design, positions, loss = ridge.problem.design, candidate.positions, ridge.loss
    first = select_targets(loss, model.logits, positions)
    # Rounding the size keeps the same rows in the sample when the loss has a rounding error.
    size = 2 ** np.ceil(np.log2(_SAMPLE_LOSS / min(model.losses[positions].min() + LOSS_FLOOR, 1)))
    weights = sample_rows(ridge, ridge.loss_weights, size)
    rows: Host | slice = slice(None)
    if weights is not ridge.loss_weights:
        rows = np.flatnonzero(weights)
        first, second = (A.take(loss.backend.to_device(rows), axis=2) for A in (first, second))
        loss = ridge.build_loss(rows, weights[rows])
    loss = loss.select(positions)
    first, second = loss.place(first), loss.place(second)
    # Where a few large groups are held out, they are the observations, and not their rows.
    size = len(design.influential_groups) or ridge.holdout.size
    blend, losses, gains = fit_stacking_weights(
        loss, first, second, size, candidate.is_complementary
    )
    noise: Host | float = 0.0
    if len(design.influential_groups) and design.groups is not None:
        blended = blend.combine_logits(loss, first.copy(), second.copy())
        row_gains = loss.compute_row_losses(first) - loss.compute_row_losses(blended)
        groups = ridge.select_scored(design.groups)[rows]
        _, errors = estimate_gains(loss.backend.to_host(row_gains), weights[rows], groups)
        noise = _STANDARD_ERRORS * errors
    return blend, losses, gains * compare_candidates(losses, gains, _MIN_GAIN, noise)
