"""Fit some columns with no penalty, so that their coefficients are adjusted for all the others.

The ridge fit projects them out of the other columns. A logistic model then fits their coefficients
jointly with the scale of its held-out logits, as in Tibshirani and Efron's prevalidation.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import eigh

from preval._fit.calibration import MIN_SCALE
from preval._fit.context import Model, RidgeFit, build_solver
from preval._fit.losses import build_loss, center_outputs
from preval._fit.plan import FitPlan, describe_failure
from preval._fit.targets import build_responses
from preval._inputs.options import Options
from preval._optimize.lbfgs import minimize_lbfgs
from preval._problem.column_subset import select_columns
from preval._problem.dataset import Dataset
from preval._problem.problem import Problem
from preval._ridge.cg.solver import count_folds
from preval._ridge.factor import Penalty
from preval._sources.arrays import ArraySource
from preval._utils.arrays import is_sparse
from preval._utils.types import Host
from preval.backend import get_backend

# Each unpenalized column's sum of squares is this many times the λ that the search starts from.
_INFLATION = 1e4
_MIN_EIGENVALUE = 1e-10  # of their correlation matrix: smaller ones are collinearity
_FOLD_COUNT = 10
_NEGLIGIBLE_OPTIMISM = 1e-3  # nats, which is about the coefficients over the observations
# This prior moves an ordinary coefficient by under 1%, and keeps a separating one finite.
_COEFFICIENT_DEVIATION = 4.0
_SCALE_DEVIATION = 3.0  # about a mean of 1, since the logits are calibrated already
_TOLERANCE, _MAX_EVALUATIONS = 1e-4, 200  # nats over all rows
_PLAN = FitPlan("gram", np.dtype(np.float64))


def find_source_columns(data: Dataset, options: Options) -> Host:
    """Return the user's column that each of the fit's terms comes from."""
    columns, is_nonempty = options.source_columns, data.nonempty_columns
    if columns is None:
        count = data.source.shape[1] - len(data.indicator_columns)
        columns = np.arange(count if is_nonempty is None else len(is_nonempty))
    columns = columns if is_nonempty is None else columns[is_nonempty]
    return np.append(columns, columns.take(data.indicator_columns))


def mark_unpenalized(data: Dataset, options: Options) -> Host:
    if options.unpenalized is None:
        return np.zeros(data.source.shape[1], bool)
    return np.isin(find_source_columns(data, options), options.unpenalized)


def remove_penalty(problem: Problem, is_unpenalized: Host, lambdas: Host | None) -> Problem:
    """Scale these columns up until no λ shrinks them, which works alike for every solver."""
    design, scaling = problem.design, problem.design.scaling
    is_unpenalized = is_unpenalized & (scaling.scale > 0)
    if not is_unpenalized.any():
        return problem
    penalty = design.mean_eigenvalue if lambdas is None else lambdas.max() / scaling.unit / 100
    squares = _INFLATION * max(penalty, design.mean_eigenvalue) / len(design.distinct)
    scale = scaling.scale.copy()
    scale[is_unpenalized] = np.sqrt(squares / design.statistics.columns.variance[is_unpenalized])
    inflated = replace(design, scaling=scaling._replace(scale=scale), shared=None)
    fraction = design.mean_eigenvalue / inflated.mean_eigenvalue
    return replace(problem, design=replace(inflated, penalized_fraction=fraction))


def read_covariates(data: Dataset, ridge: RidgeFit) -> "Covariates | None":
    """Return None if no unpenalized column varies, or there are no held-out scores."""
    design, options = ridge.problem.design, ridge.context.options
    if options.unpenalized is None or not ridge.holdout.testable.any():
        return None
    is_unpenalized = mark_unpenalized(data, options)
    is_unpenalized = is_unpenalized if design.columns is None else is_unpenalized[design.columns]
    columns = np.flatnonzero(is_unpenalized & (design.scaling.scale > 0))
    return Covariates(ridge, columns) if len(columns) else None


class Covariates:
    """The unpenalized columns that vary, for a fit of one target."""

    def __init__(self, ridge: RidgeFit, columns: Host) -> None:
        self._columns, self._backend = columns, get_backend("numpy")
        self._problem = select_columns(ridge.problem, columns, True, ridge.context.runtime)
        design = self._problem.design
        assert isinstance(design.source, ArraySource)
        X = design.source.X[ridge.rows.index]
        means, variances, _ = design.statistics.columns
        values = ((X.toarray() if is_sparse(X) else X) - means) / np.sqrt(variances)
        self._fractions = ridge.rows.weights / ridge.rows.weights.sum()
        weighted = values * np.sqrt(self._fractions)[:, None]
        eigenvalues, vectors = eigh(self._backend.multiply(weighted.T, weighted))
        is_kept = eigenvalues > _MIN_EIGENVALUE
        rotation = (vectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])).T
        # Orthonormal covariates, the last of which is constant, and their map from scaled columns.
        self._basis = np.vstack([self._backend.multiply(rotation, values.T), np.ones(len(values))])
        self._transform = rotation / (
            np.sqrt(variances) * ridge.problem.design.scaling.scale[columns]
        )

    def remove_self_influence(self, ridge: RidgeFit) -> RidgeFit:
        """Remove from the scores what holding a row out changes in the covariates' own fit.

        That change opposes the row's label, and can outweigh the scores of wide data.
        """
        design = self._problem.design
        holdout = ridge.holdout
        backend = ridge.context.runtime.backend
        groups = design.groups
        if ridge.problem.design.solver == "cg" and holdout.observations is None:
            groups = ridge.problem.assign_folds(count_folds(ridge.problem))
        problem = replace(self._problem, design=replace(design, solver="gram", groups=groups))
        solver, responses = build_solver(
            problem, build_responses(problem), ridge.context._replace(plan=_PLAN)
        )
        state = solver.prepare(responses, holdout.weights)
        solution = solver.solve(state, Penalty(design.mean_eigenvalue / _INFLATION))
        if not (result := solution and solver.finish(state, solution, None)):
            raise ValueError(describe_failure(_PLAN, ridge.context.options.lambdas))
        changes = self._residualize(
            backend.to_host(result.scores.select_rows(backend, ridge.rows.index))
        )[1]
        changes = ridge.loss.backend.to_device(changes.astype(ridge.scores.dtype))
        return replace(ridge, held_out_scores=ridge.scores - changes)

    def refit(self, ridge: RidgeFit, model: Model) -> Model:
        """Fit logits Γ·covariates + s·residuals, where those are what they leave of the model's."""
        holdout = ridge.holdout
        weights = ridge.loss_weights
        logits = center_outputs(ridge.loss.backend.to_host(model.logits))[0]
        projection, residuals = self._residualize(logits)
        parameters = self._minimize(ridge, residuals, weights, np.append(projection, 1.0))
        logits = self._compute_logits(parameters, residuals)
        if parameters.size > _NEGLIGIBLE_OPTIMISM * holdout.size:
            design = ridge.problem.design
            folds = ridge.select_scored(ridge.problem.assign_folds(_FOLD_COUNT))
            held_fractions = (
                holdout.weights[design.duplicates.first_indices] / design.distinct.weights
            )
            held_weights = weights * ridge.select_scored(held_fractions)
            for in_fold in folds == np.unique(folds)[:, None]:
                refitted = self._minimize(
                    ridge, residuals, (weights - held_weights * in_fold).clip(0), parameters
                )
                logits[:, in_fold] = self._compute_logits(refitted, residuals)[:, in_fold]

        scale = parameters[-1]
        added = parameters[:-1].reshape(projection.shape) - scale * projection
        coefficients = scale * model.coefficients
        coefficients[0][:, self._columns] += np.einsum("mr,rq->mq", added[:, :-1], self._transform)
        return model._replace(
            coefficients=coefficients,
            intercepts=scale * model.intercepts + added[:, -1],
            logits=ridge.loss.backend.to_device(logits[None].astype(model.logits.dtype)),
        )

    def _residualize(self, values: Host) -> tuple[Host, Host]:
        """Return the (m, n) values' coefficients on the covariates, and what those leave."""
        projection = self._backend.multiply(values * self._fractions, self._basis.T)
        return projection, values - self._backend.multiply(projection, self._basis)

    def _compute_logits(self, parameters: Host, residuals: Host) -> Host:
        """The parameters are Γ, flattened, and then s."""
        logits = self._backend.multiply(parameters[:-1].reshape(len(residuals), -1), self._basis)
        return np.asarray(logits + parameters[-1] * residuals)

    def _minimize(
        self, ridge: RidgeFit, residuals: Host, weights: Host, start: Host, fits_scale: bool = True
    ) -> Host:
        m, n = residuals.shape
        size = ridge.holdout.size
        priors = ridge.targets.priors
        loss = build_loss(self._backend, ridge.labels, weights, priors, residuals.dtype)
        factor, count = weights.sum() / (n * ridge.loss_weights.sum()), len(start) - 1
        variances = np.append(
            np.full(count, loss.logit_factor * _COEFFICIENT_DEVIATION**2), _SCALE_DEVIATION**2
        )
        means, precisions = np.eye(1, count + 1, count)[0], 1 / (variances * size)
        curvatures = np.append(
            np.ones(count), np.einsum("mn,mn,n", residuals, residuals, self._fractions)
        )
        # A class that cannot be held out has no weight here, so its coefficients stay as they are.
        is_free = ridge.holdout.testable if m > 1 else ridge.holdout.testable.all(keepdims=True)
        units = np.append(is_free.repeat(len(self._basis)), fits_scale)
        units = units / np.sqrt(curvatures / (loss.logit_factor * priors.shape[1]) + precisions)

        def evaluate(steps: Host, _: Host) -> tuple[Host, Host]:
            parameters = start + steps[0] * units
            errors = self._compute_logits(parameters, residuals)
            prior_gradient = (parameters - means) * precisions
            value = (
                factor * loss.compute_residuals(errors[None])
                + prior_gradient @ (parameters - means) / 2
            )
            gradient = np.append(
                self._backend.multiply(errors, self._basis.T), (errors * residuals).sum()
            )
            return value, ((factor * gradient + prior_gradient) * units)[None]

        zeros, tolerances = np.zeros((1, count + 1)), np.array([_TOLERANCE / size])
        steps, _ = minimize_lbfgs(self._backend, evaluate, zeros, tolerances, _MAX_EVALUATIONS)
        parameters: Host = start + steps[0] * units
        if parameters[-1] >= MIN_SCALE:
            return parameters
        parameters[-1] = MIN_SCALE  # a negative scale would invert the other columns' effects
        return self._minimize(ridge, residuals, weights, parameters, fits_scale=False)
