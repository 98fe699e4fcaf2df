"""Merge identical rows and add their weights, so that a weight of 3 equals three duplicates."""

from typing import NamedTuple

import numpy as np

from preval._problem.dataset import Dataset
from preval._utils.hashing import hash_integers
from preval._utils.types import Host


class Duplicates(NamedTuple):
    """Rows with equal features, label and group are duplicates. Zero-weight rows have none."""

    first_indices: Host | slice
    """Selects one row for each distinct one."""
    inverse: Host | None = None
    """Each row's index among the distinct, or −1 for zero weight. None if all are distinct."""
    are_features_distinct: bool = False
    """True if it is known that no two rows have equal features, whatever their labels."""
    has_interpolated_rows: bool = False
    """Whether some rows map to the row that they were interpolated from."""

    def sum_weights(self, weights: Host) -> Host:
        return weights if self.inverse is None else np.bincount(self.inverse + 1, weights)[1:]

    def expand(self, values: Host) -> Host:
        """Give every row its distinct row's value, and a zero-weight row 0."""
        return values if self.inverse is None else np.append(values, 0)[self.inverse]


def find_duplicates(data: Dataset) -> Duplicates:
    has_weight = data.weights > 0
    ordered = data.backend.sort(data.statistics.hashes)
    are_features_distinct = bool((ordered[1:] != ordered[:-1]).all())
    if has_weight.all() and are_features_distinct:
        return Duplicates(slice(None), None, True)
    del ordered
    labels, k = (
        (data.labels, len(data.classes))
        if data.indicators is None
        else (data.y.codes, len(data.y.values))
    )
    keys = data.statistics.hashes + hash_integers(np.arange(k)).take(labels)
    if data.groups is not None:
        keys += hash_integers(data.groups + k)
    order = np.flatnonzero(has_weight)
    order = order[data.backend.argsort(keys[order])]
    keys = keys[order]
    starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    if len(starts) == len(has_weight):
        return Duplicates(slice(None))
    first_indices = np.minimum.reduceat(order, starts)
    is_first = np.zeros(len(has_weight), bool)
    is_first[first_indices] = True
    inverse = np.full(len(has_weight), -1)
    inverse[order] = np.repeat(
        is_first.cumsum()[first_indices] - 1, np.diff(starts, append=len(order))
    )
    if data.originals is not None:
        inverse = inverse[data.originals]
    return Duplicates(
        np.flatnonzero(is_first), inverse, are_features_distinct, data.originals is not None
    )
