"""Express a model in X's own units, and extend its held-out logits to every row."""

from typing import Any, NamedTuple

import numpy as np

from preval._fit.context import Model, RidgeFit
from preval._fit.losses import MAX_LOSS, Loss, build_loss, center_outputs
from preval._problem.dataset import Dataset
from preval._problem.design import Design
from preval._problem.holdout import Holdout
from preval._ridge.scores import score_rows
from preval._utils.types import Device, Host
from preval.backend import Backend

_MAX_LOGIT = 1e25  # an outlier's can overflow
# Omitting this fraction of the rows moves an estimate by less than its usual sampling error.
NEGLIGIBLE_FRACTION = 0.02


class Fit(NamedTuple):
    """The models of T targets. The fields up to ``logits`` have an entry for each."""

    indices: Host
    """Among all the targets."""
    coefficients: Host
    """(T, m, p)."""
    intercepts: Host
    penalties: Host
    scales: Host
    logistic_weights: Host
    priors: Host
    paths: list[Host]
    labels: Host
    """(T, len(row_indices)), as positions in ``classes``."""
    logits: Device
    """(T, m, len(row_indices)), held out."""
    backend: Backend
    """Of ``logits``."""
    row_indices: Host
    weights: Host
    """Of those rows, in the estimates."""
    holdout: Holdout
    has_estimates: bool
    """False if too many of the rows could not be held out as the user asked."""
    classes: Host
    """The positions among each target's classes of those that have weight."""
    solver: str
    means: Host
    """Of the columns, without any excluded outliers."""

    def select(self, positions: Host) -> "Fit":
        """Return the fit of some of its targets."""
        arrays = (array[positions] for array in self[:7])
        paths = [self.paths[i] for i in positions]
        logits = self.logits[self.backend.to_device(positions)]
        return Fit._make([*arrays, paths, self.labels[positions], logits, *self[10:]])

    def build_loss(self, backend: Backend, dtype: np.dtype[Any]) -> Loss:
        weights = self.weights if self.weights.any() else np.ones(len(self.weights))
        return build_loss(backend, self.labels, weights, self.priors, dtype)

    def compute_row_losses(self) -> Host:
        loss = self.build_loss(self.backend, self.logits.dtype)
        losses = loss.compute_row_losses(loss.place(self.logits))
        return np.asarray(np.minimum(loss.backend.to_host(losses), MAX_LOSS))


def export_fit(data: Dataset, ridge: RidgeFit, model: Model) -> Fit:
    problem = ridge.problem
    design = ridge.problem.design
    holdout = ridge.holdout
    k = ridge.targets.class_count
    row_indices = ridge.rows.index
    weights = ridge.rows.weights
    labels = ridge.labels
    logits = model.logits
    if ridge.sample_weights is None:  # excluded outliers count in the estimates
        row_indices, weights = design.rows.index, data.given_weights / design.mean_weight
        labels, logits = ridge.targets.labels, _expand_logits(ridge, model)
    weights = holdout.mask_untestable(labels[0], weights)
    has_estimates = (
        holdout.testable.any() and problem.prior[problem.confined].sum() <= NEGLIGIBLE_FRACTION
    )
    if has_estimates and problem.confined.any():
        weights = weights * ~problem.confined.take(labels[0])
    coefficients, intercepts = unscale_coefficients(
        design, center_outputs(model.coefficients), model.intercepts
    )
    if design.columns is not None:
        selected, coefficients = coefficients, np.zeros((*intercepts.shape, data.source.shape[1]))
        coefficients[:, :, design.columns] = selected
    means = data.statistics.columns.mean if design.columns is not None else design.scaling.center
    return Fit(
        indices=ridge.targets.indices,
        coefficients=coefficients,
        intercepts=intercepts,
        penalties=np.array([selection.penalty for selection in ridge.selections]),
        scales=model.scales,
        logistic_weights=model.logistic_weights,
        priors=ridge.targets.priors,
        paths=[selection.path for selection in ridge.selections],
        labels=labels,
        logits=logits,
        backend=ridge.loss.backend,
        row_indices=row_indices,
        weights=weights,
        holdout=holdout,
        has_estimates=bool(has_estimates and weights.any()),
        classes=data.classes if data.indicators is None else np.arange(k),
        solver=design.solver,
        means=means,
    )


def unscale_coefficients(design: Design, coefficients: Host, intercepts: Host) -> tuple[Host, Host]:
    """Fold the columns' centers and scales into a model whose last axis is the columns."""
    coefficients = coefficients * design.scaling.scale
    return coefficients, intercepts - np.einsum("...p,p->...", coefficients, design.scaling.center)


def _expand_logits(ridge: RidgeFit, model: Model) -> Device:
    """A duplicate gets its distinct row's logits, and a zero-weight row the final model's."""
    design, runtime, loss = ridge.problem.design, ridge.context.runtime, ridge.loss
    if (inverse := design.duplicates.inverse) is None:
        return model.logits
    xp, logits = loss.backend.xp, model.logits.take(loss.backend.to_device(inverse.clip(0)), axis=2)
    if len(unfitted := np.flatnonzero(inverse < 0)):
        stacked = model.coefficients.reshape(-1, design.source.shape[1]).astype(logits.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            scores = score_rows(
                design.source,
                design.rows[unfitted],
                ridge.scaler,
                runtime.backend.to_device(stacked),
                runtime,
            )
        scores = loss.place(scores).reshape(*logits.shape[:2], -1) + loss.upload(model.intercepts)
        scores = xp.where(xp.isfinite(scores), xp.clip(scores, -_MAX_LOGIT, _MAX_LOGIT), 0)
        logits[:, :, loss.backend.to_device(unfitted)] = scores
    return logits
