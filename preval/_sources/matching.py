"""Match the rows of a later pass over batches, possibly shuffled or recomputed, to the first."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from preval._utils.hashing import hash_integers
from preval._utils.types import Host

# The allowed change in a row's sum between passes, relative to a typical row norm. It exceeds the
# rounding error of float16, and is less than the effect of modified data.
_RELATIVE_TOLERANCE = 0.02


class Fingerprints(NamedTuple):
    labels: Host
    weights: Host
    hashes: Host
    sums: Host

    def hash_strata(self) -> Host:
        """Hash the label and the weight, which do not depend on the rounding of the features."""
        return hash_integers(hash_integers(self.labels) + (self.weights + 0.0).view(np.uint64))

    def compute_approximate_keys(self) -> Host:
        """Return complex keys, which sort lexicographically by stratum and then by row sum."""
        return np.asarray((self.hash_strata() >> np.uint64(12)) + 1j * self.sums)


class RowMatcher:
    def __init__(self, fingerprints: Fingerprints, typical_norm: float) -> None:
        self._reference, self._tolerance = fingerprints, _RELATIVE_TOLERANCE * typical_norm
        self._match_counts: Host | None = None

    def restart(self) -> None:
        self._match_counts = None

    def match(self, rows: Fingerprints, start: int) -> Host:
        """Return the first-pass index of each row of a block that begins at row ``start``."""
        stop = start + len(rows.labels)
        if self._match_counts is None:
            pairs = zip(self._reference[:3], rows[:3], strict=True)
            if all(np.array_equal(first[start:stop], current) for first, current in pairs):
                return np.arange(start, stop)
            keys, order = self._exact_index
            self._match_counts = np.bincount(
                np.searchsorted(keys, keys[order < start]), None, len(keys)
            )
        row_indices = self._match_exact(rows.hash_strata() + rows.hashes, self._match_counts)
        if (unmatched := row_indices < 0).any():
            row_indices[unmatched] = self._match_nearest(rows.compute_approximate_keys()[unmatched])
        return row_indices

    def _match_exact(self, queries: Host, match_counts: Host) -> Host:
        """Return the index of an identical, not yet matched first-pass row for each, or −1."""
        keys, order = self._exact_index
        query_order = np.argsort(queries)
        queries = queries[query_order]
        first = np.searchsorted(keys, queries).clip(max=len(keys) - 1)
        duplicate_ranks = np.arange(len(queries)) - np.searchsorted(queries, queries)
        positions = (first + match_counts[first] + duplicate_ranks).clip(max=len(keys) - 1)
        is_found = keys[positions] == queries
        np.add.at(match_counts, first[is_found], 1)
        row_indices = np.empty(len(queries), np.intp)
        row_indices[query_order] = np.where(is_found, order[positions], -1)
        return row_indices

    def _match_nearest(self, queries: Host) -> Host:
        """Match by row sum, since features computed on the fly can round differently each time."""
        keys, order = self._approximate_index
        upper = np.searchsorted(keys, queries).clip(1, len(keys) - 1)
        positions = upper - (np.abs(keys[upper - 1] - queries) < np.abs(keys[upper] - queries))
        differences = keys[positions] - queries
        if differences.real.any() or np.abs(differences.imag).max() > self._tolerance:
            raise ValueError(
                "batches yielded different rows, labels or weights on a later pass than on the "
                "first. Only the row order may change: disable random augmentation."
            )
        return np.asarray(order[positions])

    @cached_property
    def _exact_index(self) -> tuple[Host, Host]:
        return _sort_keys(self._reference.hash_strata() + self._reference.hashes)

    @cached_property
    def _approximate_index(self) -> tuple[Host, Host]:
        return _sort_keys(self._reference.compute_approximate_keys())


def _sort_keys(keys: Host) -> tuple[Host, Host]:
    order = np.argsort(keys)
    return keys[order], order
