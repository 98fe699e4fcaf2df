"""Ridge by conjugate gradients, with K-fold scores. The λ search uses only some of the folds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from preval._problem.dependence.points import Points, SampledPoints, SketchPoints
from preval._problem.design import Design
from preval._problem.problem import Problem
from preval._problem.scaling import Scaler
from preval._problem.splitter import SearchSample
from preval._ridge.cg.iteration import FoldIteration
from preval._ridge.cg.low_rank import LowRankGram, approximate_gram, sketch_rows
from preval._ridge.cg.products import BLOCK_DEPTH, is_compressed, make_products
from preval._ridge.factor import Penalty, ResidualFreedom, invert_gram_diagonal
from preval._ridge.responses import Responses, unpack_responses
from preval._ridge.scores import Scores
from preval._ridge.solver import GramInverse, RidgeResult, Solution
from preval._runtime.memory import Memory
from preval._runtime.runtime import Runtime
from preval._utils.arrays import split_range
from preval._utils.types import Device, Host

_MIN_FOLDS, _MAX_FOLDS = 4, 16
_MAX_WIDTH = 48  # right-hand sides: more leave the cache, and a sparse product gains nothing
_REGISTER_WIDTH = 16  # fewer right-hand sides cost no less
RESPONSES_PER_BATCH = 6  # where there are many targets
_MIN_SKETCH, _MAX_SKETCH = 64, 256  # the minimum is enough for the distances between rows
_SEARCH_ITERATIONS, MAX_ITERATIONS = 200, 1000
_SEARCH_FRACTION = 0.8  # of the usual search sample: a further fold costs more than its rows do
_VECTOR_COUNT = 12  # the iteration's arrays of one column for each fold and response


@dataclass
class IterativeState:
    centered: Device
    """(n, responses)."""
    held_weights: Host
    warm_start: tuple[bool, FoldIteration] | None = None
    """The last iteration, and whether it used penalty factors."""


class ConjugateGradientSolver:
    def __init__(self, problem: Problem, runtime: Runtime, dtype: np.dtype[Any]) -> None:
        design, backend = problem.design, runtime.backend
        self._runtime, self._scaler = runtime, Scaler.from_scaling(design.scaling, backend, dtype)
        with runtime.progress.report_stage("sketch"):
            self._products = make_products(design, runtime, self._scaler)
            shape = design.source.shape[1], _choose_sketch_width(design)
            self._sketch = sketch_rows(self._products, backend, *shape, dtype)
        self._approximations: dict[bool, LowRankGram] = {}
        self.update_groups(problem)

    @staticmethod
    def supports(design: Design) -> bool:
        return design.solver == "cg"

    @staticmethod
    def estimate_bytes(problem: Problem, memory: Memory, itemsize: int) -> float:
        n, p = problem.design.source.shape
        design = problem.design
        width = _count_concurrent_folds(problem) * _count_concurrent_responses(problem)
        sketch = _choose_sketch_width(design)
        entries: float = (_VECTOR_COUNT * width + 6 * sketch) * n + 3 * max(width, sketch) * p
        if is_compressed(design):  # two copies, and as much again while they are made
            return (entries + 6 * design.source.density * n * p) * itemsize
        return (entries + 3 * max(BLOCK_DEPTH * width, sketch) * p) * itemsize

    @property
    def bulk_fraction(self) -> float:
        return self._approximate_gram(Penalty(0)).residual_fraction

    def update_groups(self, problem: Problem) -> bool:
        self.problem, design = problem, problem.design
        self._folds = self._assign_folds()
        row_counts = np.bincount(self._folds).cumsum()
        count = int(np.searchsorted(row_counts, _SEARCH_FRACTION * problem.search_size)) + 1
        count = max(count, _REGISTER_WIDTH // _count_concurrent_responses(problem))
        self._search_folds = np.arange(min(count, len(row_counts)))
        rows = design.distinct[self._folds < count]
        self.sample = SearchSample(design.source, rows, rows.index)
        return True

    def get_sampled_points(self) -> SampledPoints:
        row_indices = self.problem.design.distinct.index
        return SampledPoints(self.get_points(), row_indices, np.ones(len(row_indices)))

    def get_points(self) -> Points:
        backend, coordinates = self._runtime.backend, self._sketch[:, :_MIN_SKETCH]
        return SketchPoints(backend, backend.xp.ascontiguousarray(coordinates, np.float32))

    def has_eigenvalue_below(self, threshold: float) -> bool:
        """Unknown. Like a residual freedom of 0, False keeps the search from probing."""
        return False

    def sample_rows(self, size: float) -> Host:
        return self.problem.design.distinct.weights

    def project(self, responses: Responses) -> Responses:
        return responses

    def prepare(self, responses: Responses, held_weights: Host) -> IterativeState:
        first, count = self.problem.design.duplicates.first_indices, len(responses.means)
        values = unpack_responses(responses.values[first], count)
        values = values[:, None] == np.arange(count) if values.ndim == 1 else values.T
        centered = (values - responses.means).astype(self._scaler.dtype, order="C")
        return IterativeState(self._runtime.backend.to_device(centered), held_weights[first])

    def solve(self, state: IterativeState, penalty: Penalty) -> Solution | None:
        uses_factors, folds = penalty.uses_penalty_factors, self._search_folds
        if state.warm_start is None or state.warm_start[0] != uses_factors:
            state.warm_start = uses_factors, self._start_iteration(state, penalty, folds)
        iteration = state.warm_start[1]
        if not iteration.solve(penalty.size, _SEARCH_ITERATIONS):
            state.warm_start = None
            return None
        scores = self._get_scores(iteration, folds)[1]
        return Solution(penalty, scores, iteration.sum_duals(), True, ResidualFreedom(0))

    def finish(
        self, state: IterativeState, solution: Solution, is_scored: Host | None
    ) -> RidgeResult | None:
        design, backend, penalty = self.problem.design, self._runtime.backend, solution.penalty
        state.warm_start, dual, fold_count = None, solution.factors, int(self._folds.max()) + 1
        scores = backend.xp.empty(state.centered.shape[::-1], self._scaler.dtype)
        searched = np.flatnonzero(self._folds < len(self._search_folds))
        scores[:, backend.to_device(searched)] = solution.scores
        remaining = np.arange(len(self._search_folds), fold_count)
        self._runtime.progress.set_stage("folds")
        spans = [*split_range(len(remaining), _count_concurrent_folds(self.problem))]
        for span in self._runtime.progress.track(spans):
            iteration = self._start_iteration(state, penalty, remaining[span])
            if not iteration.solve(penalty.size, MAX_ITERATIONS):
                return None
            rows, values = self._get_scores(iteration, remaining[span])
            scores[:, backend.to_device(rows)], dual = values, dual + iteration.sum_duals()
            del iteration  # before the next one is allocated
        # The folds' mean has seen every row, and is as large as the fits that were calibrated.
        coefficients = self._multiply_transposed(dual / fold_count, penalty, self._folds[:1])
        U, freedom = invert_gram_diagonal(design, penalty)
        inverse = GramInverse(backend.to_device(U.astype(self._scaler.dtype)), freedom, None)
        coefficients = backend.xp.ascontiguousarray(coefficients.T)
        return RidgeResult(coefficients, Scores(design.distinct.index, scores), inverse)

    def _assign_folds(self) -> Host:
        return self.problem.assign_folds(count_folds(self.problem))

    def _start_iteration(
        self, state: IterativeState, penalty: Penalty, folds: Host
    ) -> FoldIteration:
        """A row of several observations loses only one, as with the other solvers."""
        weights = self.problem.design.distinct.weights
        held = (self._folds[:, None] == folds) * state.held_weights[:, None]
        training_weights = weights[:, None] - held
        training_weights[training_weights < 1e-12 * held] = 0  # rounding
        variances = self._get_prior_variances(penalty, folds, state.centered.shape[1])
        products = self._products

        def multiply_gram(A: Device) -> Device:
            coefficients = products.multiply_transposed(A)
            return products.multiply(
                coefficients if variances is None else coefficients * variances
            )

        backend, low_rank = self._runtime.backend, self._approximate_gram(penalty)
        return FoldIteration(
            backend, multiply_gram, low_rank, state.centered, weights, training_weights
        )

    def _multiply_transposed(self, dual: Device, penalty: Penalty, folds: Host) -> Device:
        """Return the (p, responses) coefficients of a dual solution."""
        coefficients = self._products.multiply_transposed(dual)
        variances = self._get_prior_variances(penalty, folds, dual.shape[1])
        return coefficients if variances is None else coefficients * variances

    def _get_scores(self, iteration: FoldIteration, folds: Host) -> tuple[Host, Device]:
        """Return the rows of consecutive folds, and their (responses, rows) held-out scores."""
        backend = self._runtime.backend
        rows = np.flatnonzero((self._folds >= folds[0]) & (self._folds <= folds[-1]))
        positions = rows * len(folds) + self._folds.take(rows) - folds[0]
        fitted = iteration.fitted.reshape(len(self._folds) * len(folds), -1)
        return rows, backend.xp.ascontiguousarray(fitted.take(backend.to_device(positions), 0).T)

    def _approximate_gram(self, penalty: Penalty) -> LowRankGram:
        if (key := penalty.uses_penalty_factors) not in self._approximations:
            design, backend = self.problem.design, self._runtime.backend
            # The intercept takes one more column.
            rank = (_REGISTER_WIDTH if is_compressed(design) else self._sketch.shape[1]) - 1
            rank = max(min(rank, min(len(design.distinct), design.varying_columns) // 4), 1)
            scales = self._get_penalty_factors(penalty) ** -0.5
            self._approximations[key] = approximate_gram(
                self._products, backend, self._sketch, rank, scales
            )
        return self._approximations[key]

    def _get_penalty_factors(self, penalty: Penalty) -> Host:
        return penalty.get_factors(self.problem.design.scaling)

    def _get_prior_variances(self, penalty: Penalty, folds: Host, response_count: int) -> Device:
        """Return each column's weight in these folds' Gram matrices, or None if all are 1."""
        if not penalty.uses_penalty_factors:
            return None
        variances = 1 / self._get_penalty_factors(penalty)[:, None]
        return self._runtime.backend.to_device(variances.astype(self._scaler.dtype))


def count_folds(problem: Problem) -> int:
    """Few responses leave a vector register partly empty, which more folds fill at little cost."""
    width = RESPONSES_PER_BATCH if problem.is_multitarget else problem.response_count
    return min(max(_MAX_WIDTH // width, _MIN_FOLDS), _MAX_FOLDS)


def _choose_sketch_width(design: Design) -> int:
    """Reading dense X is slow, so each dominant direction that the sketch finds saves time."""
    width = 0 if is_compressed(design) else min(design.source.shape) // 2048 * _MIN_SKETCH
    return min(max(width, _MIN_SKETCH), _MAX_SKETCH)


def _count_concurrent_responses(problem: Problem) -> int:
    count = problem.response_count
    return min(count, RESPONSES_PER_BATCH) if problem.is_multitarget else count


def _count_concurrent_folds(problem: Problem) -> int:
    """Where reading X is the cost, every fold shares each pass."""
    count = count_folds(problem)
    if not is_compressed(problem.design):
        return count
    return min(max(_MAX_WIDTH // _count_concurrent_responses(problem), 1), count)
