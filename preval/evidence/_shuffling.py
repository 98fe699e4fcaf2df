"""Permute labels in a way that preserves the dependence within units."""

import numpy as np

from preval._utils.types import Host

_SIZE_RATIO = 1.5  # a small unit's class proportions are too noisy for a much larger unit


class Shuffler:
    """Units of similar size exchange their labels, which are then shuffled within each unit.

    The labels of each of the ``blocks``, if given, stay consecutive.
    """

    def __init__(self, labels: Host, units: Host, blocks: Host | None = None) -> None:
        self._units = units
        self._order = np.argsort(units if blocks is None else blocks, kind="stable")
        self._blocks = None if blocks is None else blocks[self._order]
        self._sizes, self._labels = np.bincount(units), labels[self._order]
        self._starts = self._sizes.cumsum() - self._sizes
        self._first_labels = self._labels[self._starts]
        self._has_pure_units = np.array_equal(self._first_labels.take(units), labels)
        self._size_bins = np.floor(np.log(self._sizes) / np.log(_SIZE_RATIO))

    def permute_labels(self, rng: np.random.Generator) -> Host:
        if self._has_pure_units:
            return rng.permutation(self._first_labels).take(self._units)
        sizes, starts, units = self._sizes, self._starts, self._units[self._order]
        donors = np.empty(len(sizes), np.intp)
        donors[np.argsort(self._size_bins)] = np.argsort(self._size_bins + rng.random(len(sizes)))
        if self._blocks is None:
            shuffled = self._labels[np.argsort(units + rng.random(len(units)))]
            receivers = self._order[np.argsort(units + rng.random(len(units)))]
        else:
            keys = rng.random(self._blocks[-1] + 1).take(self._blocks)
            shuffled, receivers = self._labels[np.argsort(units + keys, kind="stable")], self._order
        # A donor's labels are repeated cyclically if the receiving unit is larger.
        offsets = (np.arange(len(units)) - starts[units]) % sizes[donors][units]
        permuted = np.empty_like(shuffled)
        permuted[receivers] = shuffled[starts[donors][units] + offsets]
        return permuted
