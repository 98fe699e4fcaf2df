"""Find the dependent rows among the distinct rows, so that they are held out together."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from preval._problem.dataset import Dataset
from preval._problem.dependence.cardinality import Cardinality
from preval._problem.dependence.cluster_sizes import estimate_recurrence, has_point_mass
from preval._problem.dependence.few_shot import group_few_shot_rows
from preval._problem.dependence.interpolated import Triangles, find_originals
from preval._problem.dependence.near_duplicates import (
    compute_max_cluster_size,
    find_candidate_neighbors,
    find_connected_components,
    find_near_duplicates,
    flag_near_duplicates,
)
from preval._problem.dependence.occurrences import count_occurrences
from preval._problem.dependence.points import Geometry, Points, SampledPoints
from preval._problem.dependence.rounding import estimate_rounding_error
from preval._problem.design import Design
from preval._problem.problem import Problem
from preval._runtime.runtime import Runtime
from preval._utils.types import Host

# A row's leakage is the fraction of its held-out prediction that comes from its dependent rows:
# about their count times p / n. A smaller mean leakage does not justify recomputing the Gram
# matrix.
_MIN_HARMFUL_LEAKAGE = 0.01
# The number of rows to screen. Fewer suffice if the leverage is low.
_MAX_INSPECTED_ROWS, _MIN_INSPECTED_ROWS = 64, 24
_INSPECTED_NEIGHBORS = 24  # usually includes both endpoints of an interpolated row's segment
_SEGMENTS_PER_ENDPOINT = 4  # a segment's endpoints belong to about this many other segments


class DependentRows(NamedTuple):
    """Each vector has an entry for each distinct row."""

    groups: Host | None = None
    originals: Host | None = None
    """The index of the row that represents it: its own, unless it is interpolated."""
    observations: Host | None = None
    """Its number of independent occurrences, which are held out one at a time."""
    is_few_shot: bool = False

    def apply_to_dataset(self, data: Dataset, design: Design, runtime: Runtime) -> Dataset:
        """Return ``data`` with these groups, and interpolated rows' weights moved to originals."""
        duplicates = design.duplicates
        if self.groups is not None:
            groups = duplicates.expand(self.groups)
            data = replace(data, groups=groups, has_few_shot_groups=self.is_few_shot)
        if self.originals is None:
            return data
        is_synthetic = duplicates.expand(self.originals != np.arange(len(self.originals))) > 0
        originals = duplicates.expand(design.distinct.index[self.originals])
        originals = np.where(is_synthetic, originals, design.rows.index)
        weights = np.bincount(originals, data.weights, len(originals))
        return replace(data, originals=originals).reweight(weights, runtime)


class _ScreeningResult(NamedTuple):
    has_near_duplicates: bool
    has_interpolated: bool
    rounding_error: float = 0.0


class Ambiguity(NamedTuple):
    """Two interpretations of clusters that could be replicates, or part of the population."""

    row_wise: DependentRows
    cluster_wise: DependentRows
    fraction: float
    """The fraction of the clusters that the fit holds out row-wise."""


def find_dependent_rows(
    problem: Problem, geometry: Geometry, cardinality: Cardinality, sample_weights: Host
) -> tuple[DependentRows, Ambiguity | None]:
    """Return the rows to hold out together, including the groups for few-shot classes."""
    dependent_rows, ambiguity = find_leaks(problem, geometry, cardinality, sample_weights)
    groups = problem.design.groups if dependent_rows.groups is None else dependent_rows.groups
    if (
        dependent_rows.observations is None
        and (few_shot_groups := group_few_shot_rows(problem, groups)) is not None
    ):
        dependent_rows = dependent_rows._replace(groups=few_shot_groups, is_few_shot=True)
    return dependent_rows, ambiguity


def find_leaks(
    problem: Problem, geometry: Geometry, cardinality: Cardinality, sample_weights: Host
) -> tuple[DependentRows, Ambiguity | None]:
    """Find duplicates, near-duplicates and interpolated rows. The user's groups are trusted."""
    design, labels, cells = problem.design, problem.distinct_labels, cardinality.cells
    counts = count_occurrences(design, sample_weights, cardinality)
    if counts is not None and (
        has_point_mass(labels, counts) or cardinality.is_low_cardinality(counts.sum())
    ):
        return DependentRows(observations=counts), None
    if design.grouping != "none":
        return DependentRows(), None
    cell_indices = np.arange(len(labels)) if cells is None else cells
    by_cell = _keep_if_harmful(problem, cells, None)
    if counts is not None and estimate_recurrence(cell_indices, labels, counts, True).fraction:
        row_wise = DependentRows(observations=counts)
        return row_wise, Ambiguity(row_wise, by_cell, 1.0)

    screening = _screen_sample(problem, geometry.get_sampled_points(), _MIN_INSPECTED_ROWS)
    if (
        not (screening.has_near_duplicates or screening.has_interpolated)
        or cardinality.is_mostly_low_cardinality()
    ):
        return by_cell, None
    points = geometry.get_points()
    originals = _find_harmful_originals(problem, points)
    rows = np.arange(len(labels)) if originals is None else np.unique(originals)
    clusters, are_exact = find_near_duplicates(points, rows, labels, design.varying_columns)
    clusters = _merge_groups(cell_indices, clusters)
    by_cluster = _keep_if_harmful(problem, clusters, originals)
    if by_cluster.groups is None or originals is not None:  # synthetic rows do not recur
        return by_cluster, None

    # Rows that differ only by rounding count as exact duplicates. Otherwise each cell counts once.
    if not are_exact or counts is None:
        counts = 1 / np.bincount(cell_indices).take(cell_indices)
    fraction, is_ambiguous = estimate_recurrence(clusters, labels, counts, are_exact)
    if not is_ambiguous:
        return by_cluster, None
    sampling_keys = problem.build_group_splitter(clusters).compute_sampling_keys()
    is_recurring = (sampling_keys < fraction).take(clusters)
    mixed_groups = np.where(is_recurring, clusters.max() + 1 + cell_indices, clusters)
    selected = by_cell if fraction == 1 else DependentRows(mixed_groups)
    return selected, Ambiguity(by_cell, by_cluster, fraction)


