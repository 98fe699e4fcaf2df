"""Find near-duplicates: small sets of rows far closer to each other than to any other row.

Examples are jittered or rounded duplicates, and matched pairs. Close rows that are not separated
from the others do not qualify.
"""

from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from preval._problem.dependence.points import Points
from preval._utils.arrays import split_range
from preval._utils.types import Host

_MAX_DISTANCE_RATIO = 0.25  # of a near-duplicate's squared distance to that of the next neighbor
_FALSE_POSITIVE_RATE = 1e-3  # of the distance ratio test, on independent rows
_MAX_CLUSTER_SIZE = 256  # exceeds typical data augmentation factors
_COMMON_REPLICATE_COUNT = 32
_SPACING_SAMPLE_SIZE = 32
_NEIGHBORHOOD_SIZE = 1024  # rows that are compared pairwise: over twice any cluster's size
# A random partition separates some near-duplicates, which the other partitions reconnect.
_PARTITION_COUNT = 4
_BLOCK_ENTRIES = 1 << 18  # keeps the distances in the CPU cache


class Neighbors(NamedTuple):
    """For each of some rows, the nearest other rows in increasing order of squared distance."""

    rows: Host
    nearest: Host
    distances: Host


def compute_max_cluster_size(row_count: int, feature_count: int) -> int:
    """A larger cluster is a component of the population, and not a set of replicates."""
    size = max(row_count // 16, feature_count, _COMMON_REPLICATE_COUNT)
    return min(size, row_count // 4, _MAX_CLUSTER_SIZE)


def find_candidate_neighbors(
    points: Points, rows: Host, others: Host, neighbor_count: int
) -> Neighbors:
    """Return the nearest neighbors of the rows whose first neighbor is far closer than the last.

    Only such rows can be near-duplicates or interpolated. ``rows`` are indices into ``others``.
    """
    backend, distances = points.backend, points.compute_distances_to_others(rows, others)
    is_near = distances <= distances.min(axis=1)[:, None] / _MAX_DISTANCE_RATIO
    candidates = np.flatnonzero(backend.to_host(is_near.sum(axis=1)) < neighbor_count)
    if not len(candidates):
        return Neighbors(
            candidates, np.empty((0, neighbor_count), np.intp), np.empty((0, neighbor_count))
        )
    distances = backend.to_host(distances.take(backend.to_device(candidates), axis=0))
    nearest = np.argpartition(distances, neighbor_count - 1, axis=1)[:, :neighbor_count]
    positions = np.arange(len(nearest))[:, None]
    nearest = nearest[positions, np.argsort(distances[positions, nearest], axis=1)]
    return Neighbors(others[rows[candidates]], others[nearest], distances[positions, nearest])


def flag_near_duplicates(
    neighbors: Neighbors, labels: Host, class_sizes: Host, max_cluster_size: int, feature_count: int
) -> Host:
    """Return the mask of the neighbors that precede each row's last jump in distance.

    A cluster with over half of a class is the class itself, so its boundary is ignored.
    """
    nearest, distances = (part[:, :max_cluster_size] for part in neighbors[1:])
    row_labels = labels.take(neighbors.rows)[:, None]
    same_class_counts = (labels.take(nearest[:, :-1]) == row_labels).cumsum(axis=1) + 1
    # Large jumps in distance are common in low dimensions.
    max_ratio = min(_MAX_DISTANCE_RATIO, _FALSE_POSITIVE_RATE ** (2 / feature_count))
    is_boundary = distances[:, :-1] < max_ratio * distances[:, 1:]
    is_boundary &= 2 * same_class_counts <= class_sizes[row_labels]
    is_inside = np.zeros(neighbors.nearest.shape, bool)
    is_inside[:, : is_boundary.shape[1]] = is_boundary[:, ::-1].cumsum(axis=1)[:, ::-1] > 0
    return is_inside


def find_near_duplicates(
    points: Points, rows: Host, labels: Host, feature_count: int
) -> tuple[Host, bool]:
    """Return each row's cluster index, and whether most clustered rows differ only by rounding.

    Rows that are not in ``rows`` are singletons.
    """
    class_sizes = np.bincount(labels.take(rows))
    max_cluster_size = compute_max_cluster_size(len(rows), feature_count)
    clusters = np.arange(len(labels))

    def find_edges(neighborhoods: list[Host], start: int, stop: int) -> list[Host]:
        return [
            _find_edges(points, neighborhood, labels, class_sizes, max_cluster_size, feature_count)
            for neighborhood in neighborhoods[start:stop]
        ]

    for seed in range(_PARTITION_COUNT if max_cluster_size > 1 else 0):
        neighborhoods = list(points.split_neighborhoods(rows, _NEIGHBORHOOD_SIZE, seed))
        edges = points.backend.map_chunks(partial(find_edges, neighborhoods), len(neighborhoods))
        cluster_edges = clusters[np.concatenate([*chain(*edges)], axis=1)]
        clusters = find_connected_components(len(labels), *cluster_edges)[clusters]
        if len(neighborhoods) == 1:
            break
    # Edges can chain into an oversized cluster, which is dissolved.
    cluster_class_keys, sizes = np.unique(clusters * len(class_sizes) + labels, return_counts=True)
    is_too_large = np.bincount(clusters) > max_cluster_size
    cluster_indices, class_indices = np.divmod(cluster_class_keys, len(class_sizes))
    is_too_large[cluster_indices[2 * sizes > class_sizes[class_indices]]] = True

    # Rows as far apart as typical neighbors do not form a cluster, even if they are isolated.
    first_rows = np.unique(clusters, return_index=True)[1]
    members = np.flatnonzero(first_rows.take(clusters) != np.arange(len(labels)))
    if not len(members):
        return clusters, False
    distances = points.compute_paired_distances(members, first_rows[clusters[members]])
    excess = distances - _compute_typical_spacing(points, np.intersect1d(first_rows, rows))
    is_dissolved = is_too_large | (np.bincount(clusters[members], excess, len(first_rows)) > 0)
    clusters = np.where(is_dissolved[clusters], len(labels) + np.arange(len(labels)), clusters)
    return clusters, bool(np.median(distances) < 2 * points.min_distance)


def _compute_typical_spacing(points: Points, rows: Host) -> float:
    """Return the median squared distance from one of these rows to the nearest other."""
    sample = np.arange(0, len(rows), -(-len(rows) // _SPACING_SAMPLE_SIZE))
    nearest = points.compute_distances_to_others(sample, rows).min(axis=1)
    return float(np.median(points.backend.to_host(nearest)))


def _find_edges(
    points: Points,
    rows: Host,
    labels: Host,
    class_sizes: Host,
    max_cluster_size: int,
    feature_count: int,
) -> Host:
    """Return (2, rows): each row, and the representative of its near-duplicates in ``rows``."""
    rows, edges = np.sort(rows), []
    for block_slice in split_range(len(rows), _BLOCK_ENTRIES // len(rows)):
        neighbors = find_candidate_neighbors(
            points, np.arange(block_slice.start, block_slice.stop), rows, max_cluster_size
        )
        positions, ranks = np.nonzero(
            flag_near_duplicates(neighbors, labels, class_sizes, max_cluster_size, feature_count)
        )
        edges.append(np.array([neighbors.rows[positions], neighbors.nearest[positions, ranks]]))
    local_edges = np.searchsorted(rows, np.concatenate(edges, axis=1))
    clusters = find_connected_components(len(rows), *local_edges)
    return np.array([rows, rows[np.unique(clusters, return_index=True)[1]][clusters]])


def find_connected_components(node_count: int, left: Host, right: Host) -> Host:
    """Return each node's component index in the graph with edges from ``left`` to ``right``."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    endpoints = left.astype(np.int32), right.astype(np.int32)
    graph = coo_array((np.ones(len(left), bool), endpoints), (node_count, node_count))
    return np.asarray(connected_components(graph, directed=False)[1], np.intp)
