"""Keep only the columns that are most related to the label, and select them inside each fold."""

from bisect import bisect_left
from functools import partial

import numpy as np

from preval._fit.columns.screening import Ranking, rank_columns
from preval._fit.columns.unpenalized import find_source_columns, mark_unpenalized, remove_penalty
from preval._fit.comparison import compare_candidates
from preval._fit.context import Context, LinearSystem, Selection, build_solver
from preval._fit.plan import set_solver
from preval._fit.ridge import select_all_penalties
from preval._fit.targets import TargetSet, build_responses
from preval._problem.column_subset import estimate_column_bytes, select_columns
from preval._problem.dataset import Dataset
from preval._problem.holdout import Holdout
from preval._problem.problem import Problem
from preval._ridge.cg.column_selection import ColumnSelectionSolver
from preval._ridge.cg.solver import count_folds
from preval._ridge.responses import Responses
from preval._ridge.solver import RidgeSolver
from preval._utils.types import Host

_AUTO_COUNTS = 1, 2, 3, 5, 8, 12, 20, 32, 50, 100, 200
_MIN_GAIN = 0.01  # of the loss, for a longer signature
_NEGLIGIBLE_LEAK = 0.002  # nats

SolvedSystem = tuple[LinearSystem, dict[int, Selection] | None]


def select_features(
    problem: Problem, holdout: Holdout, data: Dataset, targets: TargetSet, context: Context
) -> SolvedSystem:
    """Apply ``max_features`` and ``unpenalized`` to a problem of one target, and select its λ."""
    options, runtime, plan = context
    is_unpenalized = mark_unpenalized(data, options)

    def search_system(solver: RidgeSolver, responses: Responses) -> SolvedSystem:
        system = LinearSystem(solver, responses, holdout)
        return system, select_all_penalties(system, targets, np.arange(1), context)

    def search_problem(problem: Problem) -> SolvedSystem:
        return search_system(*build_solver(problem, build_responses(problem), context))

    if options.max_features is None or is_unpenalized.all():
        return search_problem(remove_penalty(problem, is_unpenalized, options.lambdas))
    sources = np.where(is_unpenalized, -1, find_source_columns(data, options))
    folds, is_auto = problem.assign_folds(count_folds(problem)), options.max_features == "auto"
    counts = list(_AUTO_COUNTS) if is_auto else [options.max_features]
    ranking = rank_columns(problem, holdout, folds, sources, counts[-1], runtime, plan.dtype)
    if is_auto:  # held-out loss would choose among signatures of noise by chance, and be optimistic
        counts = counts[: bisect_left(counts, ranking.count_discoveries()) + 1]
        counts = _limit_counts(counts, problem, context)
    column_count = ranking.source_columns.max() + 1
    counts = sorted({min(count, column_count) for count in counts})

    def keep_terms(terms: Host) -> tuple[Problem, Ranking]:
        terms = terms if len(terms) else np.flatnonzero(sources >= 0)[:1]  # all are constant
        return select_columns(problem, terms, options.standardize, runtime), ranking.select(terms)

    def search_nested(count: int) -> SolvedSystem:
        subset, own = keep_terms(ranking.find_terms(count))
        subset = set_solver(remove_penalty(subset, own.is_unpenalized, options.lambdas), "cg")
        variances = own.compute_prior_variances(count)
        solver = ColumnSelectionSolver(subset, runtime, plan.dtype, folds, variances)
        return search_system(solver, build_responses(subset))

    best, best_count, best_loss = None, counts[0], np.inf
    if len(counts) > 1 and holdout.testable.any():
        problem, ranking = keep_terms(ranking.find_terms(counts[-1]))  # so that X is read once
        for count in counts:
            system, selections = search_nested(count)
            loss = selections[0].loss if selections else np.inf
            if loss < best_loss and compare_candidates(loss, best_loss - loss, _MIN_GAIN):
                best, best_count, best_loss = (system, selections), count, loss
    if _would_leak(ranking, best_count, column_count, problem, holdout):
        return best or search_nested(best_count)
    subset, own = keep_terms(np.flatnonzero(ranking.compute_prior_variances(best_count)[-1]))
    return search_problem(remove_penalty(subset, own.is_unpenalized, options.lambdas))


def _limit_counts(counts: list[int], problem: Problem, context: Context) -> list[int]:
    """The folds together select about twice as many columns as each does."""
    _, memory, progress = context.runtime
    estimate_bytes = partial(estimate_column_bytes, problem.design.source)
    kept = [
        count for count in counts if count == 1 or memory.can_allocate(estimate_bytes(2 * count))
    ]
    if len(kept) < len(counts):
        progress.defer_warning(
            "max_features",
            f"max_features='auto' compared up to {kept[-1]} columns, and not {counts[-1]}, because "
            "too little memory is available. Raise max_memory or free memory.",
        )
    return kept


def _would_leak(
    ranking: Ranking, count: int, column_count: int, problem: Problem, holdout: Holdout
) -> bool:
    """Return whether selecting on all the rows would make the held-out scores optimistic.

    If not, the selected columns get the usual fit, with its exact hold-outs and its refinement.
    """
    selected = np.sort(ranking.order[:, :count])
    if (selected == selected[-1]).all() or not holdout.testable.any():
        return False
    # The best m of p columns of noise each have a χ² that is about 2·log(p/m) too high.
    groups = problem.design.groups
    size = holdout.size if groups is None else min(holdout.size, groups.max() + 1)
    return bool(count * np.log(column_count / count) / size > _NEGLIGIBLE_LEAK)
