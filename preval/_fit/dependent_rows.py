"""Compute the Gram matrix, and decide which rows are held out together."""

from dataclasses import replace

import numpy as np

from preval._fit.context import Context, LinearSystem, build_solver
from preval._fit.losses import LOSS_FLOOR
from preval._fit.plan import require_memory, set_solver
from preval._fit.ridge import select_all_penalties
from preval._fit.targets import TargetSet
from preval._problem.dataset import Dataset
from preval._problem.dependence.cardinality import Cardinality
from preval._problem.dependence.find import DependentRows, find_dependent_rows
from preval._problem.holdout import choose_holdout
from preval._problem.preparation import prepare_problem
from preval._problem.problem import Problem

_MIN_DIFFERENCE = 0.1  # of the cluster-wise loss


def build_system(
    data: Dataset, problem: Problem, targets: TargetSet, context: Context
) -> LinearSystem:
    """Dependent rows are found only after X is read, so grouping them can mean reading it again."""
    options, runtime, plan = context
    problem = set_solver(problem, context.plan.solver)
    solver, responses = build_solver(problem, targets.build_responses(problem), context)
    cardinality = Cardinality(problem.design, solver.sample)
    selected, ambiguity = find_dependent_rows(problem, solver, cardinality, data.sample_weights)
    del cardinality

    def apply_groups(dependent: DependentRows) -> LinearSystem:
        nonlocal solver, responses
        grouped = problem
        if dependent.groups is not None or dependent.originals is not None:
            grouped_data = dependent.apply_to_dataset(
                data.enable_random_access(runtime), problem.design, runtime
            )
            grouped = set_solver(prepare_problem(grouped_data, options.standardize), plan.solver)
            require_memory(grouped, runtime.memory, plan.dtype)  # groups may need more
        # Duplicates that were in different groups merge if those are joined.
        row_counts = {len(each.design.distinct) for each in (grouped, solver.problem)}
        has_same_rows = dependent.originals is None and len(row_counts) == 1
        if grouped is not solver.problem and not (has_same_rows and solver.update_groups(grouped)):
            del solver  # two Gram matrices might not fit
            solver, responses = build_solver(grouped, targets.build_responses(grouped), context)
        return LinearSystem(solver, responses, choose_holdout(grouped, dependent.observations))

    if ambiguity is not None:
        row_loss, cluster_loss = (
            _estimate_loss(apply_groups(dependent), targets, context)
            for dependent in (ambiguity.row_wise, ambiguity.cluster_wise)
        )
        if abs(cluster_loss - row_loss) > _MIN_DIFFERENCE * cluster_loss + LOSS_FLOOR:
            message = _describe_ambiguity(row_loss, cluster_loss, ambiguity.fraction)
            runtime.progress.defer_warning("clusters", message)
    return apply_groups(selected)


def _estimate_loss(system: LinearSystem, targets: TargetSet, context: Context) -> float:
    """Return NaN if no row can be held out. Of many targets, the most balanced represents all."""
    means = system.responses.means
    first_columns = [targets.get_columns(np.r_[index])[0, 0] for index in range(len(targets))]
    indices = np.argsort(np.abs(means[first_columns] - 0.5))[:1]
    # A search that could only improve in float64 is still a fair estimate.
    plan = context.plan._replace(has_fallback=False)
    context = Context(replace(context.options, lambdas=None), context.runtime, plan)
    if not system.holdout.testable.any():
        return np.nan
    selections = select_all_penalties(system, targets, indices, context)
    return selections.popitem()[1].loss if selections else np.nan


def _describe_ambiguity(row_loss: float, cluster_loss: float, fraction: float) -> str:
    return (
        "X has tight clusters of rows, which could be replicates or subgroups of the population. "
        f"The held-out log-loss is {row_loss:.3f} for new rows from the same clusters, and "
        f"{cluster_loss:.3f} for rows from new clusters. From their sizes, the fit assumes that "
        f"{fraction:.0%} of the clusters recur; preval.evidence assumes that none does. If they "
        "are replicates, pass each row's subject as groups. If the rows are independent, pass "
        "groups=np.arange(len(y))."
    )
