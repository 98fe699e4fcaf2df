"""The targets of a fit. A label vector is one, and a label matrix has one for each column."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from preval._problem.dataset import Dataset
from preval._problem.dependence.few_shot import group_few_shot_rows
from preval._problem.holdout import Holdout, mark_multigroup_classes
from preval._problem.preparation import stratify_design
from preval._problem.problem import Problem
from preval._ridge.responses import Responses
from preval._utils.indicators import pack_indicators, sum_indicator_weights, unpack_columns
from preval._utils.types import Host


class TargetBatch(NamedTuple):
    """T targets of k classes each. A target has m outputs: one log-odds if k = 2, or k logits."""

    indices: Host
    """Among all the targets."""
    labels: Host
    """(T, n), by row index."""
    priors: Host
    """(T, k)."""

    @property
    def class_count(self) -> int:
        return int(self.priors.shape[1])

    @property
    def output_count(self) -> int:
        return _count_outputs(self.class_count)

    @property
    def entropies(self) -> Host:
        """The log-loss of the base rate."""
        return np.asarray(-(self.priors * np.log(self.priors)).sum(axis=1))

    def select(self, positions: Host) -> "TargetBatch":
        return TargetBatch(*(array[positions] for array in self))


class TargetSet:
    """All the targets, as class codes if there is one, and else as packed indicators."""

    def __init__(self, data: Dataset, classes: list[Host] | None = None) -> None:
        """``classes`` has an entry for each target, if the data has several."""
        self._labels, self._indicators = data.labels, data.indicators
        self.classes = [data.classes] if classes is None else classes
        self.class_counts = np.array([*map(len, self.classes)])
        self._output_counts = np.array([*map(_count_outputs, self.class_counts)])
        self._starts = self._output_counts.cumsum() - self._output_counts

    def __len__(self) -> int:
        return len(self.class_counts)

    def build_responses(self, problem: Problem) -> Responses:
        if self._indicators is None:
            return build_responses(problem)
        design, count = problem.design, problem.response_count
        indicators = self._indicators[design.duplicates.first_indices]
        weights = design.distinct.weights
        means = sum_indicator_weights(indicators, count, weights) / len(weights)
        return Responses(self._indicators, means, 1)

    def get_columns(self, indices: Host) -> Host:
        """Return (T, m): the responses of targets that have equally many classes."""
        return np.asarray(self._starts[indices, None] + np.arange(self._output_counts[indices[0]]))

    def get_labels(self, indices: Host) -> Host:
        """Return (T, n): the classes in targets that have equally many."""
        if self._indicators is None:
            return self._labels[None]
        columns = self.get_columns(indices)
        indicators = unpack_columns(self._indicators, columns.ravel())
        if columns.shape[1] == 1:
            return indicators
        return np.asarray(indicators.reshape(*columns.shape, -1).argmax(axis=1), np.int32)

    def get_target_labels(self, index: int) -> Host:
        return np.asarray(self.get_labels(np.array([index]))[0], np.int32)

    def get_batch(self, indices: Host, responses: Responses) -> TargetBatch:
        means = responses.means[self.get_columns(indices)]
        priors = np.hstack([1 - means, means]) if means.shape[1] == 1 else means
        return TargetBatch(indices, self.get_labels(indices), priors)

    def split_batches(self, indices: Host, max_responses: float) -> Iterator[Host]:
        """Split into even batches of about ``max_responses``, each with one number of classes."""
        counts = self._output_counts[indices]
        for count in sorted(set(counts.tolist())):
            members = indices[counts == count]
            batch_count = min(max(np.ceil(count * len(members) / max_responses), 1), len(members))
            yield from np.array_split(members, batch_count) if batch_count > 1 else [members]

    def can_share_holdout(self, index: int, problem: Problem, holdout: Holdout) -> bool:
        """A target can if all its classes are testable, and it is not few-shot learning."""
        if not problem.is_multitarget:
            return True
        design = problem.design
        k = self.class_counts[index]
        labels = self.get_target_labels(index)
        distinct_labels = labels[design.duplicates.first_indices]
        if np.bincount(distinct_labels, holdout.observations, k).min() < 2:
            return False
        if design.groups is None and design.grouping != "none":  # all the rows are in one group
            return False
        groups = design.groups
        if groups is not None and not mark_multigroup_classes(distinct_labels, groups, k).all():
            return False
        return k == 2 or group_few_shot_rows(stratify_design(design, labels, k), groups) is None


def build_responses(problem: Problem) -> Responses:
    """Return the responses of a problem that has one target."""
    if problem.k > 2:
        return Responses(problem.labels, problem.prior, problem.k)
    return Responses(pack_indicators(problem.labels[None]), problem.prior[1:], 1)


def _count_outputs(class_count: int) -> int:
    return 1 if class_count == 2 else class_count
