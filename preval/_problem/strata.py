"""Reduce each row's many labels to one class, by which to stratify samples and folds."""

import numpy as np

from preval._utils.arrays import split_range
from preval._utils.indicators import UNPACKED_ENTRIES, sum_indicator_weights
from preval._utils.types import Host

_MIN_ROWS = 20  # smaller classes would look like few-shot learning, and hide near-duplicates


def stratify_by_rarest_label(indicators: Host, k: int, weights: Host) -> Host:
    """Classify each row by the most imbalanced of k indicators for which it is in the minority."""
    means = sum_indicator_weights(indicators, k, weights) / weights.sum()
    order = np.argsort(np.minimum(means, 1 - means), kind="stable")
    strata, majority = np.empty(len(indicators), np.intp), means[order] > 0.5
    for rows in split_range(len(indicators), UNPACKED_ENTRIES // k):
        is_rare = np.unpackbits(indicators[rows], axis=1, count=k).take(order, axis=1) != majority
        strata[rows] = np.where(is_rare.any(axis=1), is_rare.argmax(axis=1), k)
    sizes = np.bincount(strata, weights > 0)
    # Small classes are merged into the largest of them that has weight. The largest of all stays.
    is_small = (sizes < _MIN_ROWS) & (np.arange(len(sizes)) != sizes.argmax())
    merged_class = np.argmax(sizes * is_small if sizes[is_small].any() else sizes)
    classes = np.where(is_small, merged_class, np.arange(len(sizes)))
    return np.unique(classes, return_inverse=True)[1].take(strata).astype(np.int32)
