"""What the stages of a fit pass to each other."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from preval._fit.losses import Loss, build_loss
from preval._fit.plan import FitPlan, require_memory
from preval._fit.targets import TargetBatch
from preval._inputs.options import Options
from preval._problem.holdout import Holdout
from preval._problem.preparation import stratify_design
from preval._problem.problem import Problem
from preval._problem.scaling import Scaler
from preval._ridge import choose_solver_type
from preval._ridge.factor import Penalty
from preval._ridge.responses import Responses
from preval._ridge.solver import GramInverse, RidgeSolver, Solution
from preval._runtime.runtime import Runtime
from preval._sources.blocks import Rows
from preval._utils.types import Device, Host


class Context(NamedTuple):
    options: Options
    runtime: Runtime
    plan: FitPlan


class LinearSystem(NamedTuple):
    """A solver that has read X, the responses that it has projected, and what it holds out."""

    solver: RidgeSolver
    responses: Responses
    holdout: Holdout


def build_solver(
    problem: Problem, responses: Responses, context: Context
) -> tuple[RidgeSolver, Responses]:
    """Compute the Gram matrix, or its equivalent."""
    _, runtime, plan = context
    require_memory(problem, runtime.memory, plan.dtype)
    solver = choose_solver_type(problem.design)(problem, runtime, plan.dtype)
    return solver, solver.project(responses)


class SelectionBias(NamedTuple):
    """Standardized (m, rows) scores of the search sample."""

    row_indices: Host
    selected: Host
    """At the selected λ."""
    unbiased: Host
    """At the λ that the other rows would select."""


class Selection(NamedTuple):
    """The result of one target's search for λ."""

    penalty: float
    """λ, in the user's units."""
    uses_penalty_factors: bool
    loss: float
    path: Host
    """(evaluations, 2): each λ in increasing order, and its loss."""
    equivalent_penalties: list[float]
    """Those whose loss is within the search's tolerance."""
    calibration_start: Host
    bias: SelectionBias | None
    """None unless the signal is weak."""
    solution: Solution | None
    """None if there are many targets, whose factors would take too much memory."""


@dataclass(frozen=True)
class RidgeFit:
    """The ridge fit of a batch of targets that selected the same penalty."""

    context: Context
    problem: Problem
    holdout: Holdout
    targets: TargetBatch
    selections: list[Selection]
    penalty: Penalty
    residual_trace: float
    """tr(I − H), or 0 if it is unknown."""
    inverse: GramInverse | None
    coefficients: Host
    """(T, m, p), for the scaled columns."""
    held_out_scores: Device
    """(T, m, scored rows)."""
    sample_weights: Host | None
    """For each distinct row, if memory limits the scores to a sample."""

    @cached_property
    def rows(self) -> Rows:
        """The scored rows, in increasing order, with weights that represent all the rows."""
        return get_scored_rows(self.problem, self.sample_weights)

    @cached_property
    def labels(self) -> Host:
        """(T, scored rows)."""
        labels = self.targets.labels
        return labels if labels.shape[1] == len(self.rows) else labels.take(self.rows.index, axis=1)

    @cached_property
    def loss_weights(self) -> Host:
        return self.holdout.mask_untestable(self.labels[0], self.rows.weights)

    @cached_property
    def loss(self) -> Loss:
        """On the scored rows. Scores and logits are on its backend."""
        return self.build_loss(slice(None), self.loss_weights)

    @cached_property
    def scores(self) -> Device:
        return self.loss.place(self.held_out_scores)

    @cached_property
    def scaler(self) -> Scaler:
        _, runtime, plan = self.context
        return Scaler.from_scaling(self.problem.design.scaling, runtime.backend, plan.dtype)

    def build_loss(self, positions: Host | slice, weights: Host) -> Loss:
        """Return the loss on some of the scored rows."""
        backend = (
            self.context.runtime.backend if isinstance(positions, slice) else self.loss.backend
        )
        labels, dtype = self.labels[:, positions], self.context.plan.dtype
        return build_loss(backend, labels, weights, self.targets.priors, dtype)

    def find_positions(self, row_indices: Host) -> Host:
        """Return where some scored rows are among all of those."""
        is_identity = len(self.rows) == len(self.problem.labels)
        return row_indices if is_identity else np.searchsorted(self.rows.index, row_indices)

    def select_scored(self, values: Host) -> Host:
        """Reduce a vector over the distinct rows to the scored ones."""
        return values if self.sample_weights is None else values[self.sample_weights > 0]

    def select(self, positions: Host) -> "RidgeFit":
        """Return the fit of some of its targets."""
        if len(positions) == len(self.selections):
            return self
        return replace(
            self,
            targets=self.targets.select(positions),
            selections=[self.selections[position] for position in positions],
            coefficients=self.coefficients[positions],
            held_out_scores=self.scores[self.loss.backend.to_device(positions)],
        )

    def extract_target(self, position: int) -> "RidgeFit":
        """Return one target's fit, with its own classes as the strata."""
        fit = self.select(np.array([position]))
        if not self.problem.is_multitarget:
            return fit
        labels, k = fit.targets.labels[0].astype(np.int32), fit.targets.class_count
        problem = stratify_design(self.problem.design, labels, k)
        holdout = self.holdout._replace(testable=np.ones(k, bool))
        return replace(fit, problem=problem, holdout=holdout)


def get_scored_rows(problem: Problem, sample_weights: Host | None) -> Rows:
    rows = problem.design.distinct
    if sample_weights is None:
        return rows
    return replace(rows, weights=sample_weights)[sample_weights > 0]


class Model(NamedTuple):
    """A linear model of the scaled columns for each of T targets."""

    coefficients: Host
    """(T, m, p)."""
    intercepts: Host
    """(T, m)."""
    logits: Device
    """(T, m, scored rows), held out."""
    losses: Host
    """An estimate of their mean loss."""
    scales: Host
    """c, of the calibration."""
    score_slopes: Host
    """The calibration's factor on the ridge scores. It is 0 if they are only rounding errors."""
    ridge_weights: Host
    """The fraction of the logits that is from the calibrated ridge scores."""
    logistic_weights: Host
    """The fraction that is from logistic regression."""


class Candidate(NamedTuple):
    """Another model for some targets of a batch."""

    positions: Host
    """Of those targets, in the batch."""
    logits: Device
    """Held out, like the model's."""
    fit_all_rows: Callable[[Host, Host], tuple[Host, Host]]
    """Takes the indices in ``positions`` of the accepted targets, and their stacking weights.
    Returns their coefficients and intercepts. It may also improve ``logits`` in place."""
    training_fraction: float
    """Of the rows, in the fits that made ``logits``."""
    is_complementary: bool = False
    """Whether it holds other evidence than the model does, and not another estimate of it."""
    ridge_weight: float = 0.0
    logistic_weight: float | None = None
    """None leaves the model's as it is."""
