"""Find sentinel values, such as 99999999, that dominate a column's variance."""

from itertools import product

import numpy as np

from preval._inputs.features import read_block
from preval._utils.arrays import is_dask, is_on_gpu, is_sparse
from preval._utils.types import Host, Matrix
from preval.backend._devices import to_host

_MIN_STD = 3  # a harmful sentinel gives a larger std, so normalized data is never read
_MAX_ROWS, _MAX_TERMS, _MAX_ENTRIES = 2048, 256, 1 << 22  # of the sample
_MIN_ROWS = 20
_MAX_SENTINELS = 3  # in each tail, as in 97, 98 and 99
_MIN_RATIO = 3  # of their distance to the other values' range, and of the standard deviations
_MAX_MODE_FRACTION = 0.9  # a nearly constant column has no effect for a sentinel to mask


def find_sentinels(X: Matrix, stds: Host) -> dict[int, list[float]]:
    """Return the sentinels by term. ``stds`` are the terms' standard deviations in the fit."""
    terms = np.flatnonzero(stds >= _MIN_STD)
    if not len(terms) or X.shape[0] < _MIN_ROWS:
        return {}
    if len(terms) > _MAX_TERMS:
        terms = np.sort(terms[np.argpartition(stds[terms], -_MAX_TERMS)[-_MAX_TERMS:]])
    sample = _read_sample(X, terms)
    # A sentinel occurs more than once, and the interval next to it is empty.
    low, high = np.fmin.reduce(sample, axis=1)[:, None], np.fmax.reduce(sample, axis=1)[:, None]
    is_candidate = np.zeros(len(terms), bool)
    for extreme, step in ((low, high - low), (high, low - high)):
        offsets = np.abs(sample - (extreme + 0.25 * step))
        is_isolated = ~(offsets < 0.15 * np.abs(step)).any(axis=1)
        is_candidate |= is_isolated & ((offsets > 0.15 * np.abs(step)).sum(axis=1) > 1)
    sentinels = {
        int(terms[index]): _find_column_sentinels(sample[index], stds[terms[index]])
        for index in np.flatnonzero(is_candidate)
    }
    return {term: values for term, values in sentinels.items() if values}


def _read_sample(X: Matrix, terms: Host) -> Host:
    """Return (terms, rows). Rows are evenly spaced, unless that would read a whole store."""
    row_count = min(_MAX_ROWS, max(_MAX_ENTRIES // X.shape[1], _MIN_ROWS))
    if isinstance(X, np.ndarray) or is_sparse(X) or is_on_gpu(X) or hasattr(X, "read_values"):
        # A golden-ratio sequence, since a fixed step could alias with a periodic pattern.
        fractions = np.arange(row_count) * (5**0.5 - 1) / 2 % 1
        reads_all_rows = X.shape[0] <= row_count
        block = read_block(
            X, slice(None) if reads_all_rows else np.unique((fractions * X.shape[0]).astype(int))
        )
    else:
        block = read_block(
            X, slice(min(row_count, (X.chunks[0][0] or row_count) if is_dask(X) else X.shape[0]))
        )
    block = to_host(block)[:, terms]
    return np.ascontiguousarray((block.toarray() if is_sparse(block) else block).T, np.float64)


def _find_column_sentinels(column: Host, std: float) -> list[float]:
    values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
    low_limit, high_limit = (
        int(np.append(end[:_MAX_SENTINELS] > 1, False).argmin()) for end in (counts, counts[::-1])
    )
    for low_count, high_count in product(range(low_limit, -1, -1), range(high_limit, -1, -1)):
        inner = slice(low_count, max(len(values) - high_count, 0))
        inliers, inlier_counts = values[inner], counts[inner]
        if len(inliers) < 3 or len(inliers) == len(values):
            continue
        sentinels, row_count = np.delete(values, inner), inlier_counts.sum()
        distance = np.maximum(inliers[0] - sentinels, sentinels - inliers[-1]).min()
        if (
            distance > _MIN_RATIO * (inliers[-1] - inliers[0])
            and row_count >= _MIN_ROWS
            and inlier_counts.max() < _MAX_MODE_FRACTION * row_count
            and std > _MIN_RATIO * inliers.repeat(inlier_counts).std()
        ):
            return list(sentinels.tolist())
    return []
