"""Ridge through the Gram matrix of the columns, for tall data.

Each λ is scored exactly on a sample of the rows, and only the selected one on all of them.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.features import read_block
from preval._problem.dependence.points import Points, SampledPoints, SketchPoints
from preval._problem.design import Design
from preval._problem.problem import Problem
from preval._problem.scaling import Scaler
from preval._problem.splitter import SearchSample
from preval._ridge.column_gram import ColumnGram
from preval._ridge.factor import Penalty, has_eigenvalue_below, solve_with_factor
from preval._ridge.groups import shrink_for_groups
from preval._ridge.leverages import LeverageSketch, compute_leverages
from preval._ridge.responses import Responses, add_responses, unpack_responses
from preval._ridge.scores import Scores, concatenate_scores
from preval._ridge.sketches import choose_sketched_rows, concatenate_sketches, sketch_all_rows
from preval._ridge.solver import GramInverse, RidgeResult, Solution
from preval._ridge.sums import ALL_ROWS, RowSums, center_products, merge_parts, sum_parts
from preval._runtime.memory import Memory
from preval._runtime.runtime import Runtime
from preval._sources.arrays import ArraySource, stack_rows
from preval._sources.blocks import RowBlock, Rows, RowTask, Source
from preval._sources.sizing import compute_block_length
from preval._utils.types import Device, Host


class PrimalState(NamedTuple):
    responses: Responses
    means: Device
    products: Device
    """ỸᵀZ."""
    held_weights: Host
    sample_rows: Rows
    """The search sample, with its responses and held-out weights."""


class PrimalFit(NamedTuple):
    """The fit to all rows for one λ. It is all that a worker needs in order to score its rows."""

    coefficients: Device
    U: Device
    means: Device
    inverse_weight: float
    sketch: LeverageSketch | None = None


class PrimalSolver:
    bulk_fraction = 1.0
    sample: SearchSample
    _gram: ColumnGram

    def __init__(self, problem: Problem, runtime: Runtime, dtype: np.dtype[Any]) -> None:
        self.problem, self._design, self._runtime = problem, problem.design, runtime
        self._scaler = Scaler.from_scaling(problem.design.scaling, runtime.backend, dtype)
        self._has_gram = False

    @staticmethod
    def supports(design: Design) -> bool:
        return design.groups is None

    @staticmethod
    def estimate_bytes(problem: Problem, memory: Memory, itemsize: int) -> float:
        # G, and the factors of this λ and of the best. Penalty factors have a best of their own.
        matrix_count = 3 if problem.design.scaling.penalty_factors is None else 4
        p = problem.design.source.shape[1]
        return matrix_count * p**2 * itemsize + 2 * _estimate_sample_bytes(problem, memory)

    def update_groups(self, problem: Problem) -> bool:
        return False  # the search sample would split the new groups

    def get_sampled_points(self) -> SampledPoints:
        backend = self._runtime.backend
        row_indices, coordinates = concatenate_sketches(backend, self._sketches)
        probabilities = self._sketch_probabilities[self.problem.labels[row_indices]]
        return SampledPoints(SketchPoints(backend, coordinates), row_indices, probabilities)

    def get_points(self) -> Points:
        points, row_indices, _ = self.get_sampled_points()
        is_complete = np.array_equal(row_indices, self._design.distinct.index)
        return points if is_complete else sketch_all_rows(self._design, self._runtime, self._scaler)

    def has_eigenvalue_below(self, threshold: float) -> bool:
        return has_eigenvalue_below(self._runtime.backend, self._gram.matrix, threshold)

    def sample_rows(self, size: float) -> Host:
        return self.problem.row_splitter.sample(self._design.distinct.weights, size)

    def project(self, responses: Responses) -> Responses:
        rows = replace(self._design.rows, labels=responses.values, parts=self._get_parts())
        if self._has_gram:
            parts = self._sum_parts(rows, responses, needs_gram=False)
        else:
            parts = self._compute_gram(rows, responses)
        sums = {part: part_sums.response_sums for part, part_sums in parts.items()}
        sums[ALL_ROWS] = _add_arrays([*sums.values()])
        return responses._replace(sums=sums)

    def prepare(self, responses: Responses, held_weights: Host) -> PrimalState:
        assert responses.sums is not None
        backend = self._runtime.backend
        source, rows, row_indices = self.sample
        means = backend.to_device(responses.means)
        products = center_products(responses.sums[ALL_ROWS], means).astype(self._scaler.dtype)
        values, weights = responses.values[row_indices], held_weights.take(row_indices)
        if isinstance(source, ArraySource) and source.in_memory and rows.groups is None:
            values = backend.to_device(unpack_responses(values, len(means)))  # once for all λ
            values = values.astype(self._scaler.dtype, copy=False).T if values.ndim > 1 else values
            weights = backend.to_device(weights)
        rows = replace(rows, weights=weights, labels=values)
        return PrimalState(responses, means, products, held_weights, rows)

    def solve(self, state: PrimalState, penalty: Penalty) -> Solution | None:
        if (factor := self._gram.factorize(penalty)) is None:
            return None
        backend, design = self._runtime.backend, self._design
        freedom, sketch = self._gram.compute_residual_freedom(factor, penalty), None
        if design.groups is None and not self.problem.is_exact:
            mean_leverage = 1 - freedom.trace / len(design.distinct)
            sketch = LeverageSketch.from_factor(backend, factor.U, mean_leverage)
        coefficients = solve_with_factor(backend, state.products, factor.U)
        fit = PrimalFit(coefficients, factor.U, state.means, design.inverse_weight, sketch)
        scores, is_accurate = self._score(
            state, fit, penalty, self.sample.source, state.sample_rows
        )
        if scores is None:
            return None
        is_accurate &= factor.is_accurate and self._gram.are_leverages_accurate(penalty)
        return Solution(penalty, scores.values, fit, is_accurate, freedom)

    def finish(
        self, state: PrimalState, solution: Solution, is_scored: Host | None
    ) -> RidgeResult | None:
        design, fit, penalty = self._design, solution.factors, solution.penalty
        scores: Scores | None = Scores(self.sample.row_indices, solution.scores)
        if len(self.sample.rows) < len(design.distinct):
            rows = replace(design.rows, weights=state.held_weights, labels=state.responses.values)
            rows = rows[design.duplicates.first_indices]
            rows = rows if is_scored is None else rows[is_scored]
            rows = rows if design.groups is None else design.sort_by_group(rows)[0]
            self._runtime.progress.set_stage("held-out scores")
            scores, _ = self._score(state, fit, penalty, design.source, rows)
        if scores is None:
            return None
        coefficients = fit.coefficients
        if design.groups is not None:
            explained = coefficients * state.products
            coefficients = shrink_for_groups(
                design, state.responses, penalty, coefficients, explained
            )
        freedom = max(len(design.distinct) - 1 - solution.residual_freedom.trace, 0)
        return RidgeResult(
            coefficients, scores, GramInverse(fit.U, freedom, self.sample, fit.sketch)
        )

    def _get_parts(self) -> Host | None:
        """Return each row's part, if some rows are summed separately."""
        return None

    def _compute_gram(self, rows: Rows, responses: Responses) -> dict[int, RowSums]:
        """Also draw the search sample and the sketches, in the same pass."""
        design, runtime = self._design, self._runtime
        weights = design.scatter_to_rows(self._compute_search_weights())
        self._sketch_probabilities, is_sketched = choose_sketched_rows(self.problem)
        is_copied = _estimate_sample_bytes(self.problem, runtime.memory) > 0
        rows = replace(rows, sampled=weights > 0 if is_copied else None, sketched=is_sketched)
        parts = self._sum_parts(rows, responses, needs_gram=True)
        grams, _, blocks, sketches = zip(*parts.values(), strict=True)
        self._gram, self._has_gram = ColumnGram(design, runtime.backend, _add_arrays(grams)), True
        self._sketches = [sketch for part in sketches for sketch in part]
        self.sample = self._build_sample(weights, [block for part in blocks for block in part])
        return parts

    def _compute_search_weights(self) -> Host:
        """Return the distinct rows' weights in the λ search."""
        size, weights = self.problem.search_size, self._design.distinct.weights
        return weights if len(weights) <= 2 * size else self.sample_rows(size)

    def _build_sample(self, weights: Host, copied_blocks: list[RowBlock]) -> SearchSample:
        source, row_indices = self._design.source, np.flatnonzero(weights > 0)
        if copied_blocks:
            source = ArraySource(stack_rows([block.X for block in copied_blocks]))
            row_indices = np.concatenate([block.rows.index for block in copied_blocks])
        elif _is_worth_gathering(source, len(row_indices), self._runtime.memory):
            assert isinstance(source, ArraySource)
            source = ArraySource(read_block(source.X, row_indices))
        index = row_indices if source is self._design.source else np.arange(len(row_indices))
        return SearchSample(source, Rows(index, weights[row_indices]), row_indices)

    def _sum_parts(self, rows: Rows, responses: Responses, needs_gram: bool) -> dict[int, RowSums]:
        source, count = self._design.source, len(responses.means)
        self._runtime.progress.set_stage("Gram matrix")
        length = compute_block_length(self._runtime, source, source.shape[1], count)
        task = partial(sum_parts, self._scaler, count, needs_gram)
        return source.reduce_rows(task, merge_parts, rows, length)

    def _score(
        self, state: PrimalState, fit: PrimalFit, penalty: Penalty, source: Source, rows: Rows
    ) -> tuple[Scores | None, bool]:
        """Score rows whose weights are those to hold out. Also return if refits were accurate."""
        parts = self._scan(partial(_compute_loo_scores, self._scaler, fit), source, rows, state)
        return concatenate_scores(self._runtime.backend, parts), True

    def _scan(
        self, task: RowTask[list[Scores]], source: Source, rows: Rows, state: PrimalState
    ) -> list[Scores]:
        p = source.shape[1]
        length = self._runtime.memory.compute_block_length(p + len(state.means), p)
        return source.reduce_rows(task, add, rows, length)


