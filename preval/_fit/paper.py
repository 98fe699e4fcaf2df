"""The published algorithm, on the same solvers and the same loop over λ.

Its targets are ±1 less their means b₀, which is twice our centered indicators. So its held-out
predictions are twice our scores, once the intercept is a penalized column like any other.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import minimize

from preval._fit.context import Context, build_solver
from preval._fit.export import unscale_coefficients
from preval._fit.outputs.model import FitSummary, FittedModel, build_fitted_model
from preval._fit.penalty.search import GridSearch
from preval._fit.penalty.trials import Trials, run_trials
from preval._fit.plan import describe_failure, make_plans
from preval._inputs.features import read_block
from preval._inputs.options import Options
from preval._optimize.newton import Derivatives, minimize_newton
from preval._problem.dataset import Dataset
from preval._problem.duplicates import Duplicates
from preval._problem.preparation import build_problem
from preval._problem.problem import Problem
from preval._problem.scaling import Scaling
from preval._ridge.factor import Penalty
from preval._ridge.responses import Responses
from preval._ridge.solver import Solution
from preval._runtime.runtime import Runtime
from preval._sources.arrays import ArraySource
from preval._sources.sizing import is_wide
from preval._utils.arrays import is_sparse
from preval._utils.types import Device, Host, Matrix
from preval.backend import Backend, Targets

# The paper's settings: its penalties, and the standard deviation under which it drops a column.
_LAMBDAS = np.logspace(-3, 3, 10)
_MIN_DEVIATION = 1e-6
_MAX_COPIED_ENTRIES = 1 << 23  # whose copy is no larger than a few blocks
_MAX_NEWTON_STEPS, _FINAL_STEP_LENGTH = 10, 0.03  # a step of so many logits leaves under 0.001
_MIN_CURVATURE = 1e-4  # BFGS stops at a slope of 1e-5, which is then within 0.1 of the minimum


def fit_paper(
    X: Matrix, clip: float, data: Dataset, options: Options, runtime: Runtime
) -> FittedModel:
    """``clip`` bounds the logits."""
    X = X if data.nonempty_columns is None else X[:, data.nonempty_columns]
    problem = _prepare_problem(X, data, runtime)
    for plan in make_plans(problem, options, runtime.memory):
        if result := _fit_with_plan(problem, clip, Context(options, runtime, plan)):
            coef, intercept, summary = result
            if problem.k == 2:
                coef, intercept = coef[1:] - coef[:1], intercept[1:] - intercept[:1]
            return build_fitted_model(data, data.y.values, coef, intercept, summary, None)
        if not plan.has_fallback:
            break
    raise ValueError(describe_failure(plan, options.lambdas))


def _fit_with_plan(
    problem: Problem, clip: float, context: Context
) -> tuple[Host, Host, FitSummary] | None:
    options, (backend, _, _), plan = context
    design = problem.design
    means = 2 * problem.prior - 1
    solver, responses = build_solver(
        problem, Responses(problem.labels, problem.prior, problem.k), context
    )
    state, is_accurate = solver.prepare(responses, design.rows.weights), {}
    search = _ScaleSearch(backend, problem, means, clip, plan.dtype)
    trials = Trials(GridSearch((_LAMBDAS if options.lambdas is None else options.lambdas).tolist()))

    def solve(penalty: float) -> Solution | None:
        solution = solver.solve(state, Penalty(penalty, needs_effective_rank=False))
        is_accurate[penalty] = solution is not None and solution.is_accurate
        return solution and solution._replace(is_accurate=True)  # the paper accepts any rounding

    def evaluate(pairs: list[tuple[int, Solution]]) -> tuple[Host, list[float]]:
        loss, scale = search.minimize(pairs[0][1].scores, trials.calibration or 1.0)
        return np.array([loss]), [scale]

    if not run_trials([trials], solve, evaluate, context) or trials.solution is None:
        return None
    result = solver.finish(state, trials.solution, None)
    if result is None or (plan.has_fallback and not is_accurate[trials.penalty]):
        return None
    _, scale = search.minimize(trials.solution.scores, 1.0)  # so that no other λ has any effect
    coef, intercept = unscale_coefficients(
        design, 2 * scale * backend.to_host(result.coefficients), means
    )
    return (
        coef[:, :-1].copy(),
        intercept + coef[:, -1],
        FitSummary(trials.penalty, scale, trials.path),
    )


def _prepare_problem(X: Matrix, data: Dataset, runtime: Runtime) -> Problem:
    """The paper neither centers, scales nor merges rows, and scores every row for each λ."""
    is_kept = np.append(np.sqrt(data.statistics.columns.variance) >= _MIN_DEVIATION, True)
    n, p = X.shape
    matrix = _WithIntercept(X)
    # Each λ reads tall X again.
    is_copied = n * p <= _MAX_COPIED_ENTRIES or (
        not is_wide(n, p) and runtime.memory.can_allocate(8 * n * p)
    )
    data = replace(data, source=ArraySource(matrix[:, :] if is_copied else matrix, runtime))
    problem = build_problem(data, Scaling(np.zeros(p + 1), is_kept * 1.0), Duplicates(slice(None)))
    design = replace(problem.design, inverse_weight=0.0)
    return replace(problem, design=design, search_size=np.inf, response_count=problem.k)


class _ScaleSearch:
    """Finds the unconstrained κ whose clipped logits have the least loss."""

    def __init__(
        self, backend: Backend, problem: Problem, means: Host, clip: float, dtype: np.dtype[Any]
    ) -> None:
        self._backend, self._means, self._clip, self._n = backend, means, clip, len(problem.labels)
        labels, weights = backend.to_device(problem.labels), backend.xp.ones(self._n, dtype)
        self._targets = Targets(labels, weights, np.zeros(problem.k))

    def minimize(self, scores: Device, start: float) -> tuple[float, float]:
        """Return that loss, and κ."""
        return self._run_newton(scores, start) or self._run_bfgs(scores)

    def _run_newton(self, scores: Device, start: float) -> tuple[float, float] | None:
        """Return None unless the loss has a sharp minimum at which no logit is clipped."""
        max_prediction = 2 * max(float(scores.max()), -float(scores.min()))
        is_regular, is_done = True, False

        def evaluate(points: Host, _: Host) -> Derivatives:
            nonlocal is_regular
            scale, n = float(points[0, 0]), self._n
            loss, gradient, hessian = self._backend.calibration_derivatives(
                scores, 2 * scale, self._means, self._targets
            )
            curvature = 4 * float(hessian[0, 0]) / n
            is_regular &= (
                curvature > _MIN_CURVATURE and abs(scale) * max_prediction + 1 < self._clip
            )
            values = np.array([loss / n, 2 * gradient[0] / n, max(curvature, _MIN_CURVATURE)])
            return Derivatives(values[:1], values[None, 1:2], values[None, None, 2:])

        def inspect_steps(*arrays: Host) -> tuple[Host, Host]:
            """Steps are not limited in length, since a long one ends in BFGS anyway."""
            nonlocal is_done
            is_done = abs(float(arrays[3][0, 0])) * max_prediction < _FINAL_STEP_LENGTH
            return np.zeros(1), np.array([is_done or not is_regular])

        points, losses = minimize_newton(
            evaluate, np.array([[start]]), np.array([-np.inf]), inspect_steps, _MAX_NEWTON_STEPS
        )
        return (float(losses[0]), float(points[0, 0])) if is_done and is_regular else None

    def _run_bfgs(self, scores: Device) -> tuple[float, float]:
        """Where the loss is nearly flat, κ depends on the optimizer. This is the paper's."""
        backend, predictions = self._backend, 2 * scores.astype(np.float64)
        offsets, n = backend.to_device(self._means)[:, None], self._n
        targets = self._targets._replace(weights=backend.xp.ones(n))

        def evaluate(scale: Host) -> tuple[float, float]:
            logits = float(scale[0]) * predictions + offsets
            clipped = backend.xp.clip(logits, -self._clip, self._clip)
            derivatives = predictions * (clipped == logits)
            loss = float(backend.softmax_residuals(clipped, targets))
            return loss / n, float((clipped * derivatives).sum()) / n

        result = minimize(evaluate, [1.0], jac=True, method="BFGS")
        return float(result.fun), float(result.x[0])


class _WithIntercept:
    """X with a last column of ones."""

    def __init__(self, X: Matrix) -> None:
        self._X = X.tocsr() if is_sparse(X) else X
        self.shape, self.dtype = (X.shape[0], X.shape[1] + 1), X.dtype

    def __getitem__(self, key: tuple[slice, slice]) -> Any:
        start, stop, _ = key[1].indices(self.shape[1])
        block = read_block(self._X, key[0], slice(start, min(stop, self.shape[1] - 1)))
        block = block.toarray() if is_sparse(block) else block
        if stop < self.shape[1]:
            return block
        return np.concatenate([block, np.ones_like(block, shape=(block.shape[0], 1))], axis=1)
