"""Sample the scored rows and split them into folds, to cross-fit a candidate."""

from typing import NamedTuple

import numpy as np

from preval._fit.context import RidgeFit
from preval._utils.types import Host


class Folds(NamedTuple):
    indices: Host
    """Each scored row's fold."""
    weights: Host
    """(folds, scored rows). A row of several observations is divided among the folds."""


def sample_rows(ridge: RidgeFit, weights: Host, size: float, leeway: float = 2) -> Host:
    """Return the scored rows' weights in a sample, if they are over ``leeway`` times ``size``."""
    if np.count_nonzero(weights) <= leeway * size:
        return weights
    return ridge.select_scored(ridge.problem.row_splitter.sample(_expand(ridge, weights), size))


def split_folds(ridge: RidgeFit, weights: Host, fold_count: int) -> Folds:
    """Divide the scored rows' ``weights`` evenly. Fold j of 4 lies within fold j % 2 of 2."""
    problem = ridge.problem
    groups = ridge.problem.design.groups
    observations = ridge.holdout.observations
    splitter = problem.unstratified_splitter if has_shared_folds(ridge) else problem.splitter
    counts = _expand(ridge, weights) > 0
    if groups is not None:
        indices = splitter.assign_folds(fold_count, np.bincount(groups, counts) > 0).take(groups)
    else:
        counts = counts if observations is None else counts * observations
        indices = splitter.assign_folds(fold_count, counts)
    indices, folds = ridge.select_scored(indices), np.arange(fold_count)[:, None]
    if observations is None:
        return Folds(indices, (indices == folds) * weights)
    counts = ridge.select_scored(observations)
    fold_counts = np.ceil((counts - (folds - indices) % fold_count) / fold_count)
    return Folds(indices, fold_counts * (weights / counts))


def has_shared_folds(ridge: RidgeFit) -> bool:
    """Binary targets get unstratified folds, which are the same alone as in any batch.

    Rows with equal features have no order apart from their labels, so those need strata.
    """
    return ridge.targets.output_count == 1 and ridge.problem.design.duplicates.are_features_distinct


def _expand(ridge: RidgeFit, weights: Host) -> Host:
    """Extend a vector over the scored rows to the distinct ones."""
    if ridge.sample_weights is None:
        return weights
    expanded = np.zeros(len(ridge.sample_weights))
    expanded[ridge.sample_weights > 0] = weights
    return expanded