def _find_harmful_originals(problem: Problem, points: Points) -> Host | None:
    distinct = problem.design.distinct
    all_points = SampledPoints(points, distinct.index, np.ones(len(distinct)))
    screening = _screen_sample(problem, all_points, _MAX_INSPECTED_ROWS)
    if not screening.has_interpolated:
        return None
    originals = find_originals(points, problem.distinct_labels, screening.rounding_error)
    return originals if _is_harmful(problem, originals) else None


def _keep_if_harmful(
    problem: Problem, groups: Host | None, originals: Host | None
) -> DependentRows:
    if groups is None or not _is_harmful(problem, groups):
        return DependentRows(None, originals)
    return DependentRows(groups if originals is None else groups[originals], originals)


def _screen_sample(problem: Problem, sample: SampledPoints, min_row_count: int) -> _ScreeningResult:
    """Inspect the neighbors of a few rows, which is cheap if the rows are independent."""
    design, (points, row_indices, probabilities) = problem.design, sample
    sample_size = len(row_indices)
    max_cluster_size = compute_max_cluster_size(sample_size, design.varying_columns)
    if max_cluster_size < 2 or not design.varying_columns:
        return _ScreeningResult(False, False)
    labels, hashes = problem.labels.take(row_indices), design.statistics.hashes.take(row_indices)
    class_sizes, leverage = np.bincount(labels), _compute_max_leverage(design)
    target_count = _MAX_INSPECTED_ROWS * leverage * len(design.distinct) / sample_size
    inspected_count = int(min(max(target_count, min_row_count), _MAX_INSPECTED_ROWS, sample_size))
    # Scaling the hashes by class size selects about equally many rows of each class.
    sampling_keys = hashes * class_sizes.take(labels).astype(float)
    inspected = np.argpartition(sampling_keys, inspected_count - 1)[:inspected_count]
    inspected.sort()  # for sequential memory access
    neighbor_count = min(max(max_cluster_size, _INSPECTED_NEIGHBORS), sample_size - 1)
    neighbors = find_candidate_neighbors(points, inspected, np.arange(sample_size), neighbor_count)
    if not len(neighbors.rows):
        return _ScreeningResult(False, False)
    is_near_duplicate = flag_near_duplicates(
        neighbors, labels, class_sizes, max_cluster_size, design.varying_columns
    )
    # Exact duplicates are already in cells.
    is_near_duplicate &= hashes.take(neighbors.nearest) != hashes.take(neighbors.rows)[:, None]
    near_duplicate_count = (is_near_duplicate / probabilities.take(neighbors.nearest)).sum()
    nearest, distances = (part[:, :_INSPECTED_NEIGHBORS] for part in neighbors[1:])
    triangles = Triangles.from_neighbors(points, neighbors.rows, nearest, distances, labels)
    is_interpolated, rounding_error = triangles.count_segments(0.0).flag_interpolated(), 0.0
    if not is_interpolated.any():
        indices = row_indices.take(neighbors.rows), row_indices.take(nearest)
        if rounding_error := estimate_rounding_error(design.source, triangles, *indices):
            is_interpolated = triangles.count_segments(rounding_error).flag_interpolated()
    # A segment is detected only if both of its endpoints are sampled.
    segment_count = (
        _SEGMENTS_PER_ENDPOINT * (is_interpolated / probabilities.take(neighbors.rows) ** 2).sum()
    )
    min_count = _MIN_HARMFUL_LEAKAGE * inspected_count / leverage
    return _ScreeningResult(
        near_duplicate_count >= min_count, segment_count >= min_count, rounding_error
    )


def _is_harmful(problem: Problem, groups: Host) -> bool:
    """Test the leakage averaged over rows, and over classes so that rare classes count."""
    labels, dependent_counts = problem.distinct_labels, np.bincount(groups).take(groups) - 1
    class_means = np.bincount(labels, dependent_counts) / np.bincount(labels)
    mean_count = max(dependent_counts.mean(), class_means.mean())
    return bool(mean_count * _compute_max_leverage(problem.design) >= _MIN_HARMFUL_LEAKAGE)


def _compute_max_leverage(design: Design) -> float:
    """Return an upper bound on the mean leverage of a row on its duplicate's prediction."""
    return min(design.varying_columns / len(design.distinct), 1.0)


def _merge_groups(left: Host, right: Host) -> Host:
    """Return the finest partition that splits no group of ``left`` or of ``right``."""
    node_count = int(left.max() + right.max()) + 2
    return find_connected_components(node_count, left, left.max() + 1 + right).take(left)
