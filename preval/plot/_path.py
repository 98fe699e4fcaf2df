"""The loss against the penalty."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from preval._estimators.estimators import PaperPreVal, PreVal
from preval._utils.types import Host
from preval.plot._axes import create_axes
from preval.plot._pipeline import split_pipeline

_GRID_DECADES = 3  # on each side of the selected penalty
_GRID_SIZE = 31


def lambda_path(
    model: Any,
    ax: Axes | None = None,
    *,
    X: Any = None,
    y: Any = None,
    **fit_arguments: Any,
) -> Axes:
    """Draw the loss against the penalty, and mark the selected penalty.

    The search evaluates only a few penalties. Given the training data, this fits the full path.

    Parameters
    ----------
    model : PreVal, PaperPreVal or Pipeline
        A fitted model. It is not modified.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default, a new figure.
    X, y : array-like, optional
        The data that it was fitted on.
    **fit_arguments
        The ``sample_weight`` and ``groups`` that it was fitted with.

    Returns
    -------
    matplotlib.axes.Axes
    """
    transformers, model = split_pipeline(model)
    model._check_fitted()
    if X is None and (y is not None or fit_arguments):
        raise ValueError("The full path needs both X and y.")
    for step in transformers if X is not None else ():
        X = step.transform(X)
    curve = model.path_ if X is None else _fit_full_path(model, X, y, fit_arguments)
    ax = ax or create_axes(5.6, 3.8)
    if model._is_multilabel:
        ax.semilogx(*curve.T, color="C0", alpha=0.5, linewidth=1)
        chosen = model.path_[model.path_[:, :, 0] == np.asarray(model.lambda_)[:, None]]
        ax.plot(*chosen.T, "o", color="C1", label="chosen for each label")
    else:
        ax.semilogx(*model.path_.T, "o-" if X is None else "o", color="C0", label="tried")
        ax.axvline(model.lambda_, color="C1", linestyle="--", label=f"chosen: {model.lambda_:.3g}")
        if X is not None:
            ax.plot(*curve.T, color="C0", zorder=1)
    ax.xaxis.set_minor_formatter("")
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set(xlabel="Ridge penalty λ", ylabel="Held-out log-loss")
    ax.legend()
    return ax


def _fit_full_path(model: PreVal | PaperPreVal, X: Any, y: Any, arguments: dict[str, Any]) -> Host:
    log_lambdas = np.log10(
        np.append(
            model.path_[..., 0],
            np.outer(model.lambda_, [10.0**-_GRID_DECADES, 10.0**_GRID_DECADES]),
        )
    )
    log_lambdas = log_lambdas[np.isfinite(log_lambdas)]
    grid = np.logspace(log_lambdas.min(), log_lambdas.max(), _GRID_SIZE)
    clone = model.__sklearn_clone__().set_params(lambdas=grid)
    if isinstance(clone, PreVal):  # the path does not depend on these steps
        clone.set_params(refine=False, calibration="scale")
    return clone.fit(X, y, **arguments).path_
