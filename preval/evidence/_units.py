"""Find the independent units of the data: what folds keep whole, and what permutations exchange."""

from typing import NamedTuple

import numpy as np

from preval._fit.context import Context, build_solver
from preval._fit.plan import make_plans, set_solver
from preval._inputs.options import Options
from preval._problem.dataset import Dataset
from preval._problem.dependence.cardinality import Cardinality
from preval._problem.dependence.find import find_leaks
from preval._problem.outliers import find_outliers
from preval._problem.preparation import prepare_problem
from preval._problem.shared_gram import SharedGram
from preval._problem.ties import break_ties
from preval._ridge.dual import DualSolver
from preval._ridge.responses import Responses
from preval._ridge.solver import RidgeSolver
from preval._runtime.runtime import Runtime
from preval._utils.types import Host

_MAX_OBSERVATIONS = 10**8
_GRAM_COPIES = 4  # the shared matrices, and their parts while a fold takes them


class Observations(NamedTuple):
    """One for each row that has weight, or several where the weight is a count."""

    rows: Host
    weights: Host
    units: Host
    """Numbered from 0: a group, a row with its dependent rows, or else one observation."""
    strata: Host
    """The class or, with a label matrix, the rarest label."""
    is_inlier: Host
    """False for outliers and interpolated rows."""


def find_observations(
    given: Dataset, options: Options, runtime: Runtime
) -> tuple[Observations, SharedGram | None]:
    """Also return the Gram matrix that this took, if the folds can share it."""
    data = break_ties(given, runtime)
    problem = prepare_problem(data, options.standardize)
    is_outlier = find_outliers(problem, data.imputation, runtime)
    if is_outlier is not None:
        data = data.reweight(data.weights * ~is_outlier, runtime)
        problem = prepare_problem(data, options.standardize)
    plan = make_plans(problem, options, runtime.memory)[0]
    no_labels = np.zeros((len(data.labels), 1), np.uint8)
    problem, context = set_solver(problem, plan.solver), Context(options, runtime, plan)
    solver, _ = build_solver(problem, Responses(no_labels, np.zeros(1), 1), context)
    observations, size = _list_observations(data, solver), 8 * len(problem.design.distinct) ** 2
    # Each fold imputes, detects outliers and selects columns for itself.
    can_share = is_outlier is None and data.imputation is None and options.max_features is None
    if (
        isinstance(solver, DualSolver)
        and can_share
        and runtime.memory.can_allocate(_GRAM_COPIES * size)
    ):
        return observations, solver.gram.to_shared()
    return observations, None


def _list_observations(data: Dataset, solver: RidgeSolver) -> Observations:
    design, weights = solver.problem.design, data.sample_weights
    duplicates, is_inlier = design.duplicates, data.weights > 0
    rows, units = np.flatnonzero(weights), data.groups
    cardinality = Cardinality(design, solver.sample)
    if units is None:
        found, ambiguity = find_leaks(solver.problem, solver, cardinality, weights)
        units, originals, counts, _ = found if ambiguity is None else ambiguity.cluster_wise
        if counts is not None:
            each = duplicates.expand(counts / duplicates.sum_weights(weights)) * weights
            return _expand_counts(data, np.maximum(np.round(each), weights > 0))
        distinct = np.arange(len(design.distinct))
        if units is None:
            units = distinct if originals is None else originals
        # The search did not see outliers, but their hashes show their duplicates.
        others = np.zeros(len(weights), np.intp)
        others[~is_inlier] = units.max() + 1 + _renumber(data.statistics.hashes[~is_inlier])
        units = np.where(is_inlier, duplicates.expand(units), others)
        if originals is not None:
            is_inlier = duplicates.expand(originals == distinct) > 0
    return Observations(
        rows, weights[rows], _renumber(units[rows]), data.labels[rows], is_inlier[rows]
    )


def _expand_counts(data: Dataset, counts: Host) -> Observations:
    """Low-cardinality rows recur by chance, so each occurrence is a unit."""
    if counts.sum() > _MAX_OBSERVATIONS:
        raise ValueError(
            f"sample_weight counts {counts.sum():,.0f} observations, and at most "
            f"{_MAX_OBSERVATIONS:,} can be assigned to folds. Draw a sample of them."
        )
    rows = np.arange(len(counts)).repeat(counts.astype(np.intp))
    weights = data.sample_weights[rows] / counts[rows]
    return Observations(
        rows, weights, np.arange(len(rows)), data.labels[rows], data.weights[rows] > 0
    )


def _renumber(values: Host) -> Host:
    return np.asarray(np.unique(values, return_inverse=True)[1])
