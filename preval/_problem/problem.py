"""A design, and the classes that stratify its samples and folds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from preval._problem.design import Design
from preval._problem.splitter import Splitter
from preval._sources.sizing import is_wide
from preval._sources.statistics import DataStatistics
from preval._utils.types import Host

_SUM_ROUNDING = 1e-6  # of a typical row's norm: row sums that differ by less count as equal
_PROJECTION_ROUNDING = 1e-10


@dataclass(frozen=True)
class Problem:
    """The classes are those of the target if there is only one, and else the rarest labels."""

    design: Design
    labels: Host
    """Each row's class, from 0. Every class has weight."""
    distinct_labels: Host
    prior: Host
    """π: each class's fraction of the weight."""
    confined: Host
    """True for the classes that lie within one group, whose rows are held out singly."""
    search_size: float
    """The number of rows to score for each λ, where there are over twice as many."""
    response_count: int
    """The number of columns that ridge regresses, over all targets."""
    is_multitarget: bool = False

    @property
    def k(self) -> int:
        return len(self.prior)

    @property
    def is_exact(self) -> bool:
        """Whether it allows no sample or sketch of the rows, as the paper's algorithm does not."""
        return self.search_size == np.inf

    @cached_property
    def row_splitter(self) -> Splitter:
        return self._build_splitter(self.distinct_labels, None)

    @cached_property
    def splitter(self) -> Splitter:
        """Splits the groups if there are any, and else the distinct rows."""
        groups = self.design.groups
        return self.row_splitter if groups is None else self.build_group_splitter(groups)

    @cached_property
    def unstratified_row_splitter(self) -> Splitter:
        return self._build_splitter(np.zeros(len(self.distinct_labels), np.int8), None)

    @cached_property
    def unstratified_splitter(self) -> Splitter:
        """Like ``splitter``, but the same for any labels."""
        if (groups := self.design.groups) is None:
            return self.unstratified_row_splitter
        return self._build_splitter(np.zeros(groups.max() + 1, np.int8), groups)

    def assign_folds(self, fold_count: int) -> Host:
        """Return each distinct row's fold. Folds are stratified, and keep each group whole."""
        folds, groups = self.splitter.assign_folds(fold_count), self.design.groups
        return folds if groups is None else folds.take(groups)

    def build_group_splitter(self, groups: Host) -> Splitter:
        """Stratify groups by class. A group with several classes goes by its rarest one."""
        labels, count = self.distinct_labels, groups.max() + 1
        any_label, rarest = np.zeros(count, np.intp), np.full(count, self.k)
        any_label[groups] = labels
        # Equally rare classes have one rank, so that their names have no effect.
        rarity = np.searchsorted(np.sort(self.prior), self.prior * (1 - 1e-9))
        np.minimum.at(rarest, groups, rarity.take(labels))
        is_mixed = np.bincount(groups, labels != any_label.take(groups)) > 0
        strata = np.where(is_mixed, self.k + rarest, any_label)
        return self._build_splitter((np.bincount(strata) > 0).cumsum()[strata] - 1, groups)

    def _build_splitter(self, strata: Host, groups: Host | None) -> Splitter:
        design, statistics = self.design, self.design.statistics
        first, projections = design.duplicates.first_indices, design.projections
        sums, hashes = statistics.sums[first], statistics.hashes[first]
        if groups is not None:
            sums = np.bincount(groups, sums) / np.bincount(groups)
            row_hashes, hashes = hashes, np.zeros(len(sums), np.uint64)
            np.add.at(hashes, groups, row_hashes)
        if projections is not None:
            hashes = _hash_ranks(
                projections if groups is None else np.bincount(groups, projections)
            )
        # Tall data with many ties has projections. Otherwise the sums alone order it, in any unit.
        has_rare_ties = projections is None and not is_wide(*design.source.shape)
        resolution = 0.0 if has_rare_ties else compute_sum_resolution(statistics)
        return Splitter(strata, sums, hashes, resolution, design.backend)


def compute_sum_resolution(statistics: DataStatistics) -> float:
    return _SUM_ROUNDING * float(np.sqrt(statistics.columns.variance.sum()))


def _hash_ranks(values: Host) -> Host:
    """Spread the values' ranks over 64 bits. Values that differ only by rounding have one rank."""
    order, hashes = np.argsort(values), np.zeros(len(values), np.uint64)
    ranks = (np.diff(values.take(order)) > _PROJECTION_ROUNDING).cumsum(dtype=np.uint64)
    hashes[order[1:]] = ranks * np.uint64((2**64 - 1) // len(values))
    return hashes
