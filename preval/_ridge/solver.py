"""The protocol of a ridge solver, and the records that it returns."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from preval._problem.dependence.points import Geometry
from preval._problem.design import Design
from preval._problem.problem import Problem
from preval._problem.splitter import SearchSample
from preval._ridge.factor import Penalty, ResidualFreedom
from preval._ridge.leverages import LeverageSketch
from preval._ridge.responses import Responses
from preval._ridge.scores import Scores
from preval._runtime.memory import Memory
from preval._runtime.runtime import Runtime
from preval._utils.types import Device, Host


class Solution(NamedTuple):
    """The solution for one penalty, scored on the search sample."""

    penalty: Penalty
    scores: Device
    """(responses, rows of the search sample), held out."""
    factors: Any
    """What the solver needs in order to finish the fit with this penalty."""
    is_accurate: bool
    """False if rounding errors are significant in the scores."""
    residual_freedom: ResidualFreedom


class GramInverse(NamedTuple):
    U: Device
    """U·Uᵀ inverts the columns' penalized Gram matrix or, if U is a vector, its diagonal."""
    degrees_of_freedom: float
    """Of one response's coefficients."""
    sample: SearchSample | None
    """Rows in memory that represent all of them."""
    sketch: LeverageSketch | None = None


class RidgeResult(NamedTuple):
    coefficients: Device
    """(responses, p), for the scaled columns."""
    scores: Scores
    """Held out, for distinct rows in any order."""
    inverse: GramInverse | None = None
    """For logistic refinement, where the solver supports that."""


class RidgeSolver(Geometry, Protocol):
    """Holds the Gram matrix or its equivalent, and no responses.

    The calls are ``project``, then ``prepare`` for any subset of the responses, ``solve`` for each
    penalty, and ``finish`` for the selected one. The problem's classes only stratify its samples.
    """

    problem: Problem
    sample: SearchSample

    @property
    def bulk_fraction(self) -> float:
        """The fraction of the Gram matrix's trace that the search for λ should start from."""

    def __init__(self, problem: Problem, runtime: Runtime, dtype: np.dtype[Any]) -> None: ...

    @staticmethod
    def supports(design: Design) -> bool: ...

    @staticmethod
    def estimate_bytes(problem: Problem, memory: Memory, itemsize: int) -> float:
        """Return the peak size of its own matrices."""

    def update_groups(self, problem: Problem) -> bool:
        """Adopt a problem that differs only in its groups. Return False if that needs X again."""

    def has_eigenvalue_below(self, threshold: float) -> bool:
        """Return whether the Gram matrix has one."""

    def sample_rows(self, size: float) -> Host:
        """Return the distinct rows' weights in a sample that it can score on its own."""

    def project(self, responses: Responses) -> Responses:
        """Add any sums over X that it needs. The first call shares the Gram matrix's pass."""

    def prepare(self, responses: Responses, held_weights: Host) -> Any:
        """Return the state that no penalty changes. ``held_weights`` is by row index."""

    def solve(self, state: Any, penalty: Penalty) -> Solution | None:
        """Return None if the factorization fails or the iteration does not converge."""

    def finish(self, state: Any, solution: Solution, is_scored: Host | None) -> RidgeResult | None:
        """Score at least these distinct rows, or all. Return None where ``solve`` would."""
