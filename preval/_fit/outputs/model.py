"""What an estimator stores of a fit."""

from typing import Any, NamedTuple

import numpy as np

from preval._problem.dataset import Dataset
from preval._utils.types import Host


class FitSummary(NamedTuple):
    penalty: Any
    """A number or, like ``scale`` and ``logistic_share``, one for each label of a matrix."""
    scale: Any
    path: Host
    """(evaluations, 2): each penalty and its loss."""
    logistic_share: Any = 0.0
    solver: str = "gram"
    means: Host | None = None
    """Of the columns, without any excluded outliers."""


class HeldOut(NamedTuple):
    """The ``loo_`` attributes, with a column for every class in y."""

    proba: Host
    labels: Host
    weights: Host
    rows: Host | None
    """The row indices, if they are only a sample."""
    log_loss: float
    accuracy: float


class FittedModel(NamedTuple):
    classes: Host
    coef: Host
    intercept: Host
    feature_mean: Host
    feature_std: Host
    fit: FitSummary
    held_out: HeldOut | None
    nonempty_columns: Host | None
    """True for the columns that the arrays above describe."""
    indicator_columns: Host
    """The columns that have a missing-value indicator. Those terms end the arrays above."""
    incomplete_columns: Host
    """The columns that had missing values."""


def build_fitted_model(
    data: Dataset,
    classes: Host,
    coef: Host,
    intercept: Host,
    fit: FitSummary,
    held_out: HeldOut | None,
) -> FittedModel:
    means, variances, _ = data.statistics.columns
    indicators = data.indicator_columns
    incomplete = indicators if data.imputation is None else data.imputation.incomplete_columns
    columns = data.nonempty_columns, indicators, incomplete
    return FittedModel(classes, coef, intercept, means, np.sqrt(variances), fit, held_out, *columns)


def order_like_last_pass(data: Dataset, row_indices: Host) -> Host | slice:
    """Return what sorts these rows as the last pass over batches gave them."""
    order = data.last_order
    if order is None or np.array_equal(order, row_indices):
        return slice(None)
    return np.argsort(np.argsort(order).take(row_indices))
