"""Conformal prediction sets, from quantiles of the held-out probabilities of the true class."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from preval._estimators import predict
from preval._utils.types import Device, Host

# The miscoverage rates at which a model stores thresholds. Other rates are interpolated.
_MISCOVERAGE_RATES = (
    np.concatenate([[1, 2, 5], np.arange(10, 200, 10), np.arange(200, 1001, 50)]) / 1000
)
_MIN_COVERAGE, _MAX_COVERAGE = 0.01, 1 - _MISCOVERAGE_RATES[0]
_MAX_SELECTION_BIAS = 0.01  # the optimism from selecting λ on the same few dozen rows
_MIN_THRESHOLD = -35.0  # includes every class except zero-weight ones


class SetThresholds(NamedTuple):
    log_proba: Host
    """The minimum for inclusion: one value for each class, or one for all."""
    coverage: float


def compute_threshold_table(proba: Host, labels: Host, weights: Host) -> Host:
    """Return (k + 1, rates) minimum log-probabilities for inclusion: per class, then marginal.

    Classes that have too few rows for a miscoverage rate use a pooled threshold.
    """
    k, rows = proba.shape[1], np.flatnonzero(weights)
    if labels.ndim == 1:
        classes = labels[rows]
    else:
        indices, classes = np.nonzero((labels[rows] > 0) & np.isfinite(proba[rows]))
        rows = rows[indices]
    log_proba = np.log(proba[rows, classes].clip(np.exp(_MIN_THRESHOLD + 1)), dtype=np.float64)
    order = np.argsort(log_proba)
    log_proba, classes = log_proba[order], classes[order]
    weights = weights[rows[order]].astype(float)
    ends = np.bincount(classes, minlength=k).cumsum()
    subsets = [*np.split(np.argsort(classes, kind="stable"), ends[:-1]), np.arange(len(classes))]
    thresholds = np.array([_compute_quantiles(log_proba[i], weights[i]) for i in subsets])
    for level, has_too_few_rows in enumerate((thresholds[:k] == _MIN_THRESHOLD).T):
        if has_too_few_rows.any():
            is_pooled = has_too_few_rows.take(classes)
            pooled_thresholds = _compute_quantiles(log_proba[is_pooled], weights[is_pooled])
            thresholds[:k][has_too_few_rows, level] = pooled_thresholds[level]
    # A higher coverage never drops a class.
    return np.asarray(np.minimum.accumulate(thresholds[:, ::-1], axis=1)[:, ::-1], np.float32)


def interpolate_thresholds(thresholds: Host, coverage: Any, per_class: Any) -> SetThresholds:
    if not (isinstance(coverage, Real) and _MIN_COVERAGE <= float(coverage) <= _MAX_COVERAGE):
        raise ValueError(
            f"coverage must be from {_MIN_COVERAGE} to {_MAX_COVERAGE}, not {coverage!r}."
        )
    if not isinstance(per_class, bool | np.bool_):
        raise ValueError(f"per_class must be True or False, not {per_class!r}.")
    rate_indices = np.arange(len(_MISCOVERAGE_RATES))
    position = round(float(np.interp(1 - float(coverage), _MISCOVERAGE_RATES, rate_indices)), 6)
    index, fraction = int(position), position % 1
    selected = thresholds[:-1] if per_class else thresholds[-1:]
    log_proba = selected[:, index] * (1 - fraction) + selected[:, index + 1] * fraction
    return SetThresholds(log_proba.astype(float), float(coverage))


def predict_class_sets(thresholds: SetThresholds, xp: Any, logits: Device) -> Device:
    """Return (k, n) sets. An implausible one gets the most probable classes, up to the coverage.

    A set is implausible if it is empty, or if neither it nor any class has a probability of 0.5.
    """
    log_proba = predict.log_softmax(xp, logits)
    sets = log_proba >= xp.asarray(thresholds.log_proba)[:, None]
    proba = xp.exp(log_proba, out=log_proba)
    mass = (proba * sets).sum(axis=0)
    min_mass = min(thresholds.coverage, 0.5)
    is_implausible = (mass == 0) + (xp.maximum(mass, proba.max(axis=0)) < min_mass)
    proba = proba.T[is_implausible]
    ascending = xp.sort(proba)
    is_excluded = ascending.cumsum(axis=1) <= 1 - thresholds.coverage
    cutoff = xp.where(is_excluded, 1.0, ascending).min(axis=1)
    sets.T[is_implausible] += proba >= cutoff[:, None]
    return sets


def predict_label_sets(thresholds: SetThresholds, xp: Any, logits: Device) -> Device:
    log_proba = predict.MULTILABEL_LINKS[predict.log_softmax](xp, logits)
    return log_proba >= xp.asarray(thresholds.log_proba)[:, None]


def _compute_quantiles(values: Host, weights: Host) -> Host:
    """A test value is below the i-th of m sorted ``values`` with probability i/(m + 1)."""
    if not len(values):
        return np.full(len(_MISCOVERAGE_RATES), _MIN_THRESHOLD)
    fractions = weights / weights.sum()
    test_weight = (fractions**2).sum()
    rates = (fractions.cumsum() + (test_weight - fractions) / 2) / (1 + test_weight)
    rates += min(test_weight / 3, _MAX_SELECTION_BIAS)
    return np.where(
        test_weight / (1 + test_weight) > _MISCOVERAGE_RATES * (1 + 1e-9),
        _MIN_THRESHOLD,
        np.interp(_MISCOVERAGE_RATES, rates, values),
    )
