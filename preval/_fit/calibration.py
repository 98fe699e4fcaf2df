"""Map held-out scores S to logits, c·S/σ + log π + b, by Newton's method on their log-loss."""

from typing import NamedTuple

import numpy as np

from preval._fit.context import Model, RidgeFit
from preval._fit.losses import LOSS_FLOOR, Loss
from preval._optimize.newton import Derivatives, minimize_newton
from preval._problem.holdout import Holdout
from preval._utils.types import Device, Host

MIN_SCALE = 0.01  # a negative c would invert the classifier
# A few dozen held-out rows can all be correct by chance. A prior on c, and this fraction of one row
# with a random label, keep the model from being overconfident on their evidence.
_SCALE_DEVIATION, _SMOOTHING = 2.0, 0.03
OFFSET_DEVIATION = 2.0
# A fit to 0 and 1 errs by more only on an extreme row, which must not set c for all the others.
MAX_SCORE = 2.0
# The final fit stops at a step this short. Comparing λ needs only this fraction of the loss.
_FINAL_STEP_LENGTH, _SEARCH_TOLERANCE = 0.02, 3e-3


class Calibration(NamedTuple):
    """Each array has an entry for each target. Logits are ``slopes * scores + intercepts``."""

    parameters: Host
    """(T, 1 + m): c, and then b."""
    slopes: Host
    """0 if the scores are only rounding errors."""
    intercepts: Host
    losses: Host
    """The mean log-loss on the smoothed labels, with the priors on c and b."""

    def compute_logits(self, loss: Loss, scores: Device) -> Device:
        logits = scores * loss.upload(self.slopes)
        logits += loss.upload(self.intercepts)
        return logits


def calibrate_ridge(ridge: RidgeFit) -> Model:
    loss, start = ridge.loss, np.array([each.calibration_start for each in ridge.selections])
    with ridge.context.runtime.progress.report_stage("calibration"):
        scores = clip_scores(loss, ridge.scores)
        calibration = fit_calibration(loss, ridge.holdout, scores, start, is_final=True)
        logits = calibration.compute_logits(loss, ridge.scores)
        _correct_influential_groups(ridge, scores, calibration, logits)
    parameters, slopes, intercepts, losses = calibration
    coefficients = ridge.coefficients * slopes.astype(ridge.coefficients.dtype)[:, None, None]
    ones, zeros = np.ones(len(slopes)), np.zeros(len(slopes))
    return Model(coefficients, intercepts, logits, losses, parameters[:, 0], slopes, ones, zeros)


def clip_scores(loss: Loss, scores: Device) -> Device:
    clipped = loss.backend.xp.minimum(scores, MAX_SCORE)
    return loss.backend.xp.maximum(clipped, -MAX_SCORE, out=clipped)


def fit_calibration(
    loss: Loss, holdout: Holdout, scores: Device, start: Host | None, is_final: bool
) -> Calibration:
    """Calibrate (T, m, n) scores. Unless ``is_final``, only the losses need be accurate."""
    count, m, n = scores.shape
    size = holdout.size
    factor = loss.logit_factor
    smoothing, deviations = _SMOOTHING / (size + _SMOOTHING), compute_deviations(loss, scores)
    is_signal = deviations > 30 * np.finfo(scores.dtype).eps
    # Newton's method works on the summed loss, in the slope c·units and the intercepts log π + b.
    units = factor / np.where(is_signal, deviations, 1)
    means, precisions = np.zeros((count, 1 + m)), np.zeros((count, 1 + m, 1 + m))
    means[:, 1:] = loss.base_logits
    scale_deviations: Host | float = _SCALE_DEVIATION
    if is_final or start is None:
        scales = _estimate_gaussian_scales(loss, scores, units)
    if is_final:  # the usual prior would make well-separated scores underconfident
        scale_deviations = np.maximum(_SCALE_DEVIATION, scales / 2 - _SCALE_DEVIATION)
    precisions[:, 0, 0] = n / size / (scale_deviations * units) ** 2
    precisions[:, 1:, 1:] = n * _compute_offset_precision(holdout, m, factor)

    def evaluate(points: Host, targets: Host) -> Derivatives:
        values, gradients, hessians = loss.compute_calibration_derivatives(
            scores, targets, points, smoothing
        )
        own = slice(None) if len(targets) == count else targets
        changes, precision = points - means[own], precisions[own]
        prior_gradients = np.einsum("tij,tj->ti", precision, changes)
        values = values + np.einsum("ti,ti->t", prior_gradients, changes) / 2
        return Derivatives(values, gradients + prior_gradients, hessians + precision)

    def inspect_steps(
        points: Host, targets: Host, values: Host, steps: Host, gains: Host
    ) -> tuple[Host, Host]:
        # Standardized scores reach about 3, and the error in c matters relative to c.
        sizes = np.abs(steps)
        sizes[:, 0] *= 3 * factor / (units[targets] + points[:, 0])
        lengths = np.maximum.reduce(sizes, axis=1) / factor
        if is_final:
            return lengths, (lengths < _FINAL_STEP_LENGTH) | (gains < 1e-6 * n / size)
        return lengths, gains < _SEARCH_TOLERANCE * (values + n * LOSS_FLOOR)

    points = means.copy() if start is None else means + start
    points[:, 0] = units * (
        scales.clip(MIN_SCALE, 2 * _SCALE_DEVIATION) if start is None else start[:, 0]
    )
    points, losses = minimize_newton(evaluate, points, MIN_SCALE * units, inspect_steps)
    parameters = points - means
    parameters[:, 0] /= units
    return Calibration(parameters, points[:, 0] * is_signal, points[:, 1:], losses / n)


