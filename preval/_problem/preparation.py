"""Turn a data set into a problem: scale the columns, merge duplicates and number the groups."""

from dataclasses import replace
from typing import Literal

import numpy as np

from preval._problem.dataset import Dataset
from preval._problem.design import Design
from preval._problem.duplicates import Duplicates, find_duplicates
from preval._problem.holdout import mark_multigroup_classes
from preval._problem.problem import Problem
from preval._problem.scaling import Scaling, choose_scaling
from preval._sources.blocks import Rows
from preval._utils.types import Host

# On this many rows, and this many for each class, the loss ranks values of λ as it does on all.
_SEARCH_ROWS, _SEARCH_ROWS_PER_CLASS = 3000, 20


def prepare_problem(data: Dataset, standardize: bool) -> Problem:
    scaling = choose_scaling(data.statistics.columns, data.source.dtype, standardize)
    if data.shared is not None:
        scaling = data.shared.adapt_scaling(scaling)
    return build_problem(data, scaling, find_duplicates(data))


def build_problem(data: Dataset, scaling: Scaling, duplicates: Duplicates) -> Problem:
    totals, first = duplicates.sum_weights(data.weights), duplicates.first_indices
    n, k, mean = len(totals), len(data.classes), float(totals.mean())
    rows = Rows(np.arange(len(data.weights)), data.weights if mean == 1 else data.weights / mean)
    distinct = rows if duplicates.inverse is None else replace(rows[first], weights=totals / mean)
    groups, confined = None, np.zeros(k, bool)
    grouping: Literal["none", "dependent", "few-shot"] = "none"
    if data.groups is not None:
        grouping = "few-shot" if data.has_few_shot_groups else "dependent"
        if data.indicators is None:
            groups, confined = _ungroup_confined_classes(data.labels[first], data.groups[first], k)
        elif np.ptp(data.groups[first]):
            groups = np.unique(data.groups[first], return_inverse=True)[1]
    design = Design(
        backend=data.backend,
        source=data.source,
        statistics=data.statistics,
        scaling=scaling._replace(unit=scaling.unit * mean),
        duplicates=duplicates,
        rows=rows,
        distinct=distinct,
        mean_weight=mean,
        inverse_weight=1 / n,
        groups=groups,
        grouping=grouping,
        projections=None if data.projections is None else data.projections[first],
        shared=data.shared,
    )
    problem = replace(stratify_design(design, data.labels, k), confined=confined)
    if data.indicators is None:
        return problem
    count = data.indicator_count
    size = float(np.clip(2 * _SEARCH_ROWS_PER_CLASS * count, _SEARCH_ROWS, 4 * _SEARCH_ROWS))
    return replace(problem, search_size=size, response_count=count, is_multitarget=True)


def stratify_design(design: Design, labels: Host, k: int) -> Problem:
    """Return the problem of one target, whose ``labels`` must be equal on duplicates."""
    distinct_labels = labels[design.duplicates.first_indices]
    prior = np.bincount(distinct_labels, design.distinct.weights, k) / len(distinct_labels)
    search_size = max(_SEARCH_ROWS, _SEARCH_ROWS_PER_CLASS * k)
    confined, response_count = np.zeros(k, bool), k if k > 2 else 1
    return Problem(design, labels, distinct_labels, prior, confined, search_size, response_count)


def _ungroup_confined_classes(labels: Host, groups: Host, k: int) -> tuple[Host | None, Host]:
    """Give a group of its own to each row of a class that lies within one group.

    Holding out that group would leave no row of the class to calibrate on. Also return a mask of
    those classes.
    """
    is_multigroup = mark_multigroup_classes(labels, groups, k)
    confined = ~is_multigroup & (np.bincount(labels, minlength=k) > 1)
    if not is_multigroup.any():
        return None, confined
    if confined.any():
        groups = np.where(confined.take(labels), groups.max() + 1 + np.arange(len(groups)), groups)
    return (np.bincount(groups) > 0).cumsum().take(groups) - 1, confined
