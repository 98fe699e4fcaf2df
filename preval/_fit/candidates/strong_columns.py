"""A second model of the few columns that the shared penalty shrinks too much.

A ridge coefficient, times λ, is its column's product with the residuals. That gives a score test,
at no cost, of freeing each column from the penalty.
"""

from dataclasses import replace

import numpy as np

from preval._fit.calibration import calibrate_ridge
from preval._fit.candidates.class_mixing import propose_class_mixing
from preval._fit.candidates.logistic.proposal import propose_logistic_regression
from preval._fit.context import Candidate, Context, LinearSystem, Model, RidgeFit, build_solver
from preval._fit.penalty.selection import select_penalties
from preval._fit.plan import FitPlan, fits_in_memory, set_solver
from preval._fit.ridge import finish_ridge
from preval._fit.stacking import stack_candidates
from preval._fit.targets import build_responses
from preval._problem.column_subset import estimate_column_bytes, select_columns
from preval._utils.types import Device, Host

_ALPHA = 1e-3  # over all columns. No hold-out would change so significant a selection.
_MIN_GAIN = 0.03  # of the held-out squared error
_MAX_COLUMNS, _ROWS_PER_COLUMN = 16, 10
_MIN_RATIO = 1.5  # of a selected column's statistic to the largest of the rest
_MIN_FEATURES = 30  # fewer do not show the null distribution
_SAMPLE_SIZE = 1000  # rows or columns: enough for a mean or a median
_PLAN = FitPlan("gram", np.dtype(np.float64))  # so few columns are cheap


def propose_strong_columns(ridge: RidgeFit, model: Model) -> Candidate | None:
    options, design = ridge.context.options, ridge.problem.design
    has_own_penalties = design.columns is not None or design.penalized_fraction < 1
    if design.varying_columns < _MIN_FEATURES or options.lambdas is not None or has_own_penalties:
        return None
    gains, fits = _estimate_gains(ridge), {}
    for position in np.flatnonzero(gains.max(axis=1) > _MIN_GAIN).tolist():
        columns = _select_strong_columns(ridge, gains[position])
        if len(columns) and (fit := _fit_columns(ridge.extract_target(position), columns)):
            fits[position] = fit
    if not fits:
        return None
    coefficients, intercepts, logits = zip(*fits.values(), strict=True)

    def fit_all_rows(accepted: Host, _: Host) -> tuple[Host, Host]:
        return np.concatenate(coefficients)[accepted], np.concatenate(intercepts)[accepted]

    joined = ridge.loss.backend.xp.concatenate([*map(ridge.loss.place, logits)])
    return Candidate(np.array([*fits]), joined, fit_all_rows, 1.0, is_complementary=True)


def _estimate_gains(ridge: RidgeFit) -> Host:
    """Return (T, p): the fraction of the held-out squared error that freeing a column removes."""
    design, penalty, backend = ridge.problem.design, ridge.penalty, ridge.loss.backend
    n, p, eigenvalue = len(design.distinct), design.varying_columns, design.mean_eigenvalue
    rows = np.arange(0, len(ridge.rows), -(-len(ridge.rows) // _SAMPLE_SIZE))
    loss = ridge.build_loss(rows, ridge.rows.weights[rows])
    residuals = (
        loss.place(ridge.scores.take(backend.to_device(rows), axis=2)) - loss.center_labels()
    )
    errors = loss.backend.to_host((residuals * residuals * loss.weights).sum(axis=(1, 2))) / len(
        rows
    )
    # A held-out residual is the fitted one over 1 − h.
    mean_leverage = min(p / n, 1) * eigenvalue / (eigenvalue + penalty.size)
    divisor = ridge.residual_trace or n * (1 - mean_leverage)
    factors = (penalty.size / divisor * penalty.get_factors(design.scaling)) ** 2
    factors /= np.maximum(design.scaled_variances, 1e-300)
    squares = np.einsum("tmp,tmp->tp", ridge.coefficients, ridge.coefficients)
    squares *= factors
    squares /= np.where(errors > 0, errors, np.inf)[:, None]
    return np.asarray(squares)


def _select_strong_columns(ridge: RidgeFit, gains: Host) -> Host:
    from scipy.special import chdtri  # which most fits need not import

    design, size = ridge.problem.design, ridge.holdout.size
    p, freedom = design.varying_columns, ridge.targets.class_count - 1
    # A null column's gain is χ²/(freedom·size). Dependent rows inflate all of them alike.
    critical, null_median = chdtri(freedom, [_ALPHA / p, 0.5]) / (freedom * size)
    if not gains.max() > critical:
        return np.zeros(0, np.intp)
    median = np.median(gains[design.scaling.scale > 0][:: -(-p // _SAMPLE_SIZE)])
    max_count = min(_MAX_COLUMNS, int(size // _ROWS_PER_COLUMN), p // 4)
    largest_other = np.partition(gains, -max_count - 1)[-max_count - 1]
    threshold = max(critical * max(median / null_median, 1), _MIN_RATIO * largest_other)
    return np.flatnonzero(gains > threshold)


def _fit_columns(ridge: RidgeFit, columns: Host) -> tuple[Host, Host, Device] | None:
    """Take the same steps on ``columns`` alone. Return coefficients, intercepts and logits."""
    options, runtime, plan = ridge.context
    design = ridge.problem.design
    context, problem = Context(replace(options, solver="auto"), runtime, _PLAN), None
    if runtime.memory.can_allocate(estimate_column_bytes(design.source, len(columns))):
        problem = set_solver(select_columns(ridge.problem, columns, True, runtime), "gram")
    if problem is None or not fits_in_memory(problem, runtime.memory, _PLAN.dtype):
        runtime.progress.defer_warning(
            "strong columns",
            f"Too little memory is available for a second model of the {len(columns)} strongest "
            "columns, which would usually lower the log-loss. Raise max_memory or free memory.",
        )
        return None
    system = LinearSystem(*build_solver(problem, build_responses(problem), context), ridge.holdout)
    selections = select_penalties(system, ridge.targets, context)
    if selections is None:
        return None
    second = finish_ridge(system, ridge.targets, selections, ridge.sample_weights, context)
    if second is None:
        return None
    model = calibrate_ridge(second)
    stack_candidates(second, model, (propose_class_mixing, propose_logistic_regression))
    coefficients = np.zeros(ridge.coefficients.shape, plan.dtype)
    rescaling = problem.design.scaling.scale / design.scaling.scale[columns]
    coefficients[:, :, columns] = model.coefficients * rescaling
    return coefficients, model.intercepts, model.logits.astype(plan.dtype)
