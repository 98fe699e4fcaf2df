"""Find outlier rows, such as those in different units or with sentinels like −999.

A few of them would dominate the variances and the Gram matrix, and degrade the fit for the inliers.
"""

from collections.abc import Iterable
from functools import partial
from operator import add

import numpy as np

from preval._problem.design import Design
from preval._problem.problem import Problem
from preval._problem.scaling import Scaler, Scaling
from preval._runtime.runtime import Runtime
from preval._sources.arrays import read_rows
from preval._sources.blocks import ColumnBlock, RowBlock, Source
from preval._sources.imputed import Imputation, ImputedSource
from preval._sources.sizing import compute_block_length, is_read_by_rows, is_wide
from preval._utils.arrays import is_sparse, split_range
from preval._utils.types import Host

# A row is an outlier if its squared norm exceeds these multiples of the 90th percentile or of the
# median. The median is needed because scattered sentinels can affect over 10% of the rows.
_MAX_INLIER_RATIO, _MAX_MEDIAN_RATIO = 25, 1000
# A normal column has a kurtosis of 3. Sentinels in a fraction f of its entries raise it to 1/f.
_MAX_KURTOSIS, _MAX_MEAN_KURTOSIS = 15, 5
_SAMPLE_ROWS = 256  # enough for a column's 90th percentile
_NORMAL_QUANTILE = 1.645  # 90% of normal values are within this many standard deviations
_BINS_PER_OCTAVE = 4
_MIN_SIZE, _MAX_SIZE = 2.0**-60, 2.0**60  # the histogram's range


def find_outliers(problem: Problem, imputation: Imputation | None, runtime: Runtime) -> Host | None:
    """Return the mask of the outlier rows for the problem's own classes, or None."""
    squared_norms = measure_rows(problem, imputation, runtime)
    return mark_outliers(problem.design, squared_norms, problem.labels)


def measure_rows(problem: Problem, imputation: Imputation | None, runtime: Runtime) -> Host | None:
    """Return the distinct rows' robustly scaled squared norms, or None if the kurtosis is low."""
    design, scaling = problem.design, problem.design.scaling
    n, is_varying = len(design.distinct), scaling.scale > 0
    kurtosis, source = design.statistics.columns.kurtosis, design.source
    if is_wide(n, len(is_varying)):
        # For wide X, losing a row costs more than losing a column, so test the mean kurtosis.
        limit = min(_MAX_MEAN_KURTOSIS, 0.4 * n)  # no kurtosis exceeds n
        if (
            not is_varying.any()
            or (kurtosis if is_varying.all() else kurtosis[is_varying]).mean() <= limit
        ):
            return None
    else:
        is_heavy_tailed = is_varying & ~(kurtosis <= min(_MAX_KURTOSIS, 0.7 * n))
        if not is_heavy_tailed.any():
            return None
        # Outliers shift a column's mean, so mean-imputed values would be flagged too.
        impute_with = partial(_replace_fill_values, source, imputation, runtime)
        unimputed_source = impute_with(np.full(len(is_varying), np.nan))
        scaling = _compute_robust_scaling(
            problem, unimputed_source, np.flatnonzero(is_heavy_tailed), runtime
        )
        source = impute_with(scaling.center)
    return _compute_squared_norms(design, source, scaling, runtime)


def mark_outliers(design: Design, squared_norms: Host | None, labels: Host) -> Host | None:
    """Return a mask over all the rows, or None. A class that is far out as a whole has none."""
    if squared_norms is None:
        return None
    labels = labels[design.duplicates.first_indices]
    # The only row of a class is never an outlier.
    is_testable = (np.bincount(labels) > 1).take(labels)
    if not is_testable.any():
        return None
    estimate_quantile = partial(
        _estimate_inlier_size, squared_norms, labels, design.distinct.weights * is_testable
    )
    threshold = min(
        _MAX_INLIER_RATIO * estimate_quantile(), _MAX_MEDIAN_RATIO * estimate_quantile(0.5)
    )
    is_outlier = ~(squared_norms <= threshold) & is_testable
    return design.duplicates.expand(is_outlier) > 0 if is_outlier.any() else None


def _replace_fill_values(
    source: Source, imputation: Imputation | None, runtime: Runtime, fill_values: Host
) -> Source:
    if imputation is None:
        return source
    return ImputedSource(
        imputation._replace(fill_values=fill_values[: len(imputation.fill_values)]), runtime
    )


