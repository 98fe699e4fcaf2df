"""Fit a model of its own for each label vector."""

from typing import NamedTuple

import numpy as np

from preval._fit.export import Fit
from preval._fit.losses import MAX_LOSS
from preval._fit.method import fit_targets
from preval._fit.outputs.model import (
    FitSummary,
    FittedModel,
    HeldOut,
    build_fitted_model,
    order_like_last_pass,
)
from preval._fit.targets import TargetSet
from preval._inputs.options import Options
from preval._problem.dataset import Dataset
from preval._runtime.runtime import Runtime
from preval._utils.softmax import normalize, shift_to_zero
from preval._utils.types import Device, Host
from preval.backend import Backend

_ZERO_WEIGHT_LOGIT = -40.0  # a probability that float64 loses beside 1


class RowMetrics(NamedTuple):
    proba: Device
    """(k, n)."""
    losses: Device
    accuracies: Device
    """1 where the label is the most probable class, divided among classes that tie."""


def fit_label_vector(data: Dataset, options: Options, runtime: Runtime) -> FittedModel:
    *_, fit = fit_targets(data, TargetSet(data), options, runtime)
    return _build_model(data, fit, 0, data.y.values, data.y.codes)


def fit_label_vectors(
    classes: list[Host], data: Dataset, options: Options, runtime: Runtime
) -> list[FittedModel]:
    """The data's indicators are those of targets that have these ``classes``."""
    targets, models = TargetSet(data, classes), {}
    for fit in fit_targets(data, targets, options, runtime):
        codes = targets.get_labels(fit.indices).astype(np.int32)
        for position, index in enumerate(fit.indices.tolist()):
            models[index] = _build_model(data, fit, position, classes[index], codes[position])
    return [models[index] for index in range(len(classes))]


def compute_row_metrics(backend: Backend, logits: Device, labels: Host) -> RowMetrics:
    """The (k, n) logits are overwritten."""
    shifted, n = shift_to_zero(logits), len(labels)
    own = shifted.take(backend.to_device(labels * np.intp(n) + np.arange(n)))
    tie_counts = (shifted == 0).sum(axis=0, dtype=np.int32)
    proba, totals = normalize(backend.xp, shifted)
    return RowMetrics(proba, backend.xp.log(totals) - own, (own == 0) / tie_counts)


def _build_model(data: Dataset, fit: Fit, position: int, classes: Host, codes: Host) -> FittedModel:
    """This overwrites the target's logits."""
    coef, intercept = fit.coefficients[position], fit.intercepts[position]
    if len(fit.classes) < len(classes):
        if len(intercept) == 1:
            coef, intercept = np.array([[-0.5], [0.5]]) * coef, np.array([-0.5, 0.5]) * intercept
        # A class with no weight stays far below the others' mean, so it is never predicted.
        rows = np.full(len(classes), len(intercept))
        rows[fit.classes] = np.arange(len(intercept))
        coef = np.vstack([coef, coef.mean(axis=0)])[rows]
        intercept = np.append(intercept, intercept.mean() + _ZERO_WEIGHT_LOGIT)[rows]
    penalty, scale, logistic_weight = (
        float(values[position]) for values in (fit.penalties, fit.scales, fit.logistic_weights)
    )
    summary = FitSummary(
        penalty, scale, fit.paths[position], logistic_weight, fit.solver, fit.means
    )
    held_out = _build_estimates(data, fit, position, len(classes), codes)
    return build_fitted_model(data, classes, coef, intercept, summary, held_out)


def _build_estimates(
    data: Dataset, fit: Fit, position: int, class_count: int, codes: Host
) -> HeldOut:
    backend, logits = fit.backend, fit.logits[position]
    if len(logits) == 1:
        logits = backend.xp.concatenate([backend.xp.zeros(logits.shape, logits.dtype), logits])
    metrics = compute_row_metrics(backend, logits, fit.labels[position])
    proba, losses, accuracies = map(backend.to_host, metrics)
    log_loss = accuracy = np.nan
    if fit.has_estimates:
        fractions = fit.weights / fit.weights.sum()
        log_loss = float(np.einsum("i,i", np.minimum(losses, MAX_LOSS), fractions))
        accuracy = min(float(np.einsum("i,i", accuracies, fractions)), 1.0)  # rounding can exceed 1
    if not fit.holdout.testable.any():
        proba[:] = np.nan
    if len(proba) < class_count:
        fitted, proba = proba, np.zeros((class_count, proba.shape[1]), proba.dtype)
        proba[fit.classes] = fitted
    order = order_like_last_pass(data, fit.row_indices)
    rows = fit.row_indices[order]
    sample = None if len(rows) == len(codes) else rows
    return HeldOut(proba.T[order], codes.take(rows), fit.weights[order], sample, log_loss, accuracy)
