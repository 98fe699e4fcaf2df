"""Select for each target the penalty whose held-out scores calibrate to the least log-loss."""

from collections import Counter
from collections.abc import Iterator
from functools import cache

import numpy as np

from preval._fit.calibration import Calibration, clip_scores, fit_calibration
from preval._fit.comparison import compare_candidates, estimate_gains
from preval._fit.context import Context, LinearSystem, Selection
from preval._fit.losses import LOSS_FLOOR, build_loss
from preval._fit.penalty.search import AdaptiveSearch, GridSearch, Search, Spectrum
from preval._fit.penalty.selection_bias import BiasEstimator
from preval._fit.penalty.trials import Trials, run_trials
from preval._fit.targets import TargetBatch
from preval._problem.problem import Problem
from preval._ridge.factor import MAX_EFFECTIVE_RANK, Penalty
from preval._ridge.solver import Solution
from preval._utils.types import Device, Host

# Times the mean eigenvalue, where no row can be held out. With one row for each class, a smaller
# penalty amplifies the noise in the directions of least variance.
_IN_SAMPLE_PENALTY = 2.0
# A gain matters if it is over this fraction of the loss, plus up to as much again for noise.
_RELATIVE_TOLERANCE = 0.005
_NOISE_TOLERANCE = 0.25  # nats over all observations
_INTERPOLATION_PENALTY = (
    3  # chance in m directions can lower the loss by about this many parts in m
)
# Each selected λ costs a pass over X. Where that takes more operations than this, many targets
# share a λ that costs each of them at most so many nats in all, and so many for each row.
_MAX_CHEAP_PASS, _SHARING_LOSS, _MAX_SHARING_LOSS = 1e9, 12.0, 0.0025


def select_penalties(
    system: LinearSystem, targets: TargetBatch, context: Context
) -> list[Selection] | None:
    """Select λ, and then whether the columns that scaling shrank get a lower penalty.

    The system's responses are those of ``targets``. Return None if the precision is insufficient.
    """
    selector, design = _Selector(system, targets, context), system.solver.problem.design
    plain = selector.run_searches([None] * len(targets.indices), uses_factors=False)
    if plain is None or any(trials.solution is None for trials in plain):
        return None
    if context.plan.has_fallback and not all(trials.calibration.slopes for trials in plain):
        return None  # the scores are only rounding errors
    selections = selector.collect_selections(plain)
    if design.scaling.penalty_factors is None or not system.holdout.testable.any():
        return selections
    factored = selector.run_searches([trials.search.first_loss for trials in plain], True)
    if factored is None:
        return None
    for index, selection in selector.collect_improvements(plain, factored):
        selections[index] = selection
    return selections


def group_by_penalty(
    selections: dict[int, Selection], problem: Problem
) -> Iterator[dict[int, Selection]]:
    """Group the targets by penalty. If passes are slow, cover them with as few as possible."""
    can_move, pending = _shares_penalties(problem), dict(selections)

    def list_options(selection: Selection) -> list[tuple[float, bool]]:
        """A target's own best counts twice."""
        penalties = [selection.penalty, *(selection.equivalent_penalties if can_move else ())]
        return [(penalty, selection.uses_penalty_factors) for penalty in penalties]

    while pending:
        options = {index: list_options(selection) for index, selection in pending.items()}
        best, _ = Counter(each for own in options.values() for each in own).most_common(1)[0]
        members = [index for index, own in options.items() if best in own]
        yield {index: pending.pop(index)._replace(penalty=best[0]) for index in members}


def _shares_penalties(problem: Problem) -> bool:
    n, p = problem.design.source.shape
    return problem.is_multitarget and n * p * min(n, p) > _MAX_CHEAP_PASS