def _compute_robust_scaling(
    problem: Problem, source: Source, columns: Host, runtime: Runtime
) -> Scaling:
    """Center and scale ``columns`` by their median and 90th percentile absolute deviation."""
    design = problem.design
    distinct, variance = design.distinct, design.statistics.columns.variance
    center, scale = design.scaling.center.copy(), design.scaling.scale.copy()
    if len(distinct) > 2 * _SAMPLE_ROWS:
        sample = problem.unstratified_row_splitter.sample(distinct.weights, _SAMPLE_ROWS)
        distinct = distinct[sample > 0]
    runtime.progress.set_stage("outliers")
    X = read_rows(source, distinct)
    X = X.tocsc() if is_sparse(X) else X
    for block_slice in split_range(len(columns), 256):
        indices = columns[block_slice]
        block = X[:, indices]
        values = (block.toarray() if is_sparse(X) else block).T.astype(float, order="C")
        # NaN sorts last.
        positions, counts = np.arange(len(indices)), (~np.isnan(values)).sum(axis=1)
        median = np.sort(values)[positions, counts // 2]
        quantile_ranks = (0.9 * (counts - 1)).astype(int)
        deviations = np.sort(np.abs(values - median[:, None]))
        spread = deviations[positions, quantile_ranks] / _NORMAL_QUANTILE
        indices, median, spread = indices[spread > 0], median[spread > 0], spread[spread > 0]
        center[indices] = median
        scale[indices] *= np.maximum(np.sqrt(variance[indices]) / spread, 1)
    return Scaling(center, scale)


def _compute_squared_norms(
    design: Design, source: Source, scaling: Scaling, runtime: Runtime
) -> Host:
    """Return the squared norms of the distinct rows. Those that overflow are not finite."""
    rows, (n, p) = design.distinct, source.shape
    scaler = Scaler.from_scaling(scaling, runtime.backend, np.dtype(np.float32))
    runtime.progress.set_stage("outliers")
    if not is_read_by_rows(source):
        length = compute_block_length(runtime, source, n, is_for_gram=False)
        column_task = partial(_compute_column_block_norms, scaler)
        return source.reduce_columns(column_task, add, rows.index, length)
    length, squared_norms = compute_block_length(runtime, source, p, is_for_gram=False), np.empty(n)
    # A sequential read is faster than gathering most of the rows.
    rows = design.rows if 2 * len(rows) > n else rows
    row_task = partial(_compute_row_block_norms, scaler)
    for index, block_norms in source.reduce_rows(row_task, add, rows, length):
        squared_norms[index] = block_norms
    return squared_norms[design.duplicates.first_indices]


def _compute_row_block_norms(scaler: Scaler, blocks: Iterable[RowBlock]) -> list[tuple[Host, Host]]:
    return [(rows.index, _compute_block_norms(scaler, X, slice(None))) for X, rows in blocks]


def _compute_column_block_norms(scaler: Scaler, blocks: Iterable[ColumnBlock]) -> Host:
    return np.asarray(sum(_compute_block_norms(scaler, X, columns) for X, columns in blocks))


def _compute_block_norms(scaler: Scaler, X: Host, columns: slice) -> Host:
    with np.errstate(over="ignore", invalid="ignore"):
        return scaler.backend.to_host(scaler.backend.squared_norms(scaler.apply(X, None, columns)))


def _estimate_inlier_size(sizes: Host, labels: Host, weights: Host, fraction: float = 0.9) -> float:
    """Return the larger of the weighted ``fraction`` quantile and the largest class median.

    An entire class may have large ``sizes``. The result is shared by all rows, because a
    label-dependent threshold would bias the fit. It is read from a histogram, to within 20%, which
    avoids a sort.
    """
    octaves = np.log2(np.fmin(sizes, _MAX_SIZE).clip(_MIN_SIZE) / _MIN_SIZE)
    bins = (_BINS_PER_OCTAVE * octaves).astype(int)
    min_bin = bins.min()
    bin_count, k = bins.max() - min_bin + 1, int(labels.max()) + 1
    flat_indices = labels * np.intp(bin_count) + (bins - min_bin)
    class_cumulative = (
        np.bincount(flat_indices, weights, k * bin_count).reshape(k, bin_count).cumsum(axis=1)
    )
    cumulative = class_cumulative.sum(axis=0)
    # Allow for rounding, so that equal weights give the same answer at any scale.
    quantile_bin = max(
        (cumulative < (fraction - 1e-9) * cumulative[-1]).sum(),
        (class_cumulative < (0.5 - 1e-9) * class_cumulative[:, -1:]).sum(axis=1).max(),
    )
    return float(_MIN_SIZE * 2 ** ((min_bin + quantile_bin + 1) / _BINS_PER_OCTAVE))
