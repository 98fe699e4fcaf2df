"""The reliability diagram."""

from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from preval._utils.types import Host
from preval.evidence._metrics import compute_errors
from preval.evidence._tables import format_display_name
from preval.plot._axes import LITERAL_TEXT_OPTIONS, add_legend, create_axes
from preval.plot._held_out import HeldOutPredictions, get_held_out_predictions

_ROWS_PER_BIN, _MIN_BINS, _MAX_BINS = 25, 3, 12
_Z_95 = 1.96


def reliability(
    model: Any, bins: int | None = None, ax: Axes | None = None, *, X: Any = None, y: Any = None
) -> Axes:
    """Draw observed frequencies against held-out probabilities, with 95% intervals.

    With two classes it shows the probability of ``classes_[1]``; with more, that of each row's
    predicted class; and with a label matrix, every label's. Points on the diagonal are calibrated.
    The intervals assume independent rows.

    Parameters
    ----------
    model : PreVal, PaperPreVal, Pipeline or Evaluation
        A fitted model, or what ``evaluate`` returned.
    bins : int, optional
        The number of points, each for equally many rows. By default one for each 25, from 3 to 12.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default, a new figure.
    X, y : array-like, optional
        A test set, to use in place of the held-out training rows.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if bins is not None and not isinstance(bins, Integral):
        raise TypeError("bins must be an integer. Pass a test set by name, as X= and y=.")
    if bins is not None and bins < 1:
        raise ValueError(f"bins must be at least 1, not {bins}.")
    predictions = get_held_out_predictions(model, X, y)
    confidence, outcomes, weights, event = _get_confidence_and_outcomes(predictions)
    bins = bins or int(np.clip(len(confidence) // _ROWS_PER_BIN, _MIN_BINS, _MAX_BINS))
    edges = np.quantile(confidence, np.arange(1, bins) / bins)
    _, bin_indices = np.unique(edges.searchsorted(confidence), return_inverse=True)  # no empty bins
    weights = weights / weights.max()
    weight_sums = np.bincount(bin_indices, weights)
    effective_sizes = weight_sums**2 / np.bincount(bin_indices, weights**2)
    mean_confidence, observed = (
        np.bincount(bin_indices, weights * v) / weight_sums for v in (confidence, outcomes)
    )
    low, high = _compute_wilson_interval(observed, effective_sizes)

    ax = ax or create_axes(5.2, 5.2)
    counts, histogram_edges = np.histogram(confidence, 25, (0, 1))
    ax.stairs(
        0.12 * counts / counts.max(),
        histogram_edges,
        fill=True,
        color="0.85",
        label="distribution of rows",
    )
    ax.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1, label="calibrated")
    ax.vlines(mean_confidence, low, high, "C0", alpha=0.6, label="95% interval")
    label = f"{predictions.source}, about {round(len(confidence) / len(weight_sums)):,} to a point"
    ax.plot(mean_confidence, observed, "o-", color="C0", clip_on=False, label=label)
    ax.set_xlabel(f"Probability given to {event}", **LITERAL_TEXT_OPTIONS)
    ax.set(xlim=(0, 1), ylim=(0, 1), ylabel="Fraction of rows in that class")
    summary = compute_errors(predictions.cases)
    ax.set_title(
        f"Log-loss {summary.log_loss.value:.3f}, accuracy {1 - summary.error_rate.value:.3f}"
    )
    add_legend(ax, loc="upper left")
    return ax


def _get_confidence_and_outcomes(predictions: HeldOutPredictions) -> tuple[Host, Host, Host, str]:
    proba, labels, weights, *_ = predictions.cases
    if labels.ndim == 2:
        is_known = labels >= 0
        return proba[is_known], labels[is_known], weights.repeat(is_known.sum(axis=1)), "each label"
    if len(predictions.classes) == 2:
        return proba[:, 1], labels, weights, f"class {format_display_name(predictions.classes[1])}"
    return proba.max(axis=1), labels == proba.argmax(axis=1), weights, "the predicted class"


def _compute_wilson_interval(fractions: Host, sizes: Host) -> tuple[Host, Host]:
    shrinkage = _Z_95**2 / sizes
    half_width = np.sqrt(shrinkage * fractions * (1 - fractions).clip(0) + shrinkage**2 / 4)
    center = fractions + shrinkage / 2
    return (center - half_width) / (1 + shrinkage), (center + half_width) / (1 + shrinkage)
