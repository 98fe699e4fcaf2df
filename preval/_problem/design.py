"""The label-free part of a problem: X, its scaling, and the rows' weights and groups."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from preval._problem.duplicates import Duplicates
from preval._problem.scaling import Scaling
from preval._problem.shared_gram import SharedGram
from preval._sources.blocks import Rows, Source
from preval._sources.statistics import DataStatistics
from preval._utils.types import Host
from preval.backend import Backend

_INFLUENTIAL_FRACTION, _INFLUENTIAL_ROWS = 1 / 24, 10


@dataclass(frozen=True)
class Design:
    """Any targets that are equal on duplicate rows can share one design."""

    backend: Backend
    source: Source
    statistics: DataStatistics
    scaling: Scaling
    duplicates: Duplicates
    rows: Rows
    """Every row. Weights are scaled so that the distinct rows' mean is 1."""
    distinct: Rows
    """One of each distinct row, with the weight of all its duplicates."""
    mean_weight: float
    """The divisor of the weights."""
    inverse_weight: float
    """One over the total weight, which is the intercept's leverage. 0 fits no intercept."""
    groups: Host | None
    """The distinct rows' groups, numbered from 0. None if rows are held out singly."""
    grouping: Literal["none", "dependent", "few-shot"]
    """Whether a group holds dependent rows, or one row of each small class."""
    projections: Host | None
    """Sort keys for the distinct rows whose sums are equal. If None, their hashes are used."""
    solver: str = "gram"
    """Either "gram" or "cg"."""
    columns: Host | None = None
    """The indices of its columns in the data, if it has only some."""
    shared: SharedGram | None = None
    penalized_fraction: float = 1.0
    """Of the Gram matrix's trace. The rest is from scaling up the unpenalized columns."""

    @cached_property
    def varying_columns(self) -> int:
        return int(np.count_nonzero(self.scaling.scale))

    @cached_property
    def scaled_variances(self) -> Host:
        return np.asarray(self.statistics.columns.variance * self.scaling.scale**2)

    @cached_property
    def mean_eigenvalue(self) -> float:
        """The Gram matrix's trace over its greatest possible rank. It is the natural unit of λ."""
        n = len(self.distinct)
        trace = n * float(self.scaled_variances.sum())
        return trace / min(n, self.varying_columns) if trace else 1.0

    @cached_property
    def influential_groups(self) -> Host:
        """The groups of dependent rows that are large enough to influence the calibration."""
        if self.groups is None or self.grouping != "dependent":
            return np.zeros(0, np.intp)
        fractions = np.bincount(self.groups, self.distinct.weights) * self.inverse_weight
        sizes = np.bincount(self.groups)
        return np.flatnonzero((fractions >= _INFLUENTIAL_FRACTION) & (sizes >= _INFLUENTIAL_ROWS))

    def scatter_to_rows(self, values: Host) -> Host:
        """Put the distinct rows' values at their row indices, with 0 elsewhere."""
        if self.duplicates.inverse is None:
            return values
        scattered = np.zeros(len(self.rows), values.dtype)
        scattered[self.duplicates.first_indices] = values
        return scattered

    def sort_by_group(self, rows: Rows) -> tuple[Rows, Host]:
        """Attach groups to some distinct rows, and sort them by group. Also return the order."""
        assert self.groups is not None
        groups = self.duplicates.expand(self.groups).take(rows.index)
        # Groups keep the order in which they first appear, so that stores are read in sequence.
        starts = np.full(groups.max() + 1, len(rows))
        np.minimum.at(starts, groups, np.arange(len(rows)))
        order = np.argsort(starts.take(groups), kind="stable")
        return replace(rows, groups=groups)[order], order
