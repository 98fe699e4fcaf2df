"""Class mixing: add Δ·[S; 1] to the logits, which undoes least squares' masking of classes.

Δ has k·(k + 1) entries, so it is cross-fitted on two folds.
"""

from typing import NamedTuple

import numpy as np

from preval._fit.calibration import OFFSET_DEVIATION
from preval._fit.context import Candidate, Model, RidgeFit
from preval._fit.folds import sample_rows, split_folds
from preval._fit.losses import LOSS_FLOOR, Loss
from preval._optimize.lbfgs import Objective, minimize_lbfgs
from preval._utils.types import Device, Host
from preval.backend import get_backend

_DEVIATION = 0.6  # of the prior on Δ's entries, as a fraction of c
# If the folds' gradients have a lower correlation, Δ would only fit noise, and is skipped to save
# time. The limit is negative because c and b were fitted on both folds.
_MIN_CORRELATION = -0.2
_TOLERANCE = 1e-3  # of the loss: a fifth of what the λ search ignores
_MAX_EVALUATIONS = 80
_MIN_ROWS, _ROWS_PER_ENTRY = 20_000, 500  # fitting k² entries on n rows costs about k²/2n nats


class _Fold(NamedTuple):
    inputs: Device
    """(k + 1, rows): the standardized scores, and then 1."""
    loss: Loss
    factor: float
    """Turns its summed loss into its part of the mean over both folds."""


def propose_class_mixing(ridge: RidgeFit, model: Model) -> Candidate | None:
    """The batch has one target, as it always does with three classes or more."""
    k, is_free, scale = ridge.targets.output_count, ridge.holdout.testable, float(model.scales[0])
    if k == 1 or ridge.context.options.calibration != "auto" or is_free.sum() < 3:
        return None
    weights = sample_rows(ridge, ridge.loss_weights, max(_MIN_ROWS, _ROWS_PER_ENTRY * k * k))
    fold_indices, fold_weights = split_folds(ridge, weights, 2)
    if not (model.score_slopes[0] and fold_weights.any(axis=1).all()):
        return None
    dtype = ridge.scores.dtype
    units = np.append(np.full(k, model.score_slopes[0] / scale), 1)
    folds = [_build_fold(ridge, each / weights.sum(), float(units[0])) for each in fold_weights]
    unmixed = np.column_stack([scale * np.eye(k), model.intercepts[0]]).astype(dtype)
    deviations = np.append(np.full(k, _DEVIATION * scale), OFFSET_DEVIATION)
    precisions = (1 / (deviations**2 * ridge.holdout.size)).astype(dtype)
    mask = np.outer(is_free, np.r_[is_free, 1])

    def minimize(
        fold_sets: list[list[_Fold]],
        start: Host,
        curvatures: Host,
        at_start: tuple[Host, Host] | None,
    ) -> Host:
        """Fit Δ to each set of folds."""
        steps_to_changes = (mask / np.sqrt(curvatures + precisions)).astype(dtype)
        objective = _build_objective(fold_sets, unmixed, precisions, start, steps_to_changes)
        zeros = np.zeros((len(start), unmixed.size), dtype)
        tolerances = np.full(len(start), _TOLERANCE * (model.losses[0] + LOSS_FLOOR) / len(start))
        if at_start is not None:
            at_start = at_start[0], (at_start[1] * steps_to_changes).reshape(zeros.shape)
        steps, _ = minimize_lbfgs(
            get_backend("numpy"), objective, zeros, tolerances, _MAX_EVALUATIONS, at_start
        )
        return np.asarray(start + steps.reshape(start.shape) * steps_to_changes)

    derivatives = [_differentiate(fold, unmixed) for fold in folds]
    losses, gradients, curvatures = map(np.array, zip(*derivatives, strict=True))
    newton_steps = mask * gradients / (curvatures + precisions)
    correlation = (newton_steps * gradients[::-1]).sum() / ((newton_steps * gradients).sum() or 1)
    if correlation <= _MIN_CORRELATION:
        return None
    changes = minimize([[fold] for fold in folds], 0 * gradients, curvatures, (losses, gradients))

    def fit_all_rows(*_: Host) -> tuple[Host, Host]:
        start = changes.mean(axis=0, keepdims=True)
        change = minimize([folds], start, curvatures.sum(axis=0, keepdims=True), None)[0] * units
        backend, coefficients = ridge.context.runtime.backend, ridge.coefficients[0]
        mixing = backend.to_device(change[:, :-1].astype(coefficients.dtype))
        added = backend.to_host(backend.multiply(mixing, backend.to_device(coefficients)))
        return model.coefficients + added, model.intercepts + change[:, -1]

    logits = _cross_predict(ridge, model, changes * units, fold_indices)
    return Candidate(np.zeros(1, int), logits, fit_all_rows, 0.5, ridge_weight=1.0)


