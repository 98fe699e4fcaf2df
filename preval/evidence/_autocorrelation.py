"""Test whether consecutive labels, and consecutive rows of X, are positively autocorrelated."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri

from preval._inputs.features import read_block
from preval._utils.arrays import get_float_dtype, is_sparse
from preval._utils.types import Host, Matrix
from preval.backend._devices import to_host

_LABEL_Z = 1.645  # lenient, because a false positive only triggers the test of X
_FEATURE_ALPHA = 1e-3  # for each block length
_RESIDUAL_Z = 1.645  # block means whose autocorrelation has a lower z-score count as independent
_WINDOW_LENGTH, _MIN_WINDOWS, _MAX_WINDOWS = 64, 4, 64
_TAIL_FRACTION = 0.05
_EPSILON = 1e-7  # a smaller sum of squares of values in [0, 1] is rounding error
_MAX_ENTRIES = 1 << 22
_BYTES_PER_ENTRY = 64  # the sample and its float64 temporaries


class Dependence(NamedTuple):
    length: int
    """The number of consecutive rows whose mean is uncorrelated with that of the next block."""
    autocorrelation: float
    """At lag 1, in the mean over the dependent columns."""


def has_autocorrelated_labels(labels: Host, groups: Host) -> bool:
    """Return the result of a one-sided runs test within groups. ``groups`` must be sorted."""
    label_count = labels.max() + 1
    cells, counts = np.unique(groups * label_count + labels, return_counts=True)
    cell_groups, sizes = cells // label_count, np.bincount(groups)
    squares, cubes = (np.bincount(cell_groups, (counts / sizes[cell_groups]) ** m) for m in (2, 3))
    observed = np.count_nonzero((np.diff(labels) == 0) & (np.diff(groups) == 0))
    expected = (sizes * squares - 1).sum()
    variance = ((sizes - 1) * (squares + squares**2 - 2 * cubes)).sum()
    return bool(variance > 0 and observed - expected > _LABEL_Z * np.sqrt(variance))


def estimate_dependence(
    X: Matrix, rows: Host, cells: Host, max_memory: float | None
) -> Dependence | None:
    """Return the serial dependence of ``X[rows]``, or None if it is not significant.

    Rows are compared only within ``cells``, so differences between classes or groups do not count.
    The lag-1 autocorrelation is tested for blocks of 1, 2, 4, ... rows, which also detects a drift
    that is weak relative to the noise.
    """
    order = np.argsort(cells, kind="stable")
    max_entries = int(min(_MAX_ENTRIES, (max_memory or np.inf) / _BYTES_PER_ENTRY))
    order = order[_sample_windows(len(rows), max_entries // X.shape[1])]
    values, cells = _read_sample(X, rows[order], max_entries), cells[order]
    # The duplicates in a sorted table of counts are independent observations.
    is_new = np.append(True, (values[1:] != values[:-1]).any(axis=1))
    values, cells = values[is_new], cells[is_new]
    block_length, dependence = -(-len(rows) // len(values)), None
    values = _winsorize(values)
    values = values.compress(~_find_monotonic_columns(values, cells), axis=1)
    is_dependent, autocorrelations = np.zeros(values.shape[1], bool), []
    while values.size and (products := _compute_lag_products(values, cells)).size:
        autocorrelations.append(products.sum(axis=0))
        is_dependent |= _compute_z_scores(products) > -ndtri(_FEATURE_ALPHA / values.shape[1])
        is_dependent |= _compute_z_scores(products.sum(axis=1)) > -ndtri(_FEATURE_ALPHA)
        if _compute_z_scores(products.sum(axis=1, where=is_dependent)) > _RESIDUAL_Z:
            dependence = Dependence(2 * block_length, autocorrelations[0][is_dependent].mean())
        elif dependence is not None:
            return dependence
        values, cells = _average_pairs(values, cells)
        block_length *= 2
    # No cell has enough blocks left, so any dependence extends beyond the longest one tested.
    return dependence and dependence._replace(length=2 * dependence.length)


def _sample_windows(row_count: int, max_rows: int) -> Host:
    """Return the indices of evenly spaced windows of consecutive rows, or of all rows."""
    count = int(np.clip(max_rows // _WINDOW_LENGTH, _MIN_WINDOWS, _MAX_WINDOWS))
    if row_count <= count * _WINDOW_LENGTH:
        return np.arange(row_count)
    starts = np.linspace(0, row_count - _WINDOW_LENGTH, count).astype(np.intp)
    return (starts[:, None] + np.arange(_WINDOW_LENGTH)).ravel()


def _read_sample(X: Matrix, rows: Host, max_entries: int) -> Host:
    """Return dense rows with at most ``max_entries`` entries, and column means for NaN."""
    column_count = max(max_entries // len(rows), 1)
    if hasattr(X, "nnz"):
        sample: Any = read_block(X, rows).tocsr()
        counts = np.bincount(sample.indices, minlength=X.shape[1])
        sample = sample[:, np.argsort(-counts, kind="stable")[:column_count]]
    else:
        sample = to_host(read_block(X, rows, slice(column_count)))
    values = sample.toarray() if is_sparse(sample) else sample
    values = np.ascontiguousarray(values, get_float_dtype(values.dtype))
    if (is_missing := np.isnan(values)).any():
        means = np.nansum(values, axis=0) / (~is_missing).sum(axis=0).clip(1)
        values = np.where(is_missing, means, values)
    return np.asarray(values)


def _winsorize(values: Host) -> Host:
    """Clip both tails, and scale each column to [0, 1] in float32.

    An outlier would shift all other residuals of its cell in one direction.
    """
    tail_count = int(_TAIL_FRACTION * len(values))
    low, high = np.sort(values, axis=0)[[tail_count, -1 - tail_count]]
    values = values.clip(low, high)
    values -= low
    values /= np.where(high > low, high - low, 1)
    return values.astype(np.float32, copy=False)


def _find_monotonic_columns(values: Host, cells: Host) -> Host:
    """Return a mask of the constant columns, and of those by which the rows were sorted."""
    is_pair, earlier, later = (np.diff(cells) == 0)[:, None], values[:-1], values[1:]
    increases, decreases = ((a > b) & is_pair for a, b in ((later, earlier), (earlier, later)))
    return np.asarray(~(increases.any(axis=0) & decreases.any(axis=0)))


def _compute_lag_products(values: Host, cells: Host) -> Host:
    """Return (n - 1, p) products of consecutive standardized residuals from the cell means.

    Each has mean 0 if the rows of a cell are exchangeable, and is 0 across two cells. The result
    is empty if no cell has three rows.
    """
    sizes = np.unique(cells, return_counts=True)[1]
    if sizes.max() < 3:
        return values[:0]
    averaging = csr_array((1 / sizes.repeat(sizes), np.arange(len(cells)), [0, *sizes.cumsum()]))
    residuals = values - (averaging.astype(values.dtype) @ values).repeat(sizes, axis=0)
    squares, pair_sizes = residuals**2, sizes.repeat(sizes)[1:, None].astype(values.dtype)
    # Centring m values gives each pair a covariance of -1 / (m - 1) times their variance.
    products = squares[:-1] + squares[1:]
    products /= (2 * pair_sizes - 2).clip(1)
    products += residuals[:-1] * residuals[1:]
    products[(np.diff(cells) != 0) | (pair_sizes[:, 0] < 3)] = 0
    products /= squares.sum(axis=0).clip(_EPSILON)
    return np.asarray(products)


def _compute_z_scores(products: Host) -> Host:
    """Return self-normalized sums over axis 0, whose null tails stay light on skewed columns."""
    norms = np.sqrt(np.einsum("i...,i...->...", products, products))
    return np.asarray(products.sum(axis=0) / np.maximum(norms, _EPSILON))


def _average_pairs(values: Host, cells: Host) -> tuple[Host, Host]:
    """Average rows 0 and 1, 2 and 3, ... of each cell. An unpaired last row is dropped."""
    is_even = (np.arange(len(cells)) - cells.searchsorted(cells)) % 2 == 0
    first = np.flatnonzero(is_even[:-1] & (np.diff(cells) == 0))
    return (values[first] + values[first + 1]) / 2, cells[first]