class _Selector:
    def __init__(self, system: LinearSystem, targets: TargetBatch, context: Context) -> None:
        solver, responses, holdout = system
        _, runtime, plan = context
        self._solver = solver
        self._holdout = holdout
        self._targets = targets
        self._context = context
        self._state = solver.prepare(responses, holdout.weights)
        self._design = solver.problem.design
        labels = targets.labels.take(solver.sample.row_indices, axis=1)
        self._weights = holdout.mask_untestable(labels[0], solver.sample.rows.weights)
        self._loss = build_loss(runtime.backend, labels, self._weights, targets.priors, plan.dtype)

    def run_searches(
        self, references: list[float | None], uses_factors: bool
    ) -> list[Trials] | None:
        """A search is abandoned unless its first loss is clearly under any reference."""
        solver, unit, holdout = self._solver, self._design.scaling.unit, self._holdout
        start = np.eye(1, 1 + self._targets.output_count)[0]
        trials = [Trials(search) for search in self._build_searches(references)]
        self._bias = BiasEstimator(self._targets, holdout, self._weights, solver.sample.row_indices)

        def solve(penalty: float) -> Solution | None:
            solution = solver.solve(self._state, Penalty(penalty / unit, uses_factors))
            if solution is None:
                return None
            factors = None if solver.problem.is_multitarget else solution.factors
            return solution._replace(factors=factors)

        def evaluate(pairs: list[tuple[int, Solution]]) -> tuple[Host, list[Calibration]]:
            positions, scores = np.array([index for index, _ in pairs]), self._gather_scores(pairs)
            loss, best = self._loss.select(positions), [trials[i].calibration for i, _ in pairs]
            is_cold = best.count(None) == len(best)
            starts = (
                None if is_cold else np.array([each.parameters if each else start for each in best])
            )
            calibration = fit_calibration(loss, holdout, scores, starts, is_final=False)
            losses = calibration.losses * [self._penalize_interpolation(each) for _, each in pairs]
            self._bias.add(loss, positions, scores, calibration, losses)
            return losses, [*map(Calibration, *calibration)]

        return trials if run_trials(trials, solve, evaluate, self._context) else None

    def collect_selections(self, trials: list[Trials]) -> list[Selection]:
        return [self._build_selection(index, each) for index, each in enumerate(trials)]

    def collect_improvements(
        self, plain: list[Trials], factored: list[Trials]
    ) -> Iterator[tuple[int, Selection]]:
        """Yield the targets whose paired gain exceeds both its standard error and the tolerance."""
        indices = [
            i for i, each in enumerate(factored) if each.solution and not each.search.is_abandoned
        ]
        if not indices:
            return
        before, after = (self._compute_row_losses(indices, trials) for trials in (plain, factored))
        gains, errors = estimate_gains(before - after, self._weights)
        for index, gain, error in zip(indices, gains, errors, strict=True):
            loss = plain[index].loss
            if compare_candidates(loss, gain, 0, max(error, self._compute_tolerance(loss))):
                yield index, self._build_selection(index, factored[index])

    def _build_searches(self, references: list[float | None]) -> list[Search]:
        solver, design, lambdas = self._solver, self._design, self._context.options.lambdas
        if lambdas is not None:  # a tie goes to the largest
            return [GridSearch(np.unique(lambdas)[::-1].tolist()) for _ in references]
        unit = design.scaling.unit
        mean = design.mean_eigenvalue * unit * min(solver.bulk_fraction, design.penalized_fraction)
        if not self._holdout.testable.any():
            return [GridSearch([mean * _IN_SAMPLE_PENALTY]) for _ in references]
        has_eigenvalue_below = cache(
            lambda threshold: solver.has_eigenvalue_below(threshold / unit)
        )
        spectrum = Spectrum(
            len(design.distinct), max(design.varying_columns, 1), mean, has_eigenvalue_below
        )
        return [AdaptiveSearch(spectrum, self._compute_tolerance, each) for each in references]

    def _compute_tolerance(self, loss: float) -> float:
        size = self._holdout.size
        tolerance = _RELATIVE_TOLERANCE * (loss + LOSS_FLOOR)
        tolerance += min(_NOISE_TOLERANCE / size, _RELATIVE_TOLERANCE * loss)
        is_shared = _shares_penalties(self._solver.problem)
        return tolerance + is_shared * min(_SHARING_LOSS / size, _MAX_SHARING_LOSS)

    def _penalize_interpolation(self, solution: Solution) -> float:
        """Return a factor on the loss, which is over 1 where the fit nearly interpolates.

        Every held-out score then depends on the same few directions, and can fit by chance.
        """
        if self._holdout.observations is not None:
            return 1.0
        safe_rank = min(MAX_EFFECTIVE_RANK, len(self._design.distinct) / 4)
        excess = 1 / solution.residual_freedom.effective_rank - 1 / safe_rank
        return 1 + _INTERPOLATION_PENALTY * max(excess, 0)

    def _gather_scores(self, pairs: list[tuple[int, Solution]]) -> Device:
        """Return (len(pairs), m, n): the clipped scores of each target in its solution."""
        m, xp = self._targets.output_count, self._context.runtime.backend.xp
        parts = [solution.scores[index * m : (index + 1) * m] for index, solution in pairs]
        scores = parts[0] if len(parts) == 1 else xp.concatenate(parts)
        return clip_scores(self._loss, self._loss.place(scores.reshape(len(parts), m, -1)))

    def _compute_row_losses(self, indices: list[int], trials: list[Trials]) -> Host:
        scores = self._gather_scores([(i, found) for i in indices if (found := trials[i].solution)])
        loss = self._loss.select(np.array(indices))
        calibrations = (trials[index].calibration for index in indices)
        logits = Calibration(*map(np.array, zip(*calibrations, strict=True))).compute_logits(
            loss, scores
        )
        return loss.backend.to_host(loss.compute_row_losses(logits))

    def _build_selection(self, index: int, trials: Trials) -> Selection:
        solution, bias = trials.solution, None
        assert solution is not None
        max_loss = trials.loss + trials.search.compute_tolerance(trials.loss)
        if self._bias.is_material(index, trials.loss):
            bias = self._bias.get_bias(self._loss, index, self._gather_scores([(index, solution)]))
        return Selection(
            trials.penalty,
            solution.penalty.uses_penalty_factors,
            trials.loss,
            trials.path,
            [
                value
                for value, loss, is_accurate in trials.evaluations
                if is_accurate and loss <= max_loss
            ],
            trials.calibration.parameters,
            bias,
            None if solution.factors is None else solution,
        )
