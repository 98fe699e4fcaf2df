"""Samples and folds that do not depend on row order, column order, label names or units."""

from typing import NamedTuple

import numpy as np

from preval._sources.blocks import Rows, Source
from preval._utils.types import Host
from preval.backend import Backend

# One sort key packs an item's stratum above its sum of features, and that above its hash.
_KEY_BITS, _HASH_BITS, _RARE_TIE_HASH_BITS = 44, 18, 10
_PHASE = 0.381966  # far from any simple fraction, so that rounding never decides a selection


class SearchSample(NamedTuple):
    """The rows on which each λ is scored, in the order of the scores."""

    source: Source
    rows: Rows
    """Indexed as in ``source``, with weights that represent all the rows."""
    row_indices: Host
    """Their indices in the whole data."""


class Splitter:
    """Systematic sampling of rows or groups, sorted by stratum, sum of features and hash.

    Sums that differ by less than ``resolution`` count as equal. It is 0 where ties are rare.
    """

    def __init__(
        self, strata: Host, sums: Host, hashes: Host, resolution: float, backend: Backend
    ) -> None:
        self.strata = strata
        keys = _pack_sort_keys(sums, hashes, resolution)
        if strata.any():
            # Strata are sorted by their members' features too, so that their names have no effect.
            mean_sums = np.bincount(strata, sums) / np.maximum(np.bincount(strata), 1)
            stratum_hashes = np.zeros(len(mean_sums), np.uint64)
            np.add.at(stratum_hashes, strata, hashes)
            stratum_keys = _pack_sort_keys(mean_sums, stratum_hashes, resolution)
            ranks = np.argsort(np.argsort(stratum_keys)).astype(np.uint64)
            keys |= (ranks << np.uint64(_KEY_BITS)).take(strata)
        self._order = backend.argsort(keys)

    def compute_sampling_keys(self) -> Host:
        """Return a low-discrepancy number in [0, 1) for each item."""
        keys, steps = np.empty(len(self._order)), _PHASE * np.arange(1, len(self._order) + 1)
        keys[self._order] = steps - np.floor(steps)
        return keys

    def sample(self, weights: Host, size: float) -> Host:
        """Sample about ``size`` items. Return inverse-probability weights, and 0 for the rest.

        Half of the sample is proportional to ``weights``. The other half is divided equally among
        the strata, so that rare ones are represented.
        """
        totals = np.bincount(self.strata, weights)
        rates = 1 / totals.sum() + 1 / (np.count_nonzero(totals) * np.where(totals > 0, totals, 1))
        probabilities = np.minimum(weights * (size / 2 * rates).take(self.strata), 1)
        cumulative = probabilities.take(self._order).cumsum()
        thresholds = np.arange(1, np.floor(cumulative[-1] + _PHASE) + 1) - _PHASE
        sampled = self._order.take(np.searchsorted(cumulative, thresholds), mode="clip")
        sample_weights = np.zeros(len(weights))
        sample_weights[sampled] = weights[sampled] / probabilities[sampled]
        return sample_weights

    def assign_folds(self, fold_count: int, counts: Host | None = None) -> Host:
        """Return the fold of each item's first observation. Observations go to the folds in turn.

        ``counts`` has each item's number of observations, which is 1 by default.
        """
        folds = np.empty(len(self._order), np.intp)
        starts = np.arange(len(folds))
        if counts is not None:
            sorted_counts = counts.take(self._order).astype(np.intp)
            starts = sorted_counts.cumsum() - sorted_counts
        folds[self._order] = starts % fold_count
        return folds

    def rank_within_strata(self) -> Host:
        """Number each stratum's items from 0.

        Each stratum starts at a different offset, so that items of one number have varied sums.
        """
        starts = np.flatnonzero(np.diff(self.strata.take(self._order), prepend=-1))
        sizes = np.diff(starts, append=len(self._order))
        positions = np.arange(len(self._order)) - np.repeat(starts - np.arange(len(starts)), sizes)
        ranks = np.empty(len(self._order), np.intp)
        ranks[self._order] = positions % np.repeat(sizes, sizes)
        return ranks


def _pack_sort_keys(sums: Host, hashes: Host, resolution: float) -> Host:
    """Pack each item's quantized sum above the leading bits of its hash."""
    hash_bits, shifted = _HASH_BITS if resolution else _RARE_TIE_HASH_BITS, sums - sums.min()
    step = max(shifted.max() / (2 ** (_KEY_BITS - hash_bits) - 1), resolution) or 1.0
    levels = (shifted / step + _PHASE).astype(np.uint64)
    return np.asarray(levels << np.uint64(hash_bits) | hashes >> np.uint64(64 - hash_bits))
