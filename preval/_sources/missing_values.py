"""Compute the imputed values of X, and select the columns that get a missing-value indicator."""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.missing_values import MIN_MISSING_COUNT
from preval._runtime.runtime import Runtime
from preval._sources.blocks import ColumnBlock, RowBlock, Rows, Source
from preval._sources.imputed import BlockImputer, Imputation, create_imputed_source
from preval._sources.sizing import compute_scan_length, is_read_by_rows
from preval._sources.statistics import DataStatistics, compute_statistics
from preval._utils.arrays import is_sparse
from preval._utils.types import Host
from preval.backend import GapSummary

_MIN_FREQUENT_FRACTION = 0.01  # of the total weight
# This many indicators add too little time and noise to need a test.
_MAX_UNTESTED_INDICATORS = 16
_SIGNIFICANCE = 0.01  # family-wise, for values missing completely at random
_MIN_JOINT_Z_SCORE = 4
_MEAN_RELATIVE_ERROR = 1e-11  # from rounding in the summation


class _MissingStatistics(NamedTuple):
    fill_values: Host
    missing_weights: Host
    """(k, p): the weight of each class's rows with a missing value in each column."""


def fit_imputation(source: Source, rows: Rows, k: int, runtime: Runtime) -> Imputation:
    """Read X once. ``rows`` must be all the rows, with their labels."""
    assert rows.labels is not None
    fill_values, missing_weights = _compute_missing_statistics(source, rows, k, runtime)
    class_weights = np.bincount(rows.labels, rows.weights, k)
    has_indicator = _select_indicators(
        missing_weights / class_weights.sum(), class_weights / class_weights.sum(), rows.weights
    )
    return Imputation(
        source,
        fill_values,
        np.flatnonzero(has_indicator),
        np.flatnonzero(missing_weights.any(axis=0)),
    )


def update_imputation(imputation: Imputation, weights: Host, runtime: Runtime) -> Imputation:
    """Recompute the column means under new ``weights``, keeping the indicator columns."""
    rows = Rows(np.arange(len(weights)), weights, np.zeros(len(weights), np.int32))
    statistics = _compute_missing_statistics(imputation.source, rows, 1, runtime)
    return imputation._replace(fill_values=statistics.fill_values)


def impute_with_statistics(
    imputation: Imputation, weights: Host, runtime: Runtime
) -> tuple[Source, DataStatistics]:
    source = create_imputed_source(imputation, runtime)
    statistics = compute_statistics(source, weights, runtime)
    # A constant column's mean has rounding errors, which must not be scaled up as variance.
    mean, variance = (moment[: len(imputation.fill_values)] for moment in statistics.columns[:2])
    is_varying = np.sqrt(variance) > _MEAN_RELATIVE_ERROR * np.abs(mean)
    variance[imputation.incomplete_columns] *= is_varying[imputation.incomplete_columns]
    return source, statistics


