"""From a linear system to each target's ridge coefficients and held-out scores."""

from collections.abc import Iterator

import numpy as np

from preval._fit.context import Context, LinearSystem, RidgeFit, Selection, get_scored_rows
from preval._fit.penalty.selection import group_by_penalty, select_penalties
from preval._fit.plan import limit_batch_responses, limit_scored_rows
from preval._fit.targets import TargetBatch, TargetSet
from preval._problem.holdout import Holdout
from preval._problem.problem import Problem
from preval._ridge.factor import Penalty
from preval._sources.sizing import is_wide
from preval._utils.types import Host

# Folds of fewer rows could show a gain from refinement only by chance.
_MIN_REFINED_ROWS, _MIN_REFINED_ROWS_PER_CLASS = 30, 4


def select_all_penalties(
    system: LinearSystem, targets: TargetSet, indices: Host, context: Context
) -> dict[int, Selection] | None:
    """Search in batches that fit in memory. Return None if the precision is insufficient."""
    solver, _, holdout = system
    _, runtime, plan = context
    selections: dict[int, Selection] = {}
    indices = indices[[targets.can_share_holdout(i, solver.problem, holdout) for i in indices]]
    size = limit_batch_responses(
        solver.problem, len(solver.sample.rows), runtime.memory, plan.dtype
    )
    for members in targets.split_batches(indices, size):
        if (found := select_penalties(*select_batch(system, targets, members), context)) is None:
            return None
        selections |= dict(zip(members.tolist(), found, strict=True))
    return selections


def fit_ridge(
    system: LinearSystem, targets: TargetSet, selections: dict[int, Selection], context: Context
) -> Iterator[RidgeFit | None]:
    """Yield batches of binary targets, and other targets singly. None means too little precision.

    The arguments are released before the last batch, whose later stages need their memory.
    """
    _, runtime, plan = context
    problem = system.solver.problem
    refines = is_refinable(problem, system.holdout, context)
    max_rows = limit_scored_rows(problem, runtime.memory, plan.dtype, refines)
    weights = None if max_rows is None else system.solver.sample_rows(max_rows)
    size = limit_batch_responses(problem, len(problem.labels), runtime.memory, plan.dtype)
    batches = [
        {index: group[index] for index in members.tolist()}
        for group in group_by_penalty(selections, problem)
        for members in targets.split_batches(np.array([*group]), size)
    ]
    selections.clear()
    while batches:
        own_system, batch = select_batch(system, targets, np.array([*batches[0]]))
        ridge = finish_ridge(own_system, batch, [*batches.pop(0).values()], weights, context)
        if not batches:
            del system, own_system
        if ridge is None or batch.output_count == 1:
            yield ridge
        else:
            yield from map(ridge.extract_target, range(len(batch.indices)))


def select_batch(
    system: LinearSystem, targets: TargetSet, indices: Host
) -> tuple[LinearSystem, TargetBatch]:
    backend, columns = system.solver.problem.design.backend, targets.get_columns(indices)
    responses = system.responses.select(backend, columns.ravel(), columns.shape[1])
    return system._replace(responses=responses), targets.get_batch(indices, system.responses)


def finish_ridge(
    system: LinearSystem,
    targets: TargetBatch,
    selections: list[Selection],
    sample_weights: Host | None,
    context: Context,
) -> RidgeFit | None:
    """Score the distinct rows that have ``sample_weights``, or all, at the targets' common λ."""
    solver, responses, holdout = system
    backend = context.runtime.backend
    first = selections[0]
    problem, state = solver.problem, solver.prepare(responses, holdout.weights)
    penalty = Penalty(first.penalty / problem.design.scaling.unit, first.uses_penalty_factors)
    if (solution := first.solution or solver.solve(state, penalty)) is None:
        return None
    result = solver.finish(state, solution, None if sample_weights is None else sample_weights > 0)
    if result is None:
        return None
    scores = result.scores.select_rows(backend, get_scored_rows(problem, sample_weights).index)
    shape = len(selections), targets.output_count, -1
    return RidgeFit(
        context,
        problem,
        holdout,
        targets,
        [selection._replace(solution=None) for selection in selections],
        penalty,
        solution.residual_freedom.trace,
        result.inverse,
        backend.to_host(result.coefficients).reshape(shape),
        scores.reshape(shape),
        sample_weights,
    )


def is_refinable(problem: Problem, holdout: Holdout, context: Context) -> bool:
    """Return whether the options and the problem's shape allow logistic refinement."""
    design, k = problem.design, 2 if problem.is_multitarget else problem.k
    return (
        context.options.refine
        and not is_wide(len(design.distinct), design.source.shape[1])
        and bool(holdout.testable.any())
        and holdout.size >= max(_MIN_REFINED_ROWS, _MIN_REFINED_ROWS_PER_CLASS * k)
    )
