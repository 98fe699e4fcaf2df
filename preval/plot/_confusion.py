"""The confusion matrix."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from preval._utils.types import Host
from preval.evidence._metrics import Predictions
from preval.plot._axes import create_axes, set_class_ticks
from preval.plot._held_out import get_held_out_predictions

_MAX_ANNOTATED_CLASSES = 20  # with more classes, the cells are too small for numbers
_OUTCOMES = "true\nnegative", "false\npositive", "false\nnegative", "true\npositive"


def confusion(model: Any, X: Any = None, y: Any = None, ax: Axes | None = None) -> Axes:
    """Draw how many held-out rows of each class were predicted as each class.

    Colours show the fraction of the true class, so that rare classes are visible. With a label
    matrix, each label gets a row with its four outcomes.

    Parameters
    ----------
    model : PreVal, PaperPreVal, Pipeline or Evaluation
        A fitted model, or what ``evaluate`` returned.
    X, y : array-like, optional
        A test set, to use in place of the held-out training rows.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    cases, classes, source = get_held_out_predictions(model, X, y)
    k, is_multilabel = len(classes), cases.labels.ndim == 2
    counts, weights = (
        _compute_confusion_matrix(cases, v) for v in (np.ones(len(cases.weights)), cases.weights)
    )
    by_true_class = weights.reshape(-1, 2 if is_multilabel else k)
    class_totals = by_true_class.sum(axis=1, keepdims=True).clip(1e-300)
    fractions = (by_true_class / class_totals).reshape(counts.shape)

    side_length = float(np.clip(3.5 + 0.3 * k, 4.5, 9))
    ax = ax or create_axes(7 if is_multilabel else side_length + 1, side_length)
    image = ax.imshow(
        fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest"
    )
    ax.figure.colorbar(image, ax=ax, label="Fraction of the true class")
    if k <= _MAX_ANNOTATED_CLASSES:
        for (row, column), count in np.ndenumerate(counts):
            color = "white" if fractions[row, column] > 0.55 else "black" if count else "0.75"
            size = "medium" if k <= 6 else "x-small"
            ax.text(column, row, f"{count:,.0f}", ha="center", va="center", color=color, size=size)
    set_class_ticks(ax.yaxis, classes.tolist())
    if is_multilabel:
        ax.set_xticks(range(len(_OUTCOMES)), _OUTCOMES)
    else:
        set_class_ticks(ax.xaxis, classes.tolist(), is_horizontal=True)
        ax.set(xlabel="Predicted class", ylabel="True class")
    ax.set_title(f"{len(cases.weights):,} rows, {source}", fontsize="medium")
    return ax


def _compute_confusion_matrix(cases: Predictions, weights: Host) -> Host:
    proba, labels, k = cases.proba, cases.labels, cases.proba.shape[1]
    if labels.ndim == 1:
        return np.bincount(labels * np.intp(k) + proba.argmax(axis=1), weights, k * k).reshape(k, k)
    cells = np.where(labels < 0, -1, 2 * labels + (proba > 0.5))
    return np.column_stack([np.einsum("nk,n->k", cells == cell, weights) for cell in range(4)])