def _select_indicators(missing_fractions: Host, prior: Host, weights: Host) -> Host:
    """Return the mask of the columns that get a missing-value indicator.

    An indicator for each of many columns would double the feature count and the noise. In that case
    missingness must depend on the label: either per column, so significantly that no hold-out would
    change the selection, or jointly, which avoids selection bias.
    """
    missing_rate = missing_fractions.sum(axis=0)
    minority = np.minimum(missing_rate, 1 - missing_rate)
    has_min_count = minority * np.count_nonzero(weights) > MIN_MISSING_COUNT - 0.5
    is_frequent = has_min_count & (minority >= _MIN_FREQUENT_FRACTION)
    has_few_columns = np.count_nonzero(is_frequent) <= _MAX_UNTESTED_INDICATORS
    is_tested = has_min_count & ~is_frequent if has_few_columns else has_min_count
    if not is_tested.any():
        return np.asarray(is_frequent)
    from scipy.special import chdtri  # which most fits need not import

    effective_size = 1 / ((weights / weights.sum()) ** 2).sum()
    degrees_of_freedom = max(len(prior) - 1, 1)
    second_moments = np.einsum("k,kp->p", 1 / prior, missing_fractions * missing_fractions)
    between_variance = second_moments - missing_rate * missing_rate
    total_variance = np.maximum(missing_rate * (1 - missing_rate), 1e-300)
    pearson = effective_size * between_variance * is_tested / total_variance
    # Pearson's statistic is heavy-tailed for small counts, so a G-test confirms the candidates.
    critical_value = chdtri(degrees_of_freedom, _SIGNIFICANCE / int(is_tested.sum()))
    candidates = np.flatnonzero(pearson > critical_value)
    class_rates = (missing_fractions[:, candidates] / prior[:, None]).clip(1e-12, 1 - 1e-12)
    pooled_rates = missing_rate[candidates]
    divergences = class_rates * np.log(class_rates / pooled_rates)
    divergences += (1 - class_rates) * np.log((1 - class_rates) / (1 - pooled_rates))
    g_statistics = 2 * effective_size * np.einsum("k,kp->p", prior, divergences)
    is_significant = np.zeros(len(pearson), bool)
    is_significant[candidates] = g_statistics > critical_value
    is_remaining = is_frequent & ~is_significant
    joint_statistic = (pearson * is_remaining).sum() * (1 - 1 / effective_size)
    expected = degrees_of_freedom * np.count_nonzero(is_remaining)
    joint_critical_value = expected + _MIN_JOINT_Z_SCORE * np.sqrt(2 * expected)
    are_jointly_significant = joint_statistic > joint_critical_value
    return np.asarray(is_significant | is_frequent & (has_few_columns or are_jointly_significant))


def _compute_missing_statistics(
    source: Source, rows: Rows, k: int, runtime: Runtime
) -> _MissingStatistics:
    runtime.progress.set_stage("missing values")
    imputer, length = BlockImputer.from_runtime(runtime), compute_scan_length(runtime, source)
    if is_read_by_rows(source):
        row_task = partial(_summarize_rows, imputer, k)
        summary = source.reduce_rows(row_task, _merge_rows, rows, length)
    else:
        column_task = partial(_summarize_columns, imputer, k, rows)
        summary = source.reduce_columns(column_task, _merge_columns, rows.index, length)
    with np.errstate(all="ignore"):
        mean = summary.sums / (rows.weights.sum() - summary.lacking.sum(axis=0))
    # An entirely missing column is imputed with 0. compute_statistics rejects infinities.
    return _MissingStatistics(np.where(np.isfinite(mean), mean, 0.0), summary.lacking)


def _summarize_rows(imputer: BlockImputer, k: int, blocks: Iterable[RowBlock]) -> GapSummary:
    return reduce(_merge_rows, (_summarize_block(imputer, X, rows, k) for X, rows in blocks))


def _summarize_columns(
    imputer: BlockImputer, k: int, rows: Rows, blocks: Iterable[ColumnBlock]
) -> GapSummary:
    return _merge_columns(*(_summarize_block(imputer, X, rows, k) for X, _ in blocks))


@np.errstate(all="ignore")
def _merge_rows(left: GapSummary, right: GapSummary) -> GapSummary:
    return GapSummary(left.sums + right.sums, left.lacking + right.lacking)


def _merge_columns(*parts: GapSummary) -> GapSummary:
    if len(parts) == 1:
        return parts[0]
    return GapSummary(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))


@np.errstate(all="ignore")
def _summarize_block(imputer: BlockImputer, X: Any, rows: Rows, k: int) -> GapSummary:
    assert rows.labels is not None
    if not is_sparse(X):
        backend = imputer.get_block_backend(X)
        return backend.summarize_gaps(backend.load(X), rows.weights, rows.labels, k)
    entries, p = X.tocoo(), X.shape[1]
    weights, is_missing = rows.weights.take(entries.row), np.isnan(entries.data)
    sums = np.bincount(entries.col, np.where(is_missing, 0, weights * entries.data), p)
    flat_indices = rows.labels.take(entries.row[is_missing]) * np.intp(p) + entries.col[is_missing]
    return GapSummary(sums, np.bincount(flat_indices, weights[is_missing], k * p).reshape(k, p))
