"""Cross-validate the entire fitting procedure."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from preval._estimators.estimators import PreVal
from preval._inputs.row_order import align_rows
from preval._utils.types import Host
from preval.evidence._evaluation import Evaluation, compute_class_results
from preval.evidence._folds import (
    Folds,
    JackknifeVariance,
    assign_folds,
    fit_folds,
    predict_fold_proba,
    predict_host_proba,
)
from preval.evidence._intervals import Metric, Sampling, compute_interval
from preval.evidence._metrics import Predictions, compute_errors, compute_row_losses
from preval.evidence._provenance import is_fitted_on_other_data
from preval.evidence._segments import GROUPS_ADVICE
from preval.evidence._slope import compute_calibration_slope
from preval.evidence._study import Study

# In the order of ErrorEstimates. AUC and accuracy are less sensitive to the training set.
_EXCESS_VARIANCE_FACTORS = 1.0, 0.6, 0.6, 1.0
_MAX_LOSS_DIFFERENCE = 0.1  # nats; the interval of an overconfident model can be far wider


def evaluate(
    model: PreVal,
    X: Any,
    y: Any,
    groups: Any = None,
    *,
    sample_weight: Any = None,
    folds: int | None = None,
    seed: Any = 0,
) -> Evaluation:
    """Estimate the model's performance on new rows, with 95% confidence intervals.

    Each fold is fitted separately, so λ, the calibration and any feature selection are independent
    of its test rows.

    Parameters
    ----------
    model : PreVal
        Supplies the parameters. It need not be fitted, and is not modified. One that was fitted on
        other data causes a warning, because the report does not describe it.
    X, y, groups, sample_weight
        As for ``PreVal.fit``. Folds never split a group. Without groups, duplicates and
        near-duplicates share a fold, and serially dependent rows form contiguous segments.
    folds : int, optional
        By default 10, or 5 for over 500 rows or groups. Very small classes allow fewer.
    seed : int or numpy.random.Generator, default 0
        Seeds the fold assignment.

    Returns
    -------
    Evaluation
        The ``log_loss``, ``auc``, ``accuracy`` and ``brier``, each with an interval.

    Examples
    --------
    >>> import numpy as np
    >>> from preval import PreVal, evidence
    >>> X = np.random.default_rng(0).normal(size=(200, 20))
    >>> evidence.evaluate(PreVal(), X, X[:, 0] > 0).auc.low > 0.9
    True
    """
    X, y, groups, sample_weight = align_rows(X, y=y, groups=groups, sample_weight=sample_weight)
    study, rng = Study(model, X, y, groups, sample_weight), np.random.default_rng(seed)
    study.split_dependent_rows()
    (rows, weights, units, *_), split = study.observations, assign_folds(study, folds, rng)
    full_model, labels = study.fit_all(), study.labels[rows]
    if is_fitted_on_other_data(model, full_model):
        warnings.warn(
            "model was fitted on other data, or with other weights or groups. evaluate uses only "
            "its parameters, and cross-validates new fits to X and y. To test the fitted model, "
            "call model.score(X, y) or model.predict_proba(X); otherwise pass an unfitted PreVal.",
            stacklevel=2,
        )
    compute_loo_errors = partial(_compute_loo_errors, study, split)
    models, loo_errors = fit_folds([study], split, compute_loo_errors)
    proba = np.empty((len(rows), len(study.classes)))
    base_rates = []
    jackknife = JackknifeVariance(split)
    for fold, (fold_model,) in enumerate(models):
        is_held_out, all_proba = split.indices == fold, predict_fold_proba(study, fold_model, X)
        proba[is_held_out] = all_proba[is_held_out]
        base_rates.append(np.average(all_proba, axis=0, weights=weights * ~is_held_out))
        jackknife.add(compute_row_losses(all_proba, labels))

    pooled_rates = np.array(base_rates) if study.has_mixed_groups else None
    predictions = Predictions(proba, labels, weights, split.indices, pooled_rates).select_rows(
        split.is_tested
    )
    estimates = compute_errors(predictions)
    excess_variance = jackknife.compute_excess_variance(compute_row_losses(proba, labels), weights)
    sampling = Sampling.from_influence(
        units[split.is_tested], predictions.weights, estimates.brier.influence
    )
    auc_sampling = sampling.adjust_for_auc(predictions.labels, predictions.weights)
    # The leave-one-out errors estimate the gain from the full model's additional training rows.
    gains = np.nan_to_num(np.mean(loo_errors, axis=0) - compute_loo_errors(full_model))
    samplings = sampling, auc_sampling, sampling, sampling
    log_loss, auc_error, error_rate, brier = (
        compute_interval(estimate, metric_sampling, 1 + factor * excess_variance, gain)
        for estimate, metric_sampling, factor, gain in zip(
            estimates, samplings, _EXCESS_VARIANCE_FACTORS, gains, strict=True
        )
    )
    _warn_if_order_matters(study, full_model, log_loss)
    row_folds = np.full(study.row_count, -1)
    row_folds[rows] = split.indices
    return Evaluation(
        log_loss=log_loss.within(0, np.inf),
        auc=auc_error.complement().within(0, 1),
        accuracy=error_rate.complement().within(0, 1),
        brier=brier.within(0, 2 if len(study.classes) > 2 and labels.ndim == 1 else 1),
        calibration_slope=compute_calibration_slope(predictions, rng),
        by_class=compute_class_results(predictions, study.classes),
        proba=_average_by_row(proba, rows, full_model, X, study.row_count),
        classes=full_model.classes_,
        folds=row_folds,
        model=full_model,
        _predictions=predictions,
        _untested_count=int((~split.is_tested).sum()),
        _has_segments=study.segments is not None and study.groups is None,
    )


def _warn_if_order_matters(study: Study, model: PreVal, log_loss: Metric) -> None:
    """Warn if holding out segments and holding out rows give materially different losses."""
    if study.segments is None or study.groups is not None:
        return
    min_loss = max(log_loss.low, log_loss.value - _MAX_LOSS_DIFFERENCE)
    if study.segments.is_untestable or model.loo_log_loss_ < min_loss:
        warnings.warn(
            f"{study.segments.describe()} The report holds out contiguous segments: log-loss is "
            f"{log_loss.value:.3f}, against loo_log_loss_={model.loo_log_loss_:.3f} for single "
            f"rows. {GROUPS_ADVICE}",
            stacklevel=3,
        )


def _compute_loo_errors(study: Study, folds: Folds, model: PreVal) -> Host:
    """Return the error values of ``model.loo_proba_``, or NaN if it is subsampled or undefined."""
    if model.loo_rows_ is not None or np.isnan(model.loo_log_loss_):
        return np.full(len(_EXCESS_VARIANCE_FACTORS), np.nan)
    rows, weights, *_ = study.observations
    is_scored = folds.is_tested & (model.loo_weights_[rows] > 0)
    rows, weights = rows[is_scored], weights[is_scored]
    proba = np.nan_to_num(model.loo_proba_[rows], nan=0.5).astype(float)
    predictions = Predictions(proba, study.labels[rows], weights, np.zeros(len(rows), np.intp))
    return np.array([estimate.value for estimate in compute_errors(predictions)])


def _average_by_row(proba: Host, rows: Host, full_model: PreVal, X: Any, row_count: int) -> Host:
    """Average ``proba`` over each row's observations. ``full_model`` predicts zero-weight rows."""
    counts = np.bincount(rows, minlength=row_count)
    if (counts == 1).all():
        return proba
    row_proba = (
        np.empty((row_count, proba.shape[1])) if counts.all() else predict_host_proba(full_model, X)
    )
    sizes = counts[counts > 0]
    row_proba[counts > 0] = np.add.reduceat(proba, sizes.cumsum() - sizes) / sizes[:, None]
    return row_proba
