"""Choose the solver and the precision, and divide the memory, before anything is allocated."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.options import Options
from preval._problem.problem import Problem
from preval._ridge import choose_solver_type
from preval._ridge.cg.products import is_compressed
from preval._ridge.cg.solver import RESPONSES_PER_BATCH
from preval._runtime.memory import Memory, MemoryEstimate

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_MAX_FLOAT64_OPERATIONS = 3e7  # which take no noticeable time
_SOFTMAX_OPERATIONS = 30  # for each row and class, over a whole fit
# A Gram matrix of order m costs about m³. In those units, conjugate gradients cost this much for
# each stored entry and each row, times the responses and a few more.
_CG_ENTRY_COST, _CG_ROW_COST, _CG_OVERHEAD = 1000, 20_000, 10
_MIN_CG_ORDER = 2000  # up to this order, exact leave-one-out scores are always affordable
_INDICATOR_COPIES, _COEFFICIENT_BYTES = 5, 24
# Each response of a batch has this many arrays of one entry for each row, and for each column.
_SCORE_COPIES, _COEFFICIENT_COPIES = 10, 80
_BATCH_FRACTION, _MAX_BATCH_BYTES = 0.4, 1 << 29  # of the spare memory; more would gain little


class FitPlan(NamedTuple):
    solver: str
    dtype: np.dtype[Any]
    has_fallback: bool = False
    """Whether a plan in float64 follows, to take over where rounding errors are significant."""


def make_plans(problem: Problem, options: Options, memory: Memory) -> list[FitPlan]:
    """Return the plans to try in turn."""
    dtype, solver = np.dtype(_FLOAT32 if options.dtype == "auto" else options.dtype), options.solver
    if solver == "auto":
        is_gram_best = not _is_cg_cheaper(problem) and fits_in_memory(problem, memory, dtype)
        solver = "gram" if is_gram_best else "cg"
    if options.dtype != "auto":
        return [FitPlan(solver, dtype)]
    n, p = len(problem.design.distinct), problem.design.source.shape[1]
    if n * (p * min(n, p) + _SOFTMAX_OPERATIONS * problem.k) <= _MAX_FLOAT64_OPERATIONS:
        return [FitPlan(solver, _FLOAT64)]
    has_fallback = fits_in_memory(set_solver(problem, solver), memory, _FLOAT64)
    return [FitPlan(solver, _FLOAT32, has_fallback), FitPlan(solver, _FLOAT64)]


def describe_failure(plan: FitPlan, lambdas: Any) -> str:
    """Return the message for when the last plan has failed."""
    cause = (
        "Conjugate gradients did not converge"
        if plan.solver == "cg"
        else "Rounding spoiled the fit"
    )
    return (
        f"{cause} with lambdas={None if lambdas is None else lambdas.tolist()}, "
        f"dtype='{plan.dtype}': the penalty is too small for how collinear X is. Use larger "
        "lambdas or lambdas=None, dtype='auto' or 'float64', and solver='gram'."
    )


def set_solver(problem: Problem, solver: str) -> Problem:
    if problem.design.solver == solver:
        return problem
    return replace(problem, design=replace(problem.design, solver=solver))


def estimate_memory(problem: Problem, memory: Memory, dtype: np.dtype[Any]) -> MemoryEstimate:
    solver_bytes = choose_solver_type(problem.design).estimate_bytes(
        problem, memory, dtype.itemsize
    )
    n, p = problem.design.source.shape
    k = problem.k
    if problem.is_multitarget:  # they are scored in batches, in the memory that is left
        k, count = 2, problem.response_count
        solver_bytes += _INDICATOR_COPIES * n * -(-count // 8) + _COEFFICIENT_BYTES * count * p
    return MemoryEstimate(n, p, k, dtype.itemsize, solver_bytes)


def fits_in_memory(
    problem: Problem, memory: Memory, dtype: np.dtype[Any], refines: bool = False
) -> bool:
    estimate = estimate_memory(problem, memory, dtype)
    row_count = memory.count_scorable_rows(estimate.with_refinement() if refines else estimate)
    return row_count >= _count_search_rows(problem)


def require_memory(problem: Problem, memory: Memory, dtype: np.dtype[Any]) -> None:
    memory.require(estimate_memory(problem, memory, dtype), _count_search_rows(problem))


def limit_scored_rows(
    problem: Problem, memory: Memory, dtype: np.dtype[Any], refines: bool
) -> int | None:
    """Return the number of rows whose scores fit in memory, or None if all do."""
    estimate = estimate_memory(problem, memory, dtype)
    row_count = memory.count_scorable_rows(estimate.with_refinement() if refines else estimate)
    if refines and row_count < _count_search_rows(problem):
        row_count = memory.count_scorable_rows(estimate)
    return row_count if row_count < estimate.rows and not problem.is_multitarget else None


def limit_batch_responses(
    problem: Problem,
    row_count: int,
    memory: Memory,
    dtype: np.dtype[Any],
    coefficient_copies: int = _COEFFICIENT_COPIES,
) -> int:
    """Return the largest number of responses that can be scored together on ``row_count`` rows."""
    if not problem.is_multitarget:
        return problem.response_count
    if problem.design.solver == "cg":
        return RESPONSES_PER_BATCH
    entries = _SCORE_COPIES * row_count + coefficient_copies * problem.design.source.shape[1]
    spare_bytes = memory.get_unused_bytes(estimate_memory(problem, memory, dtype))
    batch_bytes = min(_BATCH_FRACTION * spare_bytes, _MAX_BATCH_BYTES)
    return max(int(batch_bytes // (entries * dtype.itemsize)), 1)


def _count_search_rows(problem: Problem) -> float:
    return min(2 * problem.search_size, len(problem.design.distinct))


def _is_cg_cheaper(problem: Problem) -> bool:
    """Dense data is often ill-conditioned, which makes its iteration count hard to predict."""
    design = problem.design
    n, p = problem.design.source.shape
    order = min(len(design.distinct), p)
    if order <= _MIN_CG_ORDER or not is_compressed(design):
        return False
    cost = _CG_ENTRY_COST * design.source.density * n * p + _CG_ROW_COST * len(design.distinct)
    return cost * (max(problem.response_count, 2) + _CG_OVERHEAD) < order**3
