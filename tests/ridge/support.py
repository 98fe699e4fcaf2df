"""Construct a ridge solver directly, without the rest of the fit pipeline."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from preval._inputs.options import Options
from preval._problem.preparation import prepare_problem
from preval._problem.reading import from_arrays
from preval._ridge.responses import Responses
from preval._runtime.runtime import open_runtime


@contextmanager
def open_solver(solver_type, X, y, weights=None, groups=None, backend="numpy", **overrides):
    """Yield the solver and the projected class indicators. `overrides` replace problem fields."""
    with open_runtime(Options(backend=backend), X) as runtime:
        data = from_arrays(X, y, weights, groups, Options(), runtime)
        problem = replace(prepare_problem(data, True), **overrides)
        solver = solver_type(problem, runtime, np.dtype("f8"))
        yield solver, solver.project(Responses(problem.labels, problem.prior, problem.k))
