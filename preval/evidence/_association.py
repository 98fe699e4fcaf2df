"""Measure how well X predicts each of many simulated responses, through one Gram matrix.

Nothing here sees the labels, so the observed response and the simulated ones are treated alike.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from preval._fit.calibration import MAX_SCORE
from preval._fit.context import Context, build_solver
from preval._fit.penalty.search import NEARLY_FULL_RANK
from preval._fit.pipeline import run_pipeline
from preval._fit.plan import estimate_memory, limit_batch_responses, make_plans, set_solver
from preval._inputs.options import Options
from preval._problem.dataset import Dataset
from preval._problem.design import Design
from preval._problem.duplicates import Duplicates
from preval._problem.holdout import choose_holdout
from preval._problem.preparation import build_problem
from preval._problem.problem import Problem
from preval._problem.reading import from_arrays
from preval._problem.scaling import choose_scaling
from preval._ridge.cg.solver import RESPONSES_PER_BATCH
from preval._ridge.factor import Penalty
from preval._ridge.responses import Responses
from preval._ridge.solver import RidgeSolver
from preval._runtime.memory import Memory
from preval._runtime.runtime import Runtime
from preval._sources.sizing import is_wide
from preval._utils.types import Device, Host
from preval.evidence._analysis_set import AnalysisSet
from preval.evidence._best_column import correlate_best_column
from preval.evidence._study import Study

_DECADES = range(2, -9, -1)  # of λ, from the Gram matrix's mean eigenvalue
_CG_DECADES = 1, 0, -1  # conjugate gradients cannot tell when to stop
_SUM_COPIES = 8  # on tall data, of each response's sums over the rows
_CACHE_ENTRIES = 1 << 21  # larger batches gain only by sharing the factorizations
_BATCH_FRACTION = 0.25  # of the free memory: a cached copy of X may take as much
_COLUMN_RANK_FACTOR = 4.5  # the best column gets about a fifth of the test's level
_ROUNDING = 1e-6

Draws = Callable[[], Iterator[Host]]
"""Restarts the same draws: (outputs, rows) responses, with the observed one first."""


class Associations(NamedTuple):
    """Each has an entry for each draw."""

    correlation: Host
    """Of the responses with their held-out scores, at the best λ."""
    column: Host
    """The best single column's squared correlation with them, which the penalty would shrink."""

    def compute_p_value(self) -> float:
        """Use each draw's weighted minimum rank as the statistic."""
        ranks = _compute_ranks(self.correlation), _COLUMN_RANK_FACTOR * _compute_ranks(self.column)
        return compute_tail_fraction(-np.minimum(*ranks))


def compute_tail_fraction(values: Host) -> float:
    """Return the fraction of the values that are at least the first."""
    return float(_compute_ranks(values)[0] / len(values))


def _compute_ranks(values: Host) -> Host:
    """Count the values that are at least each, up to rounding."""
    return np.asarray(len(values) - np.sort(values).searchsorted(values - _ROUNDING))


def build_contrasts(k: int) -> Host:
    """Return (k − 1, k) Helmert contrasts: orthonormal rows that sum to 0."""
    steps = np.arange(1, k)[:, None]
    contrasts = np.tri(k - 1, k) - steps * np.eye(k - 1, k, 1)
    return np.asarray(contrasts / np.sqrt(steps * (steps + 1)))


def measure_associations(
    study: Study, analysis_set: AnalysisSet, draws: Draws, count: int
) -> Associations:
    """``draws`` yields ``count`` responses."""
    X, _, weights, groups = analysis_set.fit_inputs
    no_labels = np.zeros(len(weights), "S1")  # one indicator, which is 0 in every row
    options = replace(study.options, indicator_count=1, class_weight=None)
    method = partial(_measure, study, draws, count)
    return run_pipeline(X, partial(from_arrays, X, no_labels, weights, groups), method, options)


def _measure(
    study: Study, draws: Draws, count: int, data: Dataset, options: Options, runtime: Runtime
) -> Associations:
    has_weight, duplicates = data.weights > 0, Duplicates(slice(None))
    if not has_weight.all():
        duplicates = Duplicates(
            np.flatnonzero(has_weight), np.where(has_weight, has_weight.cumsum() - 1, -1)
        )
    scaling = choose_scaling(data.statistics.columns, data.source.dtype, options.standardize)
    problem = build_problem(data, scaling, duplicates)
    plans = make_plans(problem, options, runtime.memory)
    # A sample of the rows would lose power. Large groups are always sampled, to a finite size.
    search_size = np.inf if data.groups is None else 4.0 * len(has_weight)
    problem = replace(set_solver(problem, plans[0].solver), search_size=search_size)
    attempts = (
        _measure_draws(study, draws, count, problem, Context(options, runtime, plan))
        for plan in plans
    )
    return next(result for result in attempts if result is not None)


