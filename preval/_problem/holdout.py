"""Decide how much weight is removed when a row is held out."""

from typing import NamedTuple

import numpy as np

from preval._problem.problem import Problem
from preval._utils.types import Host


class Holdout(NamedTuple):
    weights: Host
    """By row index: the weight that is held out with it; all 0 if no class is testable."""
    testable: Host
    """True for the classes that keep a member whichever of their rows is held out."""
    size: float
    """The effective number of independent observations, which uneven weights lower."""
    observations: Host | None
    """The number of observations in each distinct row, if they are held out one at a time."""

    def mask_untestable(self, labels: Host, weights: Host) -> Host:
        """Zero the weights of the rows that cannot be tested, unless that is all of them."""
        is_partial = self.testable.any() and not self.testable.all()
        return weights * self.testable.take(labels) if is_partial else weights


def choose_holdout(problem: Problem, observations: Host | None) -> Holdout:
    """Hold duplicates out together, unless they are separate ``observations``."""
    design, labels = problem.design, problem.distinct_labels
    weights = held_weights = design.distinct.weights
    unit_weights = weights if observations is None else weights / observations
    size = float(weights.sum() ** 2 / np.einsum("i,i", weights, unit_weights))
    if design.groups is None:
        held_weights, testable = unit_weights, np.bincount(labels, observations, problem.k) > 1
    else:
        testable, observations = mark_multigroup_classes(labels, design.groups, problem.k), None
    if problem.is_multitarget:  # a target with an untestable class is fitted separately
        testable = np.ones(problem.k, bool)
    held_weights = design.duplicates.expand(held_weights if testable.any() else 0 * weights)
    return Holdout(held_weights, testable, size, observations)


def mark_multigroup_classes(labels: Host, groups: Host, k: int) -> Host:
    """Return True for the classes that occur in more than one group."""
    any_group = np.zeros(k, groups.dtype)
    any_group[labels] = groups
    return np.bincount(labels, groups != any_group.take(labels), k) > 0
