"""The loop over λ. It runs a search for each target, and solves each λ once for all of them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from preval._fit.context import Context
from preval._fit.penalty.search import Proposal, Search
from preval._ridge.solver import Solution
from preval._utils.types import Host

_MIN_FLOAT32_EXPONENT = -8  # decades from the mean eigenvalue: float32 resolves nothing below

Evaluator = Callable[[list[tuple[int, Solution]]], tuple[Host, Any]]
"""Takes pairs of a target and a solution. Returns their losses, and a calibration for each."""


class Trials:
    """One search's evaluations, and the best of them that is numerically accurate."""

    def __init__(self, search: Search) -> None:
        self.search, self.penalty, self.loss = search, np.nan, np.inf
        self.solution: Solution | None = None
        self.calibration: Any = None
        self.evaluations: list[tuple[float, float, bool]] = []
        """Each λ, its loss, and whether it is accurate."""

    @property
    def path(self) -> Host:
        return np.array(sorted(self.evaluations))[:, :2]

    def record(
        self, proposal: Proposal, solution: Solution | None, loss: float, calibration: Any
    ) -> bool:
        """Return False if a higher precision would change the result."""
        if solution is None:
            self.search.tell(proposal, np.inf, 0.0)
            return proposal.is_optional
        # An inaccurate λ means refitting in float64, so it needs a clear gain. A very small one
        # needs that too, or float64 would select it where float32 could not.
        needs_margin = proposal.needs_clear_gain or not solution.is_accurate
        is_better = self.loss - loss > (self.search.compute_tolerance(loss) if needs_margin else 0)
        if is_better and solution.is_accurate:
            self.penalty, self.loss = proposal.penalty, loss
            self.solution, self.calibration = solution, calibration
        if loss >= self.loss:  # omit what looked better but was rejected
            self.evaluations.append((proposal.penalty, loss, solution.is_accurate))
        self.search.tell(proposal, max(loss, self.loss), solution.residual_freedom.trace)
        return solution.is_accurate or not is_better


def run_trials(
    trials: list[Trials],
    solve: Callable[[float], Solution | None],
    evaluate: Evaluator,
    context: Context,
) -> bool:
    """Advance all the searches in step. Return False if the plan's fallback should take over.

    One call of ``evaluate`` takes a whole round, with any mix of targets and penalties.
    """
    _, runtime, plan = context
    solutions: dict[float, Solution | None] = {}

    def ask_all() -> list[tuple[int, Proposal]]:
        return [(index, p) for index, each in enumerate(trials) for p in each.search.ask()]

    def run_round(requests: list[tuple[int, Proposal]]) -> bool:
        for _, (penalty, exponent) in requests:
            if plan.has_fallback and exponent < _MIN_FLOAT32_EXPONENT:
                return False
            if penalty not in solutions:
                solutions[penalty] = solve(penalty)
        solved = [(index, found) for index, p in requests if (found := solutions[p.penalty])]
        results = zip(*evaluate(solved), strict=True) if solved else iter(())
        for index, proposal in requests:
            solution = solutions[proposal.penalty]
            loss, calibration = next(results) if solution else (np.inf, None)
            if (
                not trials[index].record(proposal, solution, loss, calibration)
                and plan.has_fallback
            ):
                return False
        if len(trials) == 1:  # no λ recurs, and its factor is as large as the next one
            solutions.clear()
        return True

    runtime.progress.set_stage("λ search")
    return all(map(run_round, runtime.progress.track(iter(ask_all, []))))