def _measure_draws(
    study: Study, draws: Draws, count: int, problem: Problem, context: Context
) -> Associations | None:
    """Return None if the plan's fallback should take over."""
    (_, runtime, plan), output_count = context, len(next(draws()))
    batch_size = max(_choose_batch_size(problem, runtime.memory, plan.dtype) // output_count, 1)
    problem = replace(problem, response_count=min(batch_size, count) * output_count)
    solver, parts, pending = None, [], draws()
    for _ in study.track("draws", range(0, count, batch_size)):
        values = np.concatenate([*islice(pending, batch_size)], dtype=plan.dtype)
        responses = _center_responses(problem.design, values, output_count)
        if solver is None:
            solver, responses = build_solver(problem, responses, context)
        else:
            responses = solver.project(responses)
        if (correlations := _correlate_scores(solver, responses, context)) is None:
            return None
        parts.append((correlations, correlate_best_column(problem.design, responses, runtime)))
    return Associations(*map(np.concatenate, zip(*parts, strict=True)))


def _choose_batch_size(problem: Problem, memory: Memory, dtype: np.dtype[Any]) -> int:
    """Return the number of responses to solve together."""
    source = problem.design.source
    copies = 0 if is_wide(*problem.design.source.shape) else _SUM_COPIES
    size = limit_batch_responses(problem, source.shape[0], memory, dtype, copies)
    if problem.design.solver == "cg" and not source.in_memory:
        # Each iteration may read X, so solve as many batches together as memory allows.
        estimate = estimate_memory(
            replace(problem, response_count=RESPONSES_PER_BATCH), memory, dtype
        )
        size *= 1 + int(_BATCH_FRACTION * memory.get_unused_bytes(estimate) / estimate.solver_bytes)
    return min(size, max(_CACHE_ENTRIES // source.shape[0], 2 * min(source.shape)))


def _center_responses(design: Design, values: Host, output_count: int) -> Responses:
    fractions = (design.distinct.weights * design.inverse_weight).astype(values.dtype)
    values -= np.einsum("kn,n->k", values, fractions)[:, None]
    by_row = np.zeros((len(values), len(design.rows)), values.dtype)
    by_row[:, design.duplicates.first_indices] = values
    return Responses(by_row.T, np.zeros(len(values)), output_count)


def _correlate_scores(solver: RidgeSolver, responses: Responses, context: Context) -> Host | None:
    backend, (_, rows, row_indices) = context.runtime.backend, solver.sample
    root_weights = backend.to_device(np.sqrt(rows.weights).astype(context.plan.dtype))
    values = backend.to_device(responses.values.T.take(row_indices, axis=1)) * root_weights
    values = values.reshape(len(values) // responses.output_count, -1)
    squares, best = backend.to_host(backend.squared_norms(values)), np.full(len(values), -1.0)
    for scores in _generate_scores(solver, responses, context):
        if scores is None:
            return None
        scores = backend.xp.clip(scores, -MAX_SCORE, MAX_SCORE)
        scores *= root_weights
        scores = scores.reshape(values.shape)
        norms = np.sqrt(squares * backend.to_host(backend.squared_norms(scores)))
        scores *= values
        best = np.maximum(best, backend.to_host(scores.sum(axis=1)) / np.maximum(norms, 1e-300))
    return best


def _generate_scores(
    solver: RidgeSolver, responses: Responses, context: Context
) -> Iterator[Device]:
    """Yield the held-out scores for each λ, without and with any penalty factors.

    None means that the plan's fallback should take over.
    """
    design, lambdas = solver.problem.design, context.options.lambdas
    state = solver.prepare(responses, choose_holdout(solver.problem, None).weights)
    n = len(design.distinct)
    rank = min(n - 1, design.varying_columns)
    if lambdas is not None:
        sizes = np.unique(lambdas)[::-1] / design.scaling.unit
    else:
        decades = _CG_DECADES if design.solver == "cg" else _DECADES
        sizes = design.mean_eigenvalue * solver.bulk_fraction * 10.0 ** np.array(decades)
    for uses_factors in (False, True)[: 1 + (design.scaling.penalty_factors is not None)]:
        suppressed = float(rank)
        for size in sizes.tolist():
            solution = solver.solve(state, Penalty(size, uses_factors))
            if solution is None or not solution.is_accurate:
                if suppressed > rank / 2 and context.plan.has_fallback:  # most of X is unused
                    yield None
                break
            yield solution.scores
            suppressed = solution.residual_freedom.trace - (n - 1 - rank)
            if design.solver == "gram" and suppressed < NEARLY_FULL_RANK * rank:
                break
