"""Ridge regression of class indicators, and its exact held-out scores.

A row's score is its prediction by the model that was fitted without it, less that model's mean
response: the contribution of the features alone.
"""

from preval._problem.design import Design
from preval._ridge.cg.solver import ConjugateGradientSolver
from preval._ridge.dual import DualSolver
from preval._ridge.primal import PrimalSolver
from preval._ridge.primal_groups import GroupedPrimalSolver
from preval._ridge.solver import RidgeSolver

SOLVERS: tuple[type[RidgeSolver], ...] = (
    ConjugateGradientSolver,
    DualSolver,
    GroupedPrimalSolver,
    PrimalSolver,
)


def choose_solver_type(design: Design) -> type[RidgeSolver]:
    """Return the first of ``SOLVERS`` that supports the design."""
    return next(solver_type for solver_type in SOLVERS if solver_type.supports(design))