def compute_deviations(loss: Loss, scores: Device) -> Host:
    """Return σ: the weighted root mean square of each target's scores."""
    return np.asarray(np.sqrt(_average(loss, scores * scores) / scores.shape[1]))


def _average(loss: Loss, values: Device) -> Host:
    """Sum (T, m, n) values over the outputs, and take their weighted mean over the rows."""
    backend = loss.backend
    count, m, n = values.shape
    sums = backend.to_host(backend.multiply(values.reshape(count * m, n), loss.weights[:, None]))
    return np.asarray(np.add.reduce(sums.reshape(count, m), axis=1, dtype=float) / n)


def _compute_offset_precision(holdout: Holdout, m: int, logit_factor: int) -> Host | float:
    """The offset of a class that cannot be held out is fixed at 0."""
    precision, fixed = 1 / (logit_factor * OFFSET_DEVIATION**2 * holdout.size), 1e12
    if m == 1:
        return precision if holdout.testable.all() else fixed
    # The free offsets sum to zero, so that they cannot all rise against the fixed ones.
    if holdout.testable.all():
        return 100 + precision * np.eye(m)
    is_free = holdout.testable
    return np.asarray(
        100 * np.outer(is_free, is_free) + np.diag(np.where(is_free, precision, fixed))
    )


def _estimate_gaussian_scales(loss: Loss, scores: Device, units: Host) -> Host:
    """Return c for Gaussian classes: the scores' margin over their residual variance."""
    k, label_variances = loss.priors.shape[1], 1 - np.einsum("tk,tk->t", loss.priors, loss.priors)
    products = loss.center_labels()
    products *= scores
    covariances = _average(loss, products) * units
    margins = covariances / np.maximum(label_variances, 1e-12)
    return np.asarray(margins * (k - 1) / np.maximum(k - margins * covariances, 1e-6 * k))


def _correct_influential_groups(
    ridge: RidgeFit, scores: Device, shared: Calibration, logits: Device
) -> None:
    """Move each large group's ``logits`` halfway to those of a calibration without it.

    The shared calibration has seen the group, so it is optimistic. The other is as pessimistic: it
    is fitted to scores from models that held this group, whose errors oppose its own.
    """
    design, backend = ridge.problem.design, ridge.loss.backend
    for group in design.influential_groups.tolist():
        assert design.groups is not None
        is_member = ridge.select_scored(design.groups) == group
        if not len(others := np.flatnonzero(~is_member & (ridge.loss_weights > 0))):
            continue
        loss = ridge.build_loss(others, ridge.loss_weights[others])
        other_scores = loss.place(scores.take(backend.to_device(others), axis=2))
        own = fit_calibration(loss, ridge.holdout, other_scores, shared.parameters, is_final=True)
        change = Calibration(*((a - b) / 2 for a, b in zip(own, shared, strict=True)))
        members = backend.to_device(np.flatnonzero(is_member))
        logits[:, :, members] += change.compute_logits(ridge.loss, ridge.scores[:, :, members])
