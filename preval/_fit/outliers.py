"""Exclude outlier rows, unless held-out loss shows that they are worth learning from."""

from collections.abc import Callable, Iterator

import numpy as np

from preval._fit.calibration import fit_calibration
from preval._fit.comparison import compare_candidates
from preval._fit.export import Fit
from preval._fit.losses import center_outputs
from preval._fit.targets import TargetSet
from preval._inputs.options import Options
from preval._problem.dataset import Dataset
from preval._problem.outliers import mark_outliers, measure_rows
from preval._problem.preparation import prepare_problem
from preval._problem.problem import Problem
from preval._runtime.runtime import Runtime
from preval._utils.types import Host
from preval.backend import get_backend

_MIN_OUTLIER_LOSS = 0.005  # of the loss: a smaller possible gain is not worth a second fit
_MIN_GAIN = 0.02  # new data may hold no accidental outliers, so a near tie excludes them
_MAX_ACCIDENTAL_OUTLIERS = 5  # more are a tail of the distribution, which new data has too
_MAX_EXCESS_LOSS = 2.0  # nats over the base rate's, on an accidental outlier


def fit_with_outliers(
    fit_problem: Callable[[Dataset, Problem, Host], Iterator[Fit]],
    data: Dataset,
    targets: TargetSet,
    options: Options,
    runtime: Runtime,
) -> Iterator[Fit]:
    """Yield each target's fit without its outliers, and then any better fit with them."""
    problem, count = prepare_problem(data, options.standardize), len(targets)
    inlier_losses, has_tail = np.full(count, np.nan), np.zeros(count, bool)
    shrinkage_warnings: dict[int, Host] = {}
    for is_outlier, indices in _group_by_outliers(data, problem, targets, runtime):
        if is_outlier is None:
            yield from fit_problem(data, problem, indices)
            continue
        inliers = data.reweight(data.weights * ~is_outlier, runtime)
        for fit in fit_problem(inliers, prepare_problem(inliers, options.standardize), indices):
            losses = _compute_weighted_losses(fit, is_capped=True)
            outlier_losses = losses[:, is_outlier[fit.row_indices]].sum(axis=1)
            is_affected = outlier_losses > _MIN_OUTLIER_LOSS * losses.sum(axis=1)
            has_tail[fit.indices] = is_tail = is_outlier_tail(is_outlier) and fit.has_estimates
            if is_tail:
                fit, is_shrunk = _shrink_if_overconfident(fit, is_affected)
                shrinkage_warnings |= dict.fromkeys(fit.indices[is_shrunk], is_outlier)
                losses = _compute_weighted_losses(fit, is_capped=False)
            inlier_losses[fit.indices] = np.where(is_affected, losses.sum(axis=1), np.nan)
            yield fit
    indices = np.flatnonzero(np.isfinite(inlier_losses))
    for fit in fit_problem(data, problem, indices) if len(indices) else ():
        references = inlier_losses[fit.indices]
        gains = references - _compute_weighted_losses(fit, ~has_tail[fit.indices]).sum(axis=1)
        is_better = compare_candidates(references, gains, _MIN_GAIN * ~has_tail[fit.indices])
        if len(better := np.flatnonzero(is_better)):
            for index in fit.indices[better]:
                shrinkage_warnings.pop(index, None)
            yield fit.select(better)
    for is_outlier in shrinkage_warnings.values():
        runtime.progress.defer_warning("outliers", _describe_shrinkage(np.flatnonzero(is_outlier)))


def _group_by_outliers(
    data: Dataset, problem: Problem, targets: TargetSet, runtime: Runtime
) -> list[tuple[Host | None, Host]]:
    """Return each mask of outliers, and the targets that have it. Most have the same one."""
    design, squared_norms = problem.design, measure_rows(problem, data.imputation, runtime)
    # Classes only raise the threshold, so one test without them usually clears all the targets.
    if squared_norms is None or (
        len(targets) > 1 and mark_outliers(design, squared_norms, 0 * problem.labels) is None
    ):
        return [(None, np.arange(len(targets)))]
    groups: dict[bytes, tuple[Host | None, list[int]]] = {}
    for index in range(len(targets)):
        mask = mark_outliers(design, squared_norms, targets.get_target_labels(index))
        key = b"" if mask is None else np.flatnonzero(mask).tobytes()
        groups.setdefault(key, (mask, []))[1].append(index)
    return [(mask, np.array(indices)) for mask, indices in groups.values()]


def is_outlier_tail(is_outlier: Host | None) -> bool:
    return is_outlier is not None and is_outlier.sum() > _MAX_ACCIDENTAL_OUTLIERS


def _compute_weighted_losses(fit: Fit, is_capped: Host | bool) -> Host:
    """Return (T, rows), which sum to each target's held-out loss.

    A model that ignores outliers can be wrong about them by any amount. The cap keeps that from
    outweighing its gain on all the other rows.
    """
    caps = np.take_along_axis(_MAX_EXCESS_LOSS - np.log(fit.priors), fit.labels, axis=1)
    losses = np.fmin(fit.compute_row_losses(), np.where(np.c_[is_capped], caps, np.inf))
    return np.asarray(losses * fit.weights / (fit.weights.sum() or 1.0))


def _shrink_if_overconfident(fit: Fit, is_affected: Host) -> tuple[Fit, Host]:
    """Calibrate again with the outliers, where they raise the loss above the base rate's.

    A linear model is confident on every outlier, so only smaller coefficients lower that loss.
    They keep the ranking of the other rows, which a fit with the outliers loses.
    """
    entropies = -(fit.priors * np.log(fit.priors)).sum(axis=1)
    is_shrunk = is_affected & (_compute_weighted_losses(fit, False).sum(axis=1) > entropies)
    if not is_shrunk.any():
        return fit, is_shrunk
    logits = fit.backend.to_host(fit.logits).astype(float)  # their squares can overflow float32
    loss = fit.build_loss(get_backend("numpy"), logits.dtype)
    scores, intercepts = logits - loss.base_logits[:, :, None], fit.intercepts - loss.base_logits
    scores = center_outputs(scores)
    _, slopes, offsets, _ = fit_calibration(loss, fit.holdout, scores, None, is_final=True)
    slopes = np.where(is_shrunk, slopes, 1)[:, None]
    offsets = np.where(is_shrunk[:, None], offsets, loss.base_logits)
    logits = slopes[:, :, None] * scores + offsets[:, :, None]
    return fit._replace(
        coefficients=slopes[:, :, None] * fit.coefficients,
        intercepts=slopes * intercepts + offsets,
        logits=fit.backend.to_device(logits.astype(fit.logits.dtype)),
    ), is_shrunk


def _describe_shrinkage(row_indices: Host) -> str:
    return (
        f"X has {len(row_indices):,} outlier rows, such as rows {row_indices[:5].tolist()}. They "
        "give a linear model of the other rows a higher held-out log-loss than the base rate, so "
        "its coefficients were scaled down. If those rows hold sentinels or other units, correct "
        "them, or give them a sample_weight of 0."
    )
