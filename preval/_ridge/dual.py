"""Ridge through the Gram matrix of the rows, for wide data. The dual coefficients are A = M⁻¹Ỹ."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from preval._problem.dependence.points import GramPoints, Points, SampledPoints
from preval._problem.design import Design
from preval._problem.problem import Problem
from preval._problem.splitter import SearchSample
from preval._ridge.factor import Penalty, has_eigenvalue_below, solve_with_factor
from preval._ridge.groups import GroupBlock, shrink_for_groups
from preval._ridge.responses import Responses, add_responses, unpack_responses
from preval._ridge.row_gram import RowFactor, RowGram
from preval._ridge.scores import Scores
from preval._ridge.solver import RidgeResult, Solution
from preval._runtime.memory import Memory
from preval._runtime.runtime import Runtime
from preval._sources.sizing import is_wide
from preval._utils.types import Device, Host

_MAX_WEIGHT_LEAK = 0.1  # of the scores' norm: it adds at most 0.04 to the accuracy on noise


class _State(NamedTuple):
    responses: Responses
    values: Device
    means: Device
    centered: Device
    """Ỹ: the centered responses, times √w."""
    held_weights: Host
    inverse_remainders: Device
    """One over the fraction of the total weight that remains without each row."""
    groups: GroupBlock | None


class DualSolver:
    bulk_fraction = 1.0

    def __init__(self, problem: Problem, runtime: Runtime, dtype: np.dtype[Any]) -> None:
        design, self.problem, self._backend = problem.design, problem, runtime.backend
        self.gram = RowGram(design, runtime, dtype)
        self.sample = SearchSample(design.source, design.distinct, design.distinct.index)
        self._has_uneven_weights = bool(np.ptp(design.distinct.weights))

    @staticmethod
    def supports(design: Design) -> bool:
        return design.source.has_columns and is_wide(len(design.distinct), design.source.shape[1])

    @staticmethod
    def estimate_bytes(problem: Problem, memory: Memory, itemsize: int) -> float:
        design, n = problem.design, len(problem.design.distinct)
        matrix_count = 2 if design.scaling.penalty_factors is None else 4  # each with its factor
        max_size = 0 if design.groups is None else int(np.bincount(design.groups).max())
        return itemsize * (matrix_count * n * n + max_size * (n + 8 * max_size))

    def update_groups(self, problem: Problem) -> bool:
        self.problem = problem
        return True

    def get_sampled_points(self) -> SampledPoints:
        return SampledPoints(
            self.get_points(), self.sample.row_indices, np.ones(len(self.sample.rows))
        )

    def get_points(self) -> Points:
        return GramPoints(self._backend, self.gram.matrix, self.gram.root_weights)

    def has_eigenvalue_below(self, threshold: float) -> bool:
        return has_eigenvalue_below(self._backend, self.gram.matrix, threshold)

    def sample_rows(self, size: float) -> Host:
        return self.sample.rows.weights

    def project(self, responses: Responses) -> Responses:
        return responses

    def prepare(self, responses: Responses, held_weights: Host) -> _State:
        backend, design, roots = self._backend, self.problem.design, self.gram.root_weights
        packed, count = responses.values[design.duplicates.first_indices], len(responses.means)
        values = backend.to_device(unpack_responses(packed, count))
        means = backend.to_device(responses.means)
        zeros = backend.xp.zeros((count, len(packed)), self.gram.scaler.dtype)
        centered, groups = add_responses(backend, zeros, roots, roots, values, means), None
        if design.groups is not None:
            rows = replace(design.distinct, labels=packed, groups=design.groups)
            groups = GroupBlock.from_rows(
                backend, rows, responses.means, design.inverse_weight, len(rows)
            )
        held_weights = held_weights[design.duplicates.first_indices]
        inverse_remainders = backend.to_device(1 / (1 - held_weights * design.inverse_weight))
        return _State(responses, values, means, centered, held_weights, inverse_remainders, groups)

    def solve(self, state: _State, penalty: Penalty) -> Solution | None:
        if (inverse := self.gram.factorize(penalty)) is None:
            return None
        dual = solve_with_factor(self._backend, state.centered, inverse.factor.U)
        scores = self._compute_holdout_scores(state, inverse, penalty, dual.copy())
        if self._has_uneven_weights:
            self._remove_weight_leak(state, scores, state.centered - penalty.size * dual)
        return Solution(penalty, scores, dual, inverse.factor.is_accurate, inverse.residual_freedom)

    def finish(self, state: _State, solution: Solution, is_scored: Host | None) -> RidgeResult:
        design, penalty, dual = self.problem.design, solution.penalty, solution.factors
        coefficients = self.gram.compute_coefficients(dual, penalty)
        if design.groups is not None:  # the residuals are λA
            explained = (state.centered - penalty.size * dual) * state.centered
            coefficients = shrink_for_groups(
                design, state.responses, penalty, coefficients, explained
            )
        return RidgeResult(coefficients, Scores(self.sample.row_indices, solution.scores))

    def _compute_holdout_scores(
        self, state: _State, inverse: RowFactor, penalty: Penalty, dual: Device
    ) -> Device:
        """Overwrite ``dual`` with the scores."""
        backend, design = self._backend, self.problem.design
        if state.groups is not None:
            u, U = float(np.sqrt(design.inverse_weight * inverse.padding)), inverse.factor.U
            return state.groups.compute_scores(backend, state.means, dual, U, u, 0.0, 1.0)
        # Holding out a fraction r of a row divides its residual λA/√w by 1 − r + r·λ·N.
        weights = design.distinct.weights
        fractions = state.held_weights / weights
        divisors = (1 - fractions) / penalty.size + fractions * inverse.diagonal
        gain, own = backend.to_device(-1 / (weights**0.5 * divisors)), state.inverse_remainders
        return add_responses(backend, dual, gain, own, state.values, state.means)

    def _remove_weight_leak(self, state: _State, scores: Device, fitted: Device) -> None:
        """Scores are relative to the weighted mean, which holding out a heavy row shifts.

        That leaks its label. The leak is of order 1/n, so it matters only where the rows are almost
        orthogonal and the scores are tiny. ``fitted`` holds the in-sample scores times √w.
        """
        backend, weights, m = self._backend, state.held_weights, state.responses.output_count
        excess = backend.to_device((weights - weights.mean()) * self.problem.design.inverse_weight)
        leak = ((fitted / self.gram.root_weights - scores) * excess).astype(scores.dtype)
        leaked, total = (
            backend.squared_norms(A).reshape(-1, m).sum(axis=1) for A in (leak, scores)
        )
        scores -= leak * (leaked > _MAX_WEIGHT_LEAK**2 * total).repeat(m)[:, None]