def _build_fold(ridge: RidgeFit, fractions: Host, unit: float) -> _Fold:
    rows, backend = np.flatnonzero(fractions), ridge.loss.backend
    scores = ridge.scores[0].take(backend.to_device(rows), axis=1)
    inputs = backend.xp.ones((len(scores) + 1, len(rows)), scores.dtype)
    backend.xp.multiply(scores, unit, out=inputs[:-1])
    loss = ridge.build_loss(rows, fractions[rows])
    return _Fold(loss.place(inputs), loss, float(fractions.sum() / len(rows)))


def _evaluate_fold(fold: _Fold, linear_map: Host) -> tuple[float, Host, Device]:
    """Return the loss, its gradient by the (k, k + 1) map, and its gradient by the logits."""
    backend, inputs = fold.loss.backend, fold.inputs
    residuals = backend.multiply(backend.to_device(linear_map), inputs)
    loss = fold.loss.compute_residuals(residuals[None])
    gradient = backend.to_host(backend.multiply(residuals, inputs.T)) * fold.factor
    return float(backend.to_host(loss)[0]) * fold.factor, gradient, residuals


def _differentiate(fold: _Fold, linear_map: Host) -> tuple[float, Host, Host]:
    """Return the loss, its gradient, and its Hessian's diagonal."""
    backend = fold.loss.backend
    loss, gradient, errors = _evaluate_fold(fold, linear_map)
    errors = backend.xp.abs(errors, out=errors)
    errors -= errors * errors / backend.xp.maximum(fold.loss.weights, 1e-30)  # w·p·(1 − p)
    curvatures = backend.to_host(backend.multiply(errors, (fold.inputs * fold.inputs).T))
    return loss, gradient, np.maximum(curvatures, 0) * fold.factor


def _build_objective(
    fold_sets: list[list[_Fold]], unmixed: Host, precisions: Host, start: Host, units: Host
) -> Objective:
    def evaluate(steps: Host, problems: Host) -> tuple[Host, Host]:
        changes = start[problems] + steps.reshape(-1, *unmixed.shape) * units[problems]
        gradients = changes * precisions
        values = (gradients * changes).sum(axis=(1, 2), dtype=float) / 2
        for index, problem in enumerate(problems):
            for fold in fold_sets[problem]:
                loss, gradient, _ = _evaluate_fold(fold, unmixed + changes[index])
                values[index] += loss
                gradients[index] += gradient
        return values, (gradients * units[problems]).reshape(steps.shape)

    return evaluate


def _cross_predict(ridge: RidgeFit, model: Model, changes: Host, fold_indices: Host) -> Device:
    """Give each row the Δ of the other fold."""
    backend, scores = ridge.loss.backend, ridge.scores[0]

    def apply_change(change: Host) -> Device:
        change = backend.to_device(change.astype(scores.dtype))
        logits = backend.multiply(change[:, :-1], scores)
        logits += change[:, -1:]
        return logits

    logits = apply_change(changes[0] - changes[1])
    logits *= backend.to_device(fold_indices.astype(scores.dtype))
    logits += apply_change(changes[1])
    logits += model.logits[0]
    return logits[None]