def _add_arrays(arrays: Any) -> Device:
    return sum(arrays[1:], arrays[0])


def _estimate_sample_bytes(problem: Problem, memory: Memory) -> float:
    """Return the size of the λ search's copy of its rows, or 0 if it reads them in place."""
    source, size, n = problem.design.source, problem.search_size, len(problem.design.distinct)
    is_sampled = n > 2 * size
    size_in_bytes = _estimate_row_bytes(source) * (size if is_sampled else n)
    if source.in_memory or problem.is_exact:  # then a copy only saves gathering the rows each time
        return size_in_bytes if is_sampled and size_in_bytes < memory.read_chunk_bytes else 0
    return size_in_bytes


def _is_worth_gathering(source: Source, row_count: int, memory: Memory) -> bool:
    """Once duplicates are merged, each λ would otherwise gather the distinct rows."""
    is_subset = isinstance(source, ArraySource) and source.in_memory and row_count < source.shape[0]
    return is_subset and row_count * _estimate_row_bytes(source) < memory.read_chunk_bytes


def _estimate_row_bytes(source: Source) -> float:
    return source.shape[1] * source.density * source.dtype.itemsize


def _compute_loo_scores(scaler: Scaler, fit: PrimalFit, blocks: Iterable[RowBlock]) -> list[Scores]:
    backend, parts = scaler.backend, []
    for X, rows in blocks:
        assert rows.labels is not None
        Z, weights = scaler.apply(X), backend.to_device(rows.weights)
        fitted = backend.multiply(fit.coefficients, Z.T)
        if fit.sketch is None:
            leverages = compute_leverages(backend, Z, fit.U) * weights
        else:
            leverages = fit.sketch.estimate(backend, Z) * weights
            if len(high := np.flatnonzero(backend.to_host(fit.sketch.mark_inaccurate(leverages)))):
                indices = backend.to_device(high)
                exact = compute_leverages(backend, scaler.apply(X[high]), fit.U)
                leverages[indices] = exact * weights[indices]
        remainder = 1 - weights * fit.inverse_weight
        # (y − π)/remainder − (y − π − fitted)·gain, in a form where nothing cancels at large λ.
        gain = 1 / backend.xp.maximum(remainder - leverages, 1e-15)
        own = -gain * leverages / remainder
        responses = backend.to_device(unpack_responses(rows.labels, len(fitted)))
        scores = add_responses(backend, fitted, gain, own, responses, fit.means)
        parts.append(Scores(rows.index, scores))
    return parts
