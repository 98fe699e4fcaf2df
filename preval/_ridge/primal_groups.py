"""The primal solver with groups.

A small group is held out through its block of I − H. A large one is subtracted from the sums,
which leaves a p × p system.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from preval._problem.design import Design
from preval._problem.problem import Problem
from preval._problem.scaling import Scaler
from preval._problem.splitter import SearchSample
from preval._ridge.factor import Penalty, solve_with_factor
from preval._ridge.groups import GroupBlock
from preval._ridge.primal import PrimalFit, PrimalSolver, PrimalState
from preval._ridge.responses import Responses, add_responses, sum_by_group
from preval._ridge.scores import Scores, concatenate_scores, score_blocks
from preval._ridge.sums import ALL_ROWS, RowSums, center_products
from preval._runtime.memory import Memory
from preval._runtime.runtime import Runtime
from preval._sources.blocks import RowBlock, Rows, Source, find_group_starts
from preval._utils.arrays import split_range
from preval._utils.types import Device, Host

_LARGE_GROUP_ROWS = 512  # with more rows than this and than p, a group's p × p system is cheaper
_SEARCH_GROUPS = 6  # the λ search holds out at least this many small groups, and so many large
_SMALL_GROUP_COPIES = 10  # of a small group's rows, while its block of I − H is solved


class _DowndatedFit(NamedTuple):
    """The fit without one large group."""

    coefficients: Device
    offsets: Device
    """Their product with the mean of the remaining rows."""
    is_accurate: bool


class GroupedPrimalSolver(PrimalSolver):
    def __init__(self, problem: Problem, runtime: Runtime, dtype: np.dtype[Any]) -> None:
        super().__init__(problem, runtime, dtype)
        design = problem.design
        assert design.groups is not None
        self._groups, self._is_large = design.groups, _mark_large_groups(design)
        self._group_weights = np.bincount(design.groups, design.distinct.weights)
        # Each large group in the λ search costs a p × p matrix.
        self._large_search_weights = self._group_weights * self._is_large
        if self._is_large.sum() > _SEARCH_GROUPS:
            sample = problem.splitter.sample(self._large_search_weights, _SEARCH_GROUPS)
            self._large_search_weights = sample

    @staticmethod
    def supports(design: Design) -> bool:
        return design.groups is not None

    @staticmethod
    def estimate_bytes(problem: Problem, memory: Memory, itemsize: int) -> float:
        design, p = problem.design, problem.design.source.shape[1]
        assert design.groups is not None
        is_large = _mark_large_groups(design)
        large_count = is_large.sum()
        max_small_size = np.bincount(design.groups)[~is_large].max(initial=0)
        # A source that is read in its own order holds two partial sums for each group.
        copies = 1 if design.source.in_memory else 2
        searched = min(large_count, _SEARCH_GROUPS)
        others = min(large_count, _count_groups_per_pass(design, memory))
        matrix_count = max(copies * searched, searched + copies * others) + 2 if large_count else 0
        entries = float(matrix_count * p + _SMALL_GROUP_COPIES * max_small_size) * p
        return PrimalSolver.estimate_bytes(problem, memory, itemsize) + entries * itemsize

    def sample_rows(self, size: float, large_weights: Host | None = None) -> Host:
        """Sample small groups whole, and single rows from the large groups that have weight."""
        problem, totals, is_small = self.problem, self._group_weights, ~self._is_large
        weights, sample = self._design.distinct.weights, np.zeros(len(self._groups))
        size /= 2 if is_small.any() and not is_small.all() else 1
        if is_small.any():
            count = max(size * is_small.sum() / is_small.take(self._groups).sum(), _SEARCH_GROUPS)
            factors = problem.splitter.sample(totals * is_small, count) / totals
            sample += weights * factors.take(self._groups)
        if not is_small.all():
            factors = self._is_large if large_weights is None else large_weights / totals
            sample += problem.row_splitter.sample(weights * factors.take(self._groups), size)
        return sample

    def _get_parts(self) -> Host | None:
        if not self._large_search_weights.any():
            return None
        groups = self._design.duplicates.expand(self._groups)
        return np.where(self._large_search_weights.take(groups) > 0, groups, ALL_ROWS)

    def _compute_gram(self, rows: Rows, responses: Responses) -> dict[int, RowSums]:
        parts = super()._compute_gram(rows, responses)
        self._group_grams = {part: sums.gram for part, sums in parts.items() if part != ALL_ROWS}
        return parts

    def _compute_search_weights(self) -> Host:
        size, weights = self.problem.search_size, self._design.distinct.weights
        if len(weights) <= 2 * size and self._is_large.sum() <= _SEARCH_GROUPS:
            return weights
        return self.sample_rows(size, self._large_search_weights)

    def _build_sample(self, weights: Host, copied_blocks: list[RowBlock]) -> SearchSample:
        """Order the sample as its scores will be: group by group, and small groups first."""
        source, rows, row_indices = super()._build_sample(weights, copied_blocks)
        grouped, order = self._design.sort_by_group(replace(rows, index=row_indices))
        by_size = np.argsort(self._is_large[grouped.groups], kind="stable")
        order = order[by_size]
        rows = replace(grouped[by_size], index=rows.index[order])
        return SearchSample(source, rows, row_indices[order])

    def _score(
        self, state: PrimalState, fit: PrimalFit, penalty: Penalty, source: Source, rows: Rows
    ) -> tuple[Scores | None, bool]:
        assert rows.groups is not None
        in_large, parts, fits = self._is_large.take(rows.groups), [], {}
        if not in_large.all():
            task = partial(_score_small_groups, self._scaler, fit, state.responses.means)
            parts += self._scan(task, source, rows[~in_large] if in_large.any() else rows, state)
        if in_large.any():
            groups, rows = rows.groups[in_large], replace(rows, groups=None)[in_large]
            starts = find_group_starts(groups)
            for group, gram, sums in self._iterate_group_sums(state, groups[starts].tolist()):
                if (downdated := self._downdate(state, group, gram, sums, penalty)) is None:
                    return None, False
                fits[group] = downdated
            # One pass over X, in its own order, scores all the groups.
            runs = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
            rows = replace(rows, parts=runs)[np.argsort(rows.index, kind="stable")]
            ordered_fits = [fits[group] for group in groups[starts].tolist()]
            large_task = partial(_score_large_groups, self._scaler, ordered_fits)
            parts += self._scan(large_task, source, rows, state)
        is_accurate = all(each.is_accurate for each in fits.values())
        return concatenate_scores(self._runtime.backend, parts), is_accurate

    def _iterate_group_sums(
        self, state: PrimalState, groups: list[int]
    ) -> Iterator[tuple[int, Device, Device]]:
        """Yield each group's Gram matrix and response sums. A pass sums as many as fit."""
        design, responses, grams = self._design, state.responses, self._group_grams
        assert responses.sums is not None
        yield from ((each, grams[each], responses.sums[each]) for each in groups if each in grams)
        remaining = [group for group in groups if group not in grams]
        for span in split_range(
            len(remaining), _count_groups_per_pass(design, self._runtime.memory)
        ):
            values = responses.values[design.duplicates.first_indices]
            rows = replace(design.distinct, labels=values, parts=self._groups)
            parts = self._sum_parts(rows[np.isin(self._groups, remaining[span])], responses, True)
            yield from ((group, sums.gram, sums.response_sums) for group, sums in parts.items())

    def _downdate(
        self, state: PrimalState, group: int, gram: Device, sums: Device, penalty: Penalty
    ) -> _DowndatedFit | None:
        backend, dtype, distinct = self._runtime.backend, self._scaler.dtype, self._design.distinct
        means, weight = state.responses.means, self._group_weights[group]
        members = np.flatnonzero(self._groups == group)
        values, weights = state.responses.values[distinct.index[members]], distinct.weights[members]
        totals = sum_by_group(values, len(means), weights, np.zeros(len(members), np.intp), 1)[:, 0]
        remaining_weight = float(1 / self._design.inverse_weight - weight)
        center = -sums[-1] / remaining_weight  # of the remaining rows, since all rows sum to zero
        products = state.products - center_products(sums, state.means)
        products += backend.to_device(totals - means * weight)[:, None] * center
        downdated, center = self._gram.matrix - gram, center.astype(dtype)[:, None]
        backend.add_gram(downdated, center, -remaining_weight)
        if (factor := self._gram.factorize(penalty, downdated)) is None:
            return None
        coefficients = solve_with_factor(backend, products.astype(dtype), factor.U)
        offsets = backend.multiply(coefficients, center)
        return _DowndatedFit(coefficients, offsets, factor.is_accurate)


