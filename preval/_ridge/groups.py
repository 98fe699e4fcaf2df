"""Leave-one-group-out scores, for the primal and the dual solver."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from preval._problem.design import Design
from preval._ridge.factor import Penalty
from preval._ridge.responses import Responses, add_responses, sum_by_group, unpack_responses
from preval._sources.blocks import Rows, find_group_starts
from preval._utils.arrays import split_range
from preval._utils.types import Device, Host
from preval.backend import Backend


class GroupBlock(NamedTuple):
    """Rows of whole groups, with what does not depend on λ on the device."""

    batches: list[Device]
    """Row indices, as (groups, size) for groups that are solved together."""
    responses: Device
    root_weights: Device
    group_indices: Device
    mean_shifts: Device
    """(responses, groups): the mean response, less that mean without each group."""

    @classmethod
    def from_rows(
        cls, backend: Backend, rows: Rows, means: Host, inverse_weight: float, width: int
    ) -> "GroupBlock":
        """``width`` is that of the matrix V that will be passed to ``compute_scores``."""
        assert rows.labels is not None
        assert rows.groups is not None
        order = np.argsort(rows.groups, kind="stable")  # fast on runs of equal values
        starts, k = find_group_starts(rows.groups.take(order)), len(means)
        sizes, batches = np.diff(starts, append=len(rows)), []
        batch_rows = backend.block_bytes // (4 * (width + k))
        for min_size, size in _bucket_sizes(sizes, batch_rows if backend.pads_groups else None):
            bucket = np.flatnonzero((sizes >= min_size) & (sizes <= size))[:, None]
            offsets = np.arange(size) * (np.arange(size) < sizes[bucket])
            members = order.take(starts[bucket] + offsets)
            batches += [members[span] for span in split_range(len(members), batch_rows // size)]
        groups = np.empty(len(rows), np.intp)
        groups[order] = np.repeat(np.arange(len(starts)), sizes)
        weights = rows.weights * inverse_weight
        sums = sum_by_group(rows.labels, k, weights, groups, len(starts))
        fractions = np.bincount(groups, weights)
        shifts = (sums - means[:, None] * fractions) / (1 - fractions)
        arrays = unpack_responses(rows.labels, k), np.sqrt(rows.weights), groups, shifts
        return cls([*map(backend.to_device, batches)], *map(backend.to_device, arrays))

    def compute_scores(
        self,
        backend: Backend,
        means: Device,
        residuals: Device,
        V: Device,
        u: float,
        diagonal: float,
        sign: float,
    ) -> Device:
        """Solve each group's block of ``diagonal·I + sign·VVᵀ − u²·√w·√wᵀ`` for ``residuals``."""
        roots = self.root_weights
        for members in self.batches:
            backend.solve_groups(V, u * roots, members, residuals, diagonal, sign)
        ones = backend.xp.ones(len(roots))
        scores = add_responses(backend, residuals, -1 / roots, ones, self.responses, means)
        scores += self.mean_shifts.astype(scores.dtype).take(self.group_indices, axis=1)
        return scores


def shrink_for_groups(
    design: Design, responses: Responses, penalty: Penalty, coefficients: Device, explained: Device
) -> Device:
    """Shrink the coefficients to the size of those that were fitted without a group.

    The same penalty shrinks a fit to fewer rows more, so with a few large groups the scale that
    suits the held-out scores would make the full fit overconfident. Each row of ``explained`` sums
    to that response's ⟨Ỹ, ZB⟩.
    """
    assert design.groups is not None
    backend, fractions = design.backend, design.distinct.weights * design.inverse_weight
    held_fraction = float((np.bincount(design.groups, fractions) ** 2).sum() - (fractions**2).sum())
    factors = backend.to_device(penalty.get_factors(design.scaling) ** 0.5)
    sums = backend.squared_norms(coefficients * factors), explained.sum(axis=1, dtype=np.float64)
    by_target = backend.to_host(backend.xp.stack(sums)).reshape(2, -1, responses.output_count)
    squares, fitted = by_target.sum(axis=2).repeat(responses.output_count, axis=1)
    shrinkage = np.minimum(penalty.size * squares / np.maximum(fitted, 1e-300), 1)
    divisors = (1 + shrinkage * held_fraction / (1 - held_fraction)).astype(coefficients.dtype)
    return coefficients / backend.to_device(divisors)[:, None]


def _bucket_sizes(sizes: Host, padded_rows: int | None) -> Iterator[tuple[int, int]]:
    """Yield the minimum and maximum size of each set of groups that is solved together.

    Padding may double a set's rows, or else bring it to ``padded_rows``. None allows no padding.
    """
    sizes, counts = (values[::-1] for values in np.unique(sizes, return_counts=True))
    while len(sizes):
        stop = 1
        if padded_rows is not None:
            max_rows = np.maximum(2 * (sizes * counts).cumsum(), padded_rows)
            stop = int((sizes[0] * counts.cumsum() <= max_rows).sum())
        yield int(sizes[stop - 1]), int(sizes[0])
        sizes, counts = sizes[stop:], counts[stop:]
