"""The ROC curve."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from preval._utils.types import Host
from preval.evidence import Evaluation
from preval.evidence._metrics import compute_auc_error
from preval.evidence._tables import format_display_name
from preval.plot._axes import add_legend, create_axes
from preval.plot._held_out import get_held_out_predictions

_MAX_COLORED_CLASSES = 8  # more colors are hard to distinguish
_MAX_POINTS = 2000


def roc(model: Any, X: Any = None, y: Any = None, ax: Axes | None = None) -> Axes:
    """Draw the ROC curve of held-out rows, for each class against the rest.

    With over eight classes, it names only the best and the worst. For cross-validation, the curve
    pools the folds, and the legend gives the report's AUC.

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
    is_binary = len(classes) == 2 and cases.labels.ndim == 1
    sets, aucs = cases.get_auc_strata(), {}
    for index in range(is_binary, len(classes)):
        misranked = compute_auc_error(
            cases.compute_ranking_scores(index), *cases.binarize_labels(index), sets
        )
        if misranked is not None:
            aucs[index] = 1 - misranked.value
    if not aucs:
        raise ValueError("A ROC curve needs rows of at least two classes.")
    extremes = [extreme(aucs, key=aucs.__getitem__) for extreme in (max, min)]

    ax = ax or create_axes(5.2, 5.2)
    for index, auc in aucs.items():
        style: dict[str, Any] = {
            "label": f"class {format_display_name(classes[index])}: AUC {auc:.3f}"
        }
        if len(aucs) > _MAX_COLORED_CLASSES and index not in extremes:
            style = {"color": "0.6", "linewidth": 0.6, "alpha": 0.6, "zorder": 1}
        fpr, tpr = _compute_roc_curve(
            cases.compute_ranking_scores(index), *cases.binarize_labels(index)
        )
        ax.plot(fpr, tpr, clip_on=False, **style)
    ax.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1)
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="False positive rate", ylabel="True positive rate")
    is_report = isinstance(model, Evaluation) and X is None
    auc_text = str(model.auc) if is_report else f"{np.mean([*aucs.values()]):.3f}"
    ax.set_title(f"{'AUC' if is_binary else 'Mean AUC'} {auc_text}, {source}", fontsize="medium")
    add_legend(ax, loc="lower right")
    return ax


def _compute_roc_curve(scores: Host, is_positive: Host, weights: Host) -> tuple[Host, Host]:
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # one point for tied scores
    fpr, tpr = (
        np.append(0, (weights * mask)[order].cumsum()[ends]) for mask in (~is_positive, is_positive)
    )
    fpr, tpr = fpr / fpr[-1], tpr / tpr[-1]
    # Keep one point for each short step along the curve.
    kept = np.flatnonzero(np.diff(np.floor((fpr + tpr) * _MAX_POINTS / 2), prepend=-1))
    return fpr[kept], tpr[kept]
