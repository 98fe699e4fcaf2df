"""Fit each fold, with Gaussian priors whose precisions are estimated by empirical Bayes."""

from typing import NamedTuple

import numpy as np

from preval._fit.candidates.logistic.objective import CachedRows, LogLoss
from preval._fit.candidates.logistic.optimizer import (
    LogisticOptimizer,
    estimate_variance_loss,
    get_degrees_of_freedom,
)
from preval._fit.comparison import compare_candidates
from preval._fit.context import Model, RidgeFit
from preval._fit.losses import LOSS_FLOOR, center_outputs
from preval._ridge.factor import solve_with_factor
from preval._utils.types import Device, Host

# Where variance is under this fraction of the loss, too weak a prior costs little. It then starts
# this many times weaker, which usually saves a refit.
_LOW_VARIANCE, _START_DIVISOR = 0.03, 8
_MAX_REFITS = 4
_MIN_REFIT_GAIN = 0.01  # of the loss
_STRONG_RATIO = 50  # to the others' mean square: far beyond what one Gaussian prior would draw
_STALE_CURVATURE = 0.75  # of the first loss: below this, the first curvatures no longer hold


class FoldFits(NamedTuple):
    models: Device
    """(2, T, m, p + 1)."""
    precisions: Host
    """(T, p), for any further fit."""
    training_losses: Host


def fit_folds(
    ridge: RidgeFit,
    model: Model,
    positions: Host,
    rows: CachedRows,
    objectives: list[LogLoss],
    optimizer: LogisticOptimizer,
) -> FoldFits:
    """Start from the prior that suits the ridge coefficients. Weaken it while they outgrow it.

    ``positions`` are those of the ridge fit's targets in ``model``.
    """
    backend = ridge.context.runtime.backend
    slopes = model.score_slopes[positions]
    losses = optimizer.losses.copy()
    has_low_variance = (estimate_variance_loss(ridge) < _LOW_VARIANCE * losses)[:, None]
    precisions = _estimate_precisions(ridge, ridge.coefficients * slopes[:, None, None])
    precisions /= np.where(has_low_variance, _START_DIVISOR, 1)
    # Where classes mask each other, the coefficients reach their size only with class mixing.
    precisions = np.minimum(precisions, _estimate_precisions(ridge, model.coefficients[positions]))
    models = _fit_ridge_starts(ridge, objectives, optimizer, slopes, model.intercepts[positions])
    best = FoldFits(models.copy(), precisions.copy(), np.zeros(len(slopes)))
    active, best_losses = np.arange(len(slopes)), np.full(len(slopes), np.inf)
    for refit in range(_MAX_REFITS + 1):
        # A sample is weighted up to all the rows, so its prior must be too.
        models, training_losses = optimizer.minimize(
            objectives, 1 / 2, active, models, precisions / rows.fraction
        )
        means = (models[0] + models[1]) / 2
        estimated = _estimate_precisions(ridge, backend.to_host(means)[:, :, :-1])
        is_settled, held_out = (estimated > precisions / 2).all(axis=1), np.zeros(len(active))
        if refit or not is_settled.all():
            sums = [optimizer.evaluate(objectives[i], active, models[1 - i])[0] for i in range(2)]
            held_out = backend.to_host(sums[0] + sums[1]) / len(ridge.problem.design.distinct)
        gains = best_losses[active] - held_out
        improved = np.flatnonzero((gains > 0) | (refit == 0))
        targets = active[improved]
        best.models[:, backend.to_device(targets)] = models[:, backend.to_device(improved)]
        # With few rows the optimizer stops before the coefficients have grown, so that the
        # estimated precisions are too high.
        next_precisions = np.where(has_low_variance[active], estimated, precisions)
        best.precisions[targets] = next_precisions[improved]
        best.training_losses[targets] = training_losses[improved]
        best_losses[targets] = held_out[improved]
        kept = np.flatnonzero(~is_settled & compare_candidates(held_out, gains, _MIN_REFIT_GAIN))
        if not len(kept) or refit == _MAX_REFITS:
            break
        if len(stale := kept[held_out[kept] < _STALE_CURVATURE * losses[active[kept]]]):
            new_losses = held_out[stale] + LOSS_FLOOR
            optimizer.update_curvatures(active[stale], means[backend.to_device(stale)], new_losses)
        # The coefficients grow as the prior weakens, so extrapolate the precisions.
        precisions = np.minimum(estimated**2 / precisions, estimated)[kept]
        active, models = active[kept], models[:, backend.to_device(kept)]
    return best


def _estimate_precisions(ridge: RidgeFit, coefficients: Host) -> Host:
    """Return (T, p) precisions under which the (T, m, p) coefficients are likely.

    The columns share one prior, except any whose coefficients are far larger than the others'.
    """
    design, k = ridge.problem.design, ridge.targets.class_count
    coefficients = center_outputs(coefficients)
    factors, p = ridge.penalty.get_factors(design.scaling), design.varying_columns
    squares = np.maximum(np.einsum("tmp,tmp->tp", coefficients, coefficients) * factors, 1e-12)
    largest, freedom = np.sort(squares)[:, ::-1][:, : p // 4], get_degrees_of_freedom(ridge)
    remainders = squares.sum(axis=1, keepdims=True) - largest.cumsum(axis=1)
    is_outlier = largest * (p - 1 - np.arange(p // 4)) > _STRONG_RATIO * remainders
    is_strong = squares >= largest.min(axis=1, keepdims=True, where=is_outlier, initial=np.inf)
    shared = squares.sum(axis=1, keepdims=True, where=~is_strong)
    shared /= np.maximum(freedom - is_strong.sum(axis=1, keepdims=True), freedom / 2)
    return np.asarray(factors / np.where(is_strong, squares, shared) * ((k - 1) / 2))


def _fit_ridge_starts(
    ridge: RidgeFit,
    objectives: list[LogLoss],
    optimizer: LogisticOptimizer,
    slopes: Host,
    intercepts: Host,
) -> Device:
    """Return ridge fits to each fold's labels, through the Gram matrix of all the rows.

    A start that had seen the other fold's labels would leak them, since the optimizer stops early.
    """
    assert ridge.inverse is not None
    backend, U, base = ridge.context.runtime.backend, ridge.inverse.U, optimizer.prior_means
    starts = backend.xp.stack([base, base])
    if U.ndim == 1:  # with no Gram matrix, they would cost as much as the passes that they save
        return starts
    for fold, objective in enumerate(objectives):
        starts[fold] = optimizer.evaluate(objective, np.arange(len(base)), base)[1]
    starts *= backend.to_device((-2 * slopes).astype(U.dtype)[:, None, None])
    products = backend.xp.ascontiguousarray(starts[..., :-1]).reshape(-1, len(U))
    solved = solve_with_factor(backend, products, U)
    starts[..., :-1] = solved.reshape(*starts.shape[:-1], -1)
    starts[..., -1] = backend.to_device(center_outputs(intercepts).astype(U.dtype))
    return starts
