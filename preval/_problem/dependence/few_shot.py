"""Hold out one row of every small class together.

Holding out a single row shrinks only its own class. With many classes of a few rows each, this
makes the held-out predictions far worse than those for new rows.
"""

import numpy as np

from preval._problem.problem import Problem
from preval._utils.types import Host

# The bias is negligible with fewer classes than this, or with fewer classes than rows per class.
_MIN_SMALL_CLASSES = 6
_MAX_SMALL_CLASS_SIZE = 16
_MIN_REGROUPED_FRACTION = 0.25  # of the rows: fewer have little effect on the estimates


def group_few_shot_rows(problem: Problem, groups: Host | None) -> Host | None:
    """Return groups that each hold one row or group of every small class, or None if unneeded."""
    labels, k = problem.distinct_labels, problem.k
    if k < _MIN_SMALL_CLASSES or problem.confined.any():
        return None
    if groups is None and np.bincount(labels).min() > _MAX_SMALL_CLASS_SIZE:
        return None
    groups = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
    splitter = problem.build_group_splitter(groups)
    sizes = np.bincount(splitter.strata)
    is_small = (sizes > 1) & (sizes <= min(_MAX_SMALL_CLASS_SIZE, k))
    is_regrouped = is_small.take(splitter.strata).take(groups)
    if is_small.sum() < _MIN_SMALL_CLASSES or is_regrouped.mean() < _MIN_REGROUPED_FRACTION:
        return None
    return np.where(
        is_regrouped, splitter.rank_within_strata().take(groups), _MAX_SMALL_CLASS_SIZE + groups
    )