def _mark_large_groups(design: Design) -> Host:
    assert design.groups is not None
    return np.bincount(design.groups) > max(_LARGE_GROUP_ROWS, design.source.shape[1])


def _count_groups_per_pass(design: Design, memory: Memory) -> int:
    """A further pass costs nothing if X is in memory."""
    count = memory.read_chunk_bytes // design.source.shape[1] ** 2
    return 1 if design.source.in_memory else max(count, _SEARCH_GROUPS)


def _score_large_groups(
    scaler: Scaler, fits: list[_DowndatedFit], blocks: Iterable[RowBlock]
) -> list[Scores]:
    parts = []
    for part, run in groupby(blocks, RowBlock.get_part_index):
        coefficients, offsets, _ = fits[part]
        scored = score_blocks(scaler, coefficients, run)
        parts += [Scores(row_indices, values - offsets) for row_indices, values in scored]
    return parts


def _score_small_groups(
    scaler: Scaler, fit: PrimalFit, means: Host, blocks: Iterable[RowBlock]
) -> list[Scores]:
    backend, u, parts = scaler.backend, float(np.sqrt(fit.inverse_weight)), []
    for X, rows in blocks:
        block = GroupBlock.from_rows(backend, rows, means, fit.inverse_weight, X.shape[1])
        Z, roots = scaler.apply(X, block.root_weights), block.root_weights
        fitted, minus_ones = backend.multiply(fit.coefficients, Z.T), -backend.xp.ones(len(rows))
        residuals = add_responses(backend, fitted, minus_ones, roots, block.responses, fit.means)
        V = backend.multiply_triangular(Z, fit.U)
        scores = block.compute_scores(backend, fit.means, residuals, V, u, 1.0, -1.0)
        parts.append(Scores(rows.index, scores))
    return parts
