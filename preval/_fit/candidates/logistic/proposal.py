"""Cross-fit logistic regression on two folds, and then fit it to all the rows."""

import numpy as np

from preval._fit.candidates.logistic.objective import (
    CachedRows,
    bind_folds,
    bind_source,
    cache_rows,
    cross_predict,
)
from preval._fit.candidates.logistic.optimizer import LogisticOptimizer
from preval._fit.candidates.logistic.priors import FoldFits, fit_folds
from preval._fit.candidates.logistic.score_test import screen_targets
from preval._fit.context import Candidate, Model, RidgeFit
from preval._fit.folds import split_folds
from preval._fit.losses import LOSS_FLOOR
from preval._fit.plan import fits_in_memory
from preval._fit.ridge import is_refinable
from preval._fit.stacking import select_targets
from preval._utils.types import Device, Host

_MAX_STREAMED_PASSES = 5
_MAX_HOLDOUT_BIAS = 0.095  # of the loss
_FOUR_FOLD_PASSES = 6  # the first few steps absorb most of the new rows


def propose_logistic_regression(ridge: RidgeFit, model: Model) -> Candidate | None:
    _, runtime, plan = ridge.context
    if ridge.inverse is None or not is_refinable(ridge.problem, ridge.holdout, ridge.context):
        return None
    losses = ridge.loss.compute_mean_losses(model.logits) + LOSS_FLOOR
    if not len(positions := screen_targets(ridge, model, losses)):
        return None
    if not fits_in_memory(ridge.problem, runtime.memory, plan.dtype, refines=True):
        runtime.progress.defer_warning(
            "refinement",
            "Too little memory is available for logistic refinement, which would usually lower the "
            "log-loss. Raise max_memory or free memory, or set refine=False.",
        )
        return None
    logits = select_targets(ridge.loss, model.logits, positions)
    ridge, losses = ridge.select(positions), losses[positions]
    rows = cache_rows(ridge, losses)
    folds = split_folds(ridge, rows.weights, 2)
    objectives = bind_folds(ridge, rows, folds)
    with runtime.progress.report_stage("refinement"):
        optimizer = LogisticOptimizer(ridge, rows, ridge.loss.place(logits), losses)
        fits = fit_folds(ridge, model, positions, rows, objectives, optimizer)
    logits = cross_predict(ridge, fits.models, 1 - folds.indices)

    def fit_all_rows(targets: Host, weights: Host) -> tuple[Host, Host]:
        """Errors matter less in a model that has a small stacking weight."""
        start = fits.models[:, runtime.backend.to_device(targets)].mean(axis=0, keepdims=True)
        objective, passes = objectives[0].join(objectives[1]), None
        if rows.fraction < 1:
            objective, passes = bind_source(ridge), _MAX_STREAMED_PASSES
        models, _ = optimizer.minimize(
            [objective], 1, targets, start, fits.precisions[targets], passes, weights**-2
        )
        if rows.fraction == 1:  # otherwise the sample's size is what limits the folds' fits
            biased = targets[_has_holdout_bias(ridge, fits, logits, targets, weights)]
            if len(biased):
                objectives.clear()
                improved = _predict_four_folds(ridge, rows, optimizer, fits, biased)
                logits[runtime.backend.to_device(biased)] = improved
        final = runtime.backend.to_host(models[0])
        return final[:, :, :-1], final[:, :, -1].astype(float)

    return Candidate(positions, logits, fit_all_rows, 0.5, logistic_weight=1.0)


def _has_holdout_bias(
    ridge: RidgeFit, fits: FoldFits, logits: Device, targets: Host, weights: Host
) -> Host:
    """Return whether the two-fold estimate's bias, times the stacking weight, is significant.

    Variance adds 2v to a fold's loss on new rows and subtracts 2v from its training loss. With all
    the rows it would add v, so the bias is a quarter of the difference.
    """
    held_out = ridge.loss.compute_mean_losses(ridge.loss.place(logits))[targets]
    biases = (held_out - fits.training_losses[targets]) / 4
    return np.asarray(weights * biases > _MAX_HOLDOUT_BIAS * (held_out - biases + LOSS_FLOOR))


def _predict_four_folds(
    ridge: RidgeFit, rows: CachedRows, optimizer: LogisticOptimizer, fits: FoldFits, targets: Host
) -> Device:
    """Continue each fold's model on a further quarter of the rows, and score the last quarter."""
    backend, folds = ridge.context.runtime.backend, split_folds(ridge, rows.weights, 4)
    parts = bind_folds(ridge, rows, folds)
    objectives = [parts[i - 1].join(parts[i - 2]).join(parts[i - 3]) for i in range(4)]
    starts = fits.models[:, backend.to_device(targets)][backend.to_device(np.array([1, 0, 1, 0]))]
    models, _ = optimizer.minimize(
        objectives, 3 / 4, targets, starts, fits.precisions[targets], _FOUR_FOLD_PASSES, 8.0
    )
    return cross_predict(ridge, models, folds.indices)
