"""Minimize a penalized log-loss by L-BFGS, in coordinates that whiten its Hessian."""

import numpy as np

from preval._fit.candidates.logistic.objective import CachedRows, LogLoss, compute_logits
from preval._fit.candidates.logistic.preconditioner import Preconditioner
from preval._fit.context import RidgeFit
from preval._fit.losses import center_outputs, compute_curvatures
from preval._optimize.lbfgs import minimize_lbfgs
from preval._sources.sizing import compute_block_length
from preval._utils.arrays import split_range
from preval._utils.types import Device, Host

# A fit stops at this fraction of the loss that the coefficients' variance costs anyway. The bounds
# are fractions of the whole loss.
_TOLERANCE, _MIN_TOLERANCE, _MAX_TOLERANCE = 0.004, 5e-5, 1e-3
_MAX_PASSES = 60
_INTERCEPT_DEVIATION = 10.0  # a weak prior keeps it finite for a class that a fold lacks


def get_degrees_of_freedom(ridge: RidgeFit) -> float:
    """Calibration restores one that a large λ shrinks away."""
    assert ridge.inverse is not None
    return max(ridge.inverse.degrees_of_freedom, 1.0)


def estimate_variance_loss(ridge: RidgeFit) -> float:
    """Return about the loss that the variance of a logistic model's coefficients adds."""
    k = ridge.targets.class_count
    return float(get_degrees_of_freedom(ridge) * (k - 1) / (2 * ridge.holdout.size))


class LogisticOptimizer:
    def __init__(self, ridge: RidgeFit, rows: CachedRows, logits: Device, losses: Host) -> None:
        """``logits`` and their mean ``losses`` are those of the current model."""
        self._ridge, self._rows, self._backend = ridge, rows, ridge.context.runtime.backend
        self._preconditioner, self.losses = Preconditioner(ridge, rows), losses.copy()
        curvatures = compute_curvatures(ridge.loss.backend, logits.copy())
        self._preconditioner.update(np.arange(len(losses)), curvatures)
        base = ridge.loss.base_logits
        means = np.zeros((*base.shape, ridge.coefficients.shape[2] + 1), ridge.scaler.dtype)
        means[:, :, -1] = center_outputs(base)
        self.prior_means = self._backend.to_device(means)

    def update_curvatures(self, targets: Host, models: Device, losses: Host) -> None:
        """Take them from ``models``, which have these ``losses``.

        A model that is far more confident than ridge's has far flatter directions. The optimizer
        would stop before it had moved along them.
        """
        ridge = self._ridge
        count, m, width = models.shape
        runtime, curvatures = ridge.context.runtime, np.zeros((count, len(ridge.rows)))
        length = compute_block_length(runtime, ridge.problem.design.source, width, count * m, False)
        for X, rows in self._rows.blocks:
            members = np.flatnonzero(rows.weights)
            for span in split_range(len(members), length):
                Z = ridge.scaler.apply(X[self._backend.to_device(members[span])])
                logits = compute_logits(ridge.scaler, models, Z).reshape(count, m, -1)
                positions = ridge.find_positions(rows.index.take(members[span]))
                curvatures[:, positions] = compute_curvatures(self._backend, logits)
        self._preconditioner.update(targets, curvatures)
        self.losses[targets] = losses

    def evaluate(self, objective: LogLoss, targets: Host, models: Device) -> tuple[Device, Device]:
        """Return the summed losses and their gradients, without the prior."""
        xp = self._backend.xp
        losses, gradients = xp.zeros(len(models)), xp.zeros(models.shape, models.dtype)
        objective.add_to(models, targets, losses, gradients)
        return losses, gradients

    def minimize(
        self,
        objectives: list[LogLoss],
        fraction: float,
        targets: Host,
        starts: Device,
        precisions: Host,
        max_passes: int | None = None,
        tolerance_factors: Host | float = 1.0,
    ) -> tuple[Device, Host]:
        """Fit each target to each objective, which covers this ``fraction`` of the weight.

        ``starts`` is (objectives, targets, m, p + 1), and ``precisions`` is (targets, p). Return
        the models, and each target's training losses summed over the objectives, per unit weight.
        """
        ridge = self._ridge
        backend = self._backend
        fold_count, count, *shape = starts.shape
        total = len(ridge.problem.design.distinct)
        # A steep coefficient whose threshold is not at the mean needs an intercept to match.
        variances = ridge.loss.logit_factor * _INTERCEPT_DEVIATION**2 + 1 / precisions.min(axis=1)
        precisions = np.column_stack([precisions, 1 / variances]) * (total / ridge.holdout.size)
        whiten = self._preconditioner.factorize(targets, fraction, precisions)
        # Problem i fits targets[positions[i]] to objective i // count.
        positions, starts = np.tile(np.arange(count), fold_count), starts.reshape(-1, *shape)
        means = self.prior_means[backend.to_device(targets[positions])]
        precisions = backend.to_device(precisions.astype(starts.dtype)[positions, None])

        def apply_steps(steps: Device, problems: Host) -> tuple[Device, Device, Device]:
            """Return the models, their priors' terms, and those terms' gradients."""
            own = slice(None) if len(problems) == len(positions) else backend.to_device(problems)
            models = starts[own] + whiten(steps.reshape(-1, *shape), positions[problems], True)
            deviations = models - means[own]
            gradients = deviations * precisions[own]
            return (
                models,
                (gradients * deviations).sum(axis=(1, 2), dtype=np.float64) / 2,
                gradients,
            )

        def evaluate(steps: Device, problems: Host) -> tuple[Device, Device]:
            models, values, gradients = apply_steps(steps, problems)
            bounds = np.searchsorted(problems, np.arange(fold_count + 1) * count).tolist()
            for objective, start, stop in zip(objectives, bounds, bounds[1:], strict=False):
                if start < stop:
                    own, own_targets = slice(start, stop), targets[positions[problems[start:stop]]]
                    objective.add_to(models[own], own_targets, values[own], gradients[own])
            return values, whiten(gradients, positions[problems], False).reshape(steps.shape)

        losses, variance_loss = self.losses[targets], estimate_variance_loss(ridge)
        tolerances = np.clip(
            _TOLERANCE * variance_loss, _MIN_TOLERANCE * losses, _MAX_TOLERANCE * losses
        )
        tolerances = (tolerances * tolerance_factors * total / fold_count)[positions]
        zeros = backend.xp.zeros((len(positions), shape[0] * shape[1]), starts.dtype)
        steps, minima = minimize_lbfgs(
            backend, evaluate, zeros, tolerances, max_passes or _MAX_PASSES
        )
        models, prior_terms, _ = apply_steps(steps, np.arange(len(positions)))
        training_losses = (
            (minima - backend.to_host(prior_terms)).reshape(fold_count, count).sum(axis=0)
        )
        return models.reshape(fold_count, count, *shape), training_losses / total
