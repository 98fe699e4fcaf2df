"""Find rows on the segment between two other rows of their class, such as those from SMOTE."""

from typing import NamedTuple

import numpy as np

from preval._problem.dependence.points import Points
from preval._utils.arrays import split_range
from preval._utils.types import Host

# Thresholds on the cosine of the angle at a row between two neighbors.
_STRAIGHT_COSINE, _NEAR_STRAIGHT_COSINE = -0.9998, -0.998
# Relative to ``Points.min_distance``. Rounding dominates the direction to a closer neighbor.
_MIN_DISTANCE_RATIO = 100
OBTUSE_COSINE = -0.15
# Squared, in units of the rounding error: a row's maximum distance from its segment, and the
# minimum distance from an endpoint at which the direction to it is accurate.
_MAX_HEIGHT, _MIN_ENDPOINT_DISTANCE = 2.0, 1.5
_NEIGHBOR_COUNT = 64  # searched for a row's two endpoints
_NEIGHBORHOOD_SIZE = 4096  # rows of one class that are compared pairwise
_MAX_ITERATIONS = 6  # removing interpolated rows exposes the endpoints of longer segments
_MIN_ORIGINALS = 4  # a class with fewer vertices is itself a segment or a triangle
_BLOCK_ROWS = 64  # keeps the cosines in the CPU cache


class Triangles(NamedTuple):
    """For each of some rows, the triangles that it forms with pairs of neighbors of its class."""

    distances: Host
    """(rows, neighbors), squared. They are 0 for a neighbor that is not usable."""
    bases: Host
    """(rows, neighbors, neighbors): the squared distances between the neighbors."""
    cosines: Host
    """Of the angle at the row, in the same shape."""

    @classmethod
    def from_neighbors(
        cls, points: Points, rows: Host, nearest: Host, distances: Host, labels: Host
    ) -> "Triangles":
        """Each row's ``nearest`` neighbors are at these squared ``distances``."""
        is_usable = labels.take(nearest) == labels.take(rows)[:, None]
        is_usable &= distances > _MIN_DISTANCE_RATIO * points.min_distance
        factors = is_usable / np.sqrt(2 * distances)
        bases = points.compute_distances_within(nearest)
        cosines = distances[:, :, None] + distances[:, None, :] - bases
        cosines *= factors[:, :, None] * factors[:, None, :]
        return cls(distances * is_usable, bases, cosines)

    def compute_heights(self) -> Host:
        """Return each row's squared distance from the line through each pair of its neighbors."""
        products = self.distances[:, :, None] * self.distances[:, None, :]
        return np.asarray(products * (1 - self.cosines**2) / self.bases)

    def count_segments(self, rounding_error: float) -> "SegmentCounts":
        """``rounding_error`` is the squared displacement that a cast to integers caused."""
        straight = (self.cosines < _STRAIGHT_COSINE).sum(axis=(1, 2))
        near_straight = (self.cosines < _NEAR_STRAIGHT_COSINE).sum(axis=(1, 2)) - straight
        is_collinear = np.abs(self.cosines) > -_NEAR_STRAIGHT_COSINE
        if rounding_error:
            is_distant = self.distances > _MIN_ENDPOINT_DISTANCE * rounding_error
            is_flat = is_distant[:, :, None] & is_distant[:, None, :]
            is_flat &= self.compute_heights() < _MAX_HEIGHT * rounding_error
            straight += (is_flat & (self.cosines < OBTUSE_COSINE)).sum(axis=(1, 2))
            is_collinear |= is_flat
        # If the entire class is collinear, so is every pair of neighbors.
        collinear_counts = is_collinear.sum(axis=(1, 2))
        usable_counts = np.count_nonzero(self.distances, axis=1)
        return SegmentCounts(straight * (2 * collinear_counts < usable_counts**2), near_straight)


class SegmentCounts(NamedTuple):
    """For each row, the number of segments between rows of its class that it lies on or near."""

    straight: Host
    near_straight: Host

    def flag_interpolated(self) -> Host:
        """Random collinearity, common in low dimensions, gives mostly near-straight angles."""
        is_systematic = self.straight.sum() > self.near_straight.sum()
        return np.asarray((self.straight + self.near_straight > 0) & is_systematic)


def find_originals(points: Points, labels: Host, rounding_error: float) -> Host:
    """Return each row's index or, if it is interpolated, that of its class's nearest original."""
    originals = np.arange(len(labels))
    for members in np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1]):
        kept = _remove_interpolated(points, members, labels, rounding_error)
        has_interpolated = _MIN_ORIGINALS <= len(kept) < len(members)
        if has_interpolated and not (rounding_error and _is_on_curve(points, kept, labels)):
            synthetic = np.setdiff1d(members, kept)
            for block_slice in split_range(len(synthetic), _BLOCK_ROWS):
                distances = points.backend.to_host(
                    points.compute_distances(synthetic[block_slice], kept)
                )
                originals[synthetic[block_slice]] = kept[distances.argmin(axis=1)]
    return originals


def _remove_interpolated(points: Points, rows: Host, labels: Host, rounding_error: float) -> Host:
    for seed in range(_MAX_ITERATIONS):
        if len(rows) <= _MIN_ORIGINALS:
            break
        neighborhoods = points.split_neighborhoods(rows, _NEIGHBORHOOD_SIZE, seed)
        kept = np.concatenate(
            [
                neighborhood[~_flag_interpolated_rows(points, neighborhood, labels, rounding_error)]
                for neighborhood in neighborhoods
            ]
        )
        if len(kept) == len(rows):
            break
        rows = kept
    return rows


def _flag_interpolated_rows(
    points: Points, rows: Host, labels: Host, rounding_error: float
) -> Host:
    counts = [
        _find_triangles(points, rows, block_slice, labels).count_segments(rounding_error)
        for block_slice in split_range(len(rows), _BLOCK_ROWS)
    ]
    return SegmentCounts(*np.concatenate(counts, axis=1)).flag_interpolated()


def _is_on_curve(points: Points, rows: Host, labels: Host) -> bool:
    """Independent rows in many dimensions form acute angles, but rows on a curve do not."""
    triangles = _find_triangles(points, rows, slice(0, min(len(rows), _BLOCK_ROWS)), labels)
    return bool((triangles.cosines < OBTUSE_COSINE).any(axis=(1, 2)).mean() > 0.5)


def _find_triangles(points: Points, rows: Host, block_slice: slice, labels: Host) -> Triangles:
    """Return the triangles of ``rows[block_slice]`` with their nearest neighbors in ``rows``."""
    neighbor_count = min(_NEIGHBOR_COUNT, len(rows) - 1)
    indices = np.arange(block_slice.start, block_slice.stop)
    distances = points.backend.to_host(points.compute_distances_to_others(indices, rows))
    nearest = np.argpartition(distances, neighbor_count - 1, axis=1)[:, :neighbor_count]
    distances = np.take_along_axis(distances, nearest, axis=1)
    return Triangles.from_neighbors(points, rows[block_slice], rows[nearest], distances, labels)
