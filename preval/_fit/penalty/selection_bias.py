"""Remove the optimism that selecting λ on the held-out scores adds to the held-out estimates.

Each row is scored at the λ that the other rows would select. Every pair of rows appears in both
rows' scores, so that criterion is the total loss less twice the row's own.
"""

import numpy as np

from preval._fit.calibration import MIN_SCALE, Calibration, compute_deviations
from preval._fit.context import Model, RidgeFit, SelectionBias
from preval._fit.losses import Loss, build_loss
from preval._fit.targets import TargetBatch
from preval._problem.holdout import Holdout
from preval._utils.types import Device, Host
from preval.backend import get_backend

# In nats over all rows. With a larger gain over the base rate, one row hardly affects the choice.
_MAX_WEAK_GAIN = 25.0
_MAX_OBSERVATIONS = 1000  # with more, the bias in accuracy is under 0.007
_TEMPERATURE = 0.1  # nats: a soft minimum keeps rounding from switching a row between two λ


def is_signal_weak(losses: Host | float, entropies: Host | float, holdout: Holdout) -> Host:
    """Compare each target's mean held-out loss with the entropy of its labels."""
    return np.asarray((entropies - losses) * holdout.size < _MAX_WEAK_GAIN)


class BiasEstimator:
    """Accumulates each row's standardized scores, weighted by the other rows' choice of λ."""

    def __init__(
        self, targets: TargetBatch, holdout: Holdout, weights: Host, row_indices: Host
    ) -> None:
        self._entropies, self._holdout, self._row_indices = targets.entropies, holdout, row_indices
        self._is_enabled = holdout.size <= _MAX_OBSERVATIONS and bool(holdout.testable.any())
        count, n = len(targets.indices) * self._is_enabled, len(weights)
        self._fractions, self._log_totals = weights / weights.sum(), np.full((count, n), -np.inf)
        self._scores = np.zeros((count, targets.output_count, n))

    def is_material(self, targets: Host | int, losses: Host | float) -> Host:
        return is_signal_weak(losses, self._entropies[targets], self._holdout) & self._is_enabled

    def add(
        self, loss: Loss, targets: Host, scores: Device, calibration: Calibration, losses: Host
    ) -> None:
        """Take a round of evaluations."""
        if not (self._is_enabled and (is_weak := self.is_material(targets, losses)).any()):
            return
        row_losses = loss.compute_row_losses(calibration.compute_logits(loss, scores))
        criteria = losses[:, None] - 2 * self._fractions * loss.backend.to_host(row_losses)
        log_weights = criteria * (-self._holdout.size / _TEMPERATURE)
        scores = _standardize(loss, scores)
        # A target's evaluations are adjacent, and there are at most two.
        is_repeat = np.concatenate([[False], targets[1:] == targets[:-1]])
        for is_added in (is_weak & ~is_repeat, is_weak & is_repeat):
            if len(own := targets[is_added]):
                weights = log_weights[is_added]
                self._log_totals[own] = totals = np.logaddexp(self._log_totals[own], weights)
                changes = scores[is_added] - self._scores[own]
                self._scores[own] += np.exp(weights - totals)[:, None] * changes

    def get_bias(self, loss: Loss, target: int, selected_scores: Device) -> SelectionBias:
        selected = _standardize(loss, selected_scores)[0]
        return SelectionBias(self._row_indices, selected, self._scores[target])


def remove_selection_bias(ridge: RidgeFit, model: Model) -> None:
    """Give each row's held-out logits the λ, the scale c and the prior of the other rows."""
    biases = {i: each.bias for i, each in enumerate(ridge.selections) if each.bias is not None}
    if not biases or ridge.sample_weights is not None:
        return
    targets = np.array([*biases])
    row_indices, selected, unbiased = zip(*biases.values(), strict=True)
    positions, priors = ridge.find_positions(row_indices[0]), ridge.targets.priors[targets]
    labels, weights, k = ridge.labels[targets], ridge.loss_weights.take(positions), priors.shape[1]
    loss = build_loss(get_backend("numpy"), labels[:, positions], weights, priors, np.dtype(float))
    # Near c = 0, c is the scores' mean product with Y − π, over the loss's curvature.
    curvatures = (1 - (priors**2).sum(axis=1, keepdims=True)) * k / (k - 1)
    products = (np.array(unbiased) * loss.center_labels()).sum(axis=1)
    products *= loss.logit_factor / (curvatures * weights.sum())
    totals = (products * weights).sum(axis=1, keepdims=True)
    own = ridge.holdout.weights[row_indices[0]] * products
    scales = model.scales[targets, None]
    row_scales = np.maximum(scales + (totals - 2 * own).clip(0) - totals.clip(0), MIN_SCALE)

    changes = np.zeros((len(targets), *model.logits.shape[1:]))
    changes[:, :, positions] = row_scales[:, None] * unbiased - scales[:, None] * selected
    changes *= loss.logit_factor * model.ridge_weights[targets, None, None]
    held_weights = ridge.holdout.weights.take(ridge.rows.index)
    if ridge.context.options.class_weight is None and np.ptp(held_weights):  # those fix the prior
        for own_changes, own_labels in zip(changes, labels, strict=True):
            by_class = _compute_prior_changes(own_labels, ridge.rows.weights, held_weights)
            own_changes += by_class if k > 2 else by_class[1] - by_class[0]
    backend = ridge.loss.backend
    model.logits[backend.to_device(targets)] += backend.to_device(
        changes.astype(model.logits.dtype)
    )


def _standardize(loss: Loss, scores: Device) -> Host:
    deviations = compute_deviations(loss, scores).clip(1e-30)
    return np.asarray(loss.backend.to_host(scores) / deviations[:, None, None])


def _compute_prior_changes(labels: Host, weights: Host, held_weights: Host) -> Host:
    """Return (k, n) changes in log π, without each row's weight beyond its class's median.

    Removing all its weight would predict the other class for every row of balanced noise.
    """
    totals = np.bincount(labels, weights)
    medians = np.array([np.median(held_weights[labels == each]) for each in range(len(totals))])
    changes = np.log1p((medians.take(labels) - held_weights) / totals.take(labels))
    return np.asarray((np.arange(len(totals))[:, None] == labels) * changes)
