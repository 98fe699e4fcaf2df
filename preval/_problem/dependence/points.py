"""Distances between the scaled rows, from a Gram matrix or from a sketch of the rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from preval._utils.arrays import split_range
from preval._utils.types import Device, Host
from preval.backend import Backend

_DISTANCE_RESOLUTION = 1e-5  # the float32 resolution, relative to the mean squared norm
_PAIRS_PER_BLOCK = 4096


class Points(ABC):
    """All distances are squared, and are at least ``min_distance``."""

    def __init__(self, backend: Backend, norms: Device) -> None:
        self.backend, self._norms = backend, norms
        self.mean_squared_norm = float(norms.mean())
        self.min_distance = _DISTANCE_RESOLUTION * self.mean_squared_norm or 1.0

    def compute_distances(self, rows: Host, others: Host) -> Device:
        """Return a (rows, others) matrix."""
        left, right = self.backend.to_device(rows), self.backend.to_device(others)
        return self._convert_to_distances(self._compute_products(left, right), left, right)

    def compute_distances_to_others(self, positions: Host, rows: Host) -> Device:
        """Return the distances from ``rows[positions]`` to ``rows``, with inf for a row itself."""
        distances = self.compute_distances(rows.take(positions), rows)
        distances[self.backend.xp.arange(len(positions)), self.backend.to_device(positions)] = (
            np.inf
        )
        return distances

    def compute_distances_within(self, sets: Host) -> Host:
        """For (count, size) row indices, return (count, size, size) distances."""
        indices = self.backend.to_device(sets)
        return self.backend.to_host(
            self._convert_to_distances(self._compute_products_within(indices), indices, indices)
        )

    def compute_paired_distances(self, rows: Host, others: Host) -> Host:
        """Return the distance from each of ``rows`` to the corresponding one of ``others``."""
        pairs = np.column_stack([rows, others])
        blocks = (
            self.compute_distances_within(pairs[block])
            for block in split_range(len(pairs), _PAIRS_PER_BLOCK)
        )
        return np.concatenate([distances[:, 0, 1] for distances in blocks])

    @abstractmethod
    def split_neighborhoods(self, rows: Host, size: int, seed: int) -> Iterator[Host]:
        """Partition ``rows`` into sets of nearby rows, if an all-pairs comparison is too slow."""

    @abstractmethod
    def _compute_products(self, rows: Device, others: Device) -> Device: ...

    @abstractmethod
    def _compute_products_within(self, sets: Device) -> Device: ...

    def _convert_to_distances(self, products: Device, left: Device, right: Device) -> Device:
        """Convert inner products to distances, in place."""
        products *= -2
        products += self._norms.take(left)[..., :, None]
        products += self._norms.take(right)[..., None, :]
        return self.backend.xp.maximum(products, self.min_distance, out=products)


class SampledPoints(NamedTuple):
    points: Points
    row_indices: Host
    """The rows' indices in the full dataset."""
    probabilities: Host
    """Each row's inclusion probability."""


class Geometry(Protocol):
    """Provides the distances between the distinct rows. Each solver implements it."""

    def get_sampled_points(self) -> SampledPoints:
        """Return a random sample of the rows, without reading X."""

    def get_points(self) -> Points:
        """Return all the rows, in order."""


class GramPoints(Points):
    """Rows whose weighted inner products are the upper triangle of ``gram``, with zeros below."""

    def __init__(self, backend: Backend, gram: Device, root_weights: Device) -> None:
        # Smaller weights are negligible.
        factors = 1 / backend.xp.maximum(root_weights, 1e-6)
        self._gram, self._factors = gram, factors.astype(gram.dtype)
        super().__init__(backend, gram.diagonal() * self._factors**2)

    def split_neighborhoods(self, rows: Host, size: int, seed: int) -> Iterator[Host]:
        yield rows  # an all-pairs comparison is cheaper than the Gram matrix was

    def _compute_products(self, rows: Device, others: Device) -> Device:
        products = self._gram.take(rows, axis=0) + self._gram.take(rows, axis=1).T
        products *= self._factors
        products *= self._factors.take(rows)[:, None]
        return products.take(others, axis=1)

    def _compute_products_within(self, sets: Device) -> Device:
        xp, a, b = self.backend.xp, sets[:, :, None], sets[:, None, :]
        products = self._gram.take(xp.minimum(a, b) * self._gram.shape[0] + xp.maximum(a, b))
        return products * self._factors.take(a) * self._factors.take(b)


class SketchPoints(Points):
    """Rows given by low-dimensional float32 coordinates."""

    def __init__(self, backend: Backend, coordinates: Device) -> None:
        self._coordinates = coordinates
        super().__init__(backend, backend.squared_norms(coordinates).astype(np.float32))

    def split_neighborhoods(self, rows: Host, size: int, seed: int) -> Iterator[Host]:
        """Recursively bisect ``rows`` at the median of a random projection."""
        backend, rng, pending = self.backend, np.random.default_rng(seed), [rows]
        while pending:
            rows = pending.pop()
            if len(rows) <= size:
                yield rows
                continue
            direction = rng.standard_normal((1, self._coordinates.shape[1]), np.float32)
            members = self._coordinates.take(backend.to_device(rows), axis=0)
            projections = backend.to_host(backend.multiply(backend.to_device(direction), members.T))
            pending += np.array_split(rows[np.argpartition(projections[0], len(rows) // 2)], 2)

    def _compute_products(self, rows: Device, others: Device) -> Device:
        left, right = (self._coordinates.take(indices, axis=0) for indices in (rows, others))
        return self.backend.multiply(left, right.T)

    def _compute_products_within(self, sets: Device) -> Device:
        members = self._coordinates.take(sets, axis=0)
        return members @ members.transpose(0, 2, 1)
