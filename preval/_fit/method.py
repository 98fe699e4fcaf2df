"""PreVal's method, in the order of ``docs/method.md``. One target is a batch of one."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from preval._fit.calibration import calibrate_ridge
from preval._fit.candidates.class_mixing import propose_class_mixing
from preval._fit.candidates.logistic.proposal import propose_logistic_regression
from preval._fit.candidates.strong_columns import propose_strong_columns
from preval._fit.columns.selection import select_features
from preval._fit.columns.unpenalized import read_covariates
from preval._fit.context import Context, RidgeFit
from preval._fit.dependent_rows import build_system
from preval._fit.export import Fit, export_fit
from preval._fit.outliers import fit_with_outliers
from preval._fit.penalty.selection_bias import remove_selection_bias
from preval._fit.plan import describe_failure, make_plans
from preval._fit.ridge import fit_ridge, select_all_penalties
from preval._fit.stacking import stack_candidates
from preval._fit.targets import TargetSet
from preval._inputs.labels import EncodedLabels
from preval._inputs.options import Options
from preval._problem.dataset import Dataset, select_target
from preval._problem.problem import Problem
from preval._problem.ties import break_ties
from preval._runtime.runtime import Runtime
from preval._utils.types import Host

CANDIDATES = propose_class_mixing, propose_logistic_regression, propose_strong_columns


def fit_targets(
    data: Dataset, targets: TargetSet, options: Options, runtime: Runtime
) -> Iterator[Fit]:
    """Yield the fits of batches of targets. A later fit of a target replaces an earlier one."""
    data, pending = break_ties(data, runtime), set(range(len(targets)))
    # These options give each target its own weights or columns, and so its own Gram matrix.
    own_options = options.class_weight, options.unpenalized, options.max_features
    if data.indicators is None or all(option is None for option in own_options):
        fit_problem = partial(_fit_problem, targets, options, runtime)
        for fit in fit_with_outliers(fit_problem, data, targets, options, runtime):
            pending -= set(fit.indices.tolist())
            yield fit
    for index in sorted(pending):  # it needs a Gram matrix or a hold-out of its own
        y = EncodedLabels(targets.classes[index], targets.get_target_labels(index))
        own_data = select_target(data, y, options.class_weight, runtime)
        for fit in fit_targets(own_data, TargetSet(own_data), options, runtime):
            yield fit._replace(indices=np.r_[index])


def _fit_problem(
    targets: TargetSet,
    options: Options,
    runtime: Runtime,
    data: Dataset,
    problem: Problem,
    indices: Host,
) -> Iterator[Fit]:
    """A stage returns None where rounding errors are significant. The next plan then restarts."""
    for plan in make_plans(problem, options, runtime.memory):
        context = Context(options, runtime, plan)
        for ridge in _fit_ridge(data, problem, targets, indices, context):
            if ridge is None:
                break
            yield _fit_probabilities(data, ridge)
        else:
            return
        if not plan.has_fallback:
            raise ValueError(describe_failure(plan, options.lambdas))


def _fit_ridge(
    data: Dataset, problem: Problem, targets: TargetSet, indices: Host, context: Context
) -> Iterator[RidgeFit | None]:
    # Compute the Gram matrix, and decide which rows are held out together.
    system = build_system(data, problem, targets, context)
    # Find the λ whose held-out scores calibrate to the least log-loss, and any columns to keep.
    if context.options.unpenalized is None and context.options.max_features is None:
        selections = select_all_penalties(system, targets, indices, context)
    else:
        problem, holdout = system.solver.problem, system.holdout
        del system  # two Gram matrices might not fit
        system, selections = select_features(problem, holdout, data, targets, context)
    # Compute that λ's coefficients, and every row's held-out scores.
    return iter([None]) if selections is None else fit_ridge(system, targets, selections, context)


def _fit_probabilities(data: Dataset, ridge: RidgeFit) -> Fit:
    if covariates := read_covariates(data, ridge):
        ridge = covariates.remove_self_influence(ridge)
    # Map the scores to logits.
    model = calibrate_ridge(ridge)
    # Blend in each other kind of model, as far as that lowers the held-out loss.
    stack_candidates(ridge, model, CANDIDATES)
    # Correct the held-out logits for the selection of λ.
    remove_selection_bias(ridge, model)
    if covariates:
        model = covariates.refit(ridge, model)
    return export_fit(data, ridge, model)
