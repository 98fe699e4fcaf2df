"""Conjugate gradients for folds that have each selected their own columns."""

from typing import Any

import numpy as np

from preval._problem.problem import Problem
from preval._ridge.cg.solver import MAX_ITERATIONS, ConjugateGradientSolver, IterativeState
from preval._ridge.factor import Penalty
from preval._ridge.solver import RidgeResult, Solution
from preval._runtime.runtime import Runtime
from preval._utils.types import Device, Host


class ColumnSelectionSolver(ConjugateGradientSolver):
    def __init__(
        self, problem: Problem, runtime: Runtime, dtype: np.dtype[Any], folds: Host, variances: Host
    ) -> None:
        """``variances`` is (folds + 1, p): each column's prior variance by fold, then for all."""
        self._given_folds, self._variances = folds, variances / variances.mean()
        super().__init__(problem, runtime, dtype)

    def finish(
        self, state: IterativeState, solution: Solution, is_scored: Host | None
    ) -> RidgeResult | None:
        """The folds' mean would use all their columns, so the model is a further fit to all rows.

        It cannot be refined, since each fold of that would have to select its own columns too.
        """
        penalty, no_fold = solution.penalty, np.array([len(self._variances) - 1])
        result = super().finish(state, solution, is_scored)
        iteration = self._start_iteration(state, penalty, no_fold)
        if result is None or not iteration.solve(penalty.size, MAX_ITERATIONS):
            return None
        coefficients = self._multiply_transposed(iteration.dual, penalty, no_fold).T
        return RidgeResult(self._runtime.backend.xp.ascontiguousarray(coefficients), result.scores)

    def _assign_folds(self) -> Host:
        return self._given_folds

    def _get_penalty_factors(self, penalty: Penalty) -> Host:
        mean_variances = np.maximum(self._variances.mean(axis=0), 1e-12)
        return np.asarray(super()._get_penalty_factors(penalty) / mean_variances)

    def _get_prior_variances(self, penalty: Penalty, folds: Host, response_count: int) -> Device:
        variances = self._variances[folds] / super()._get_penalty_factors(penalty)
        by_column = variances.T.astype(self._scaler.dtype).repeat(response_count, axis=1)
        return self._runtime.backend.to_device(by_column)
