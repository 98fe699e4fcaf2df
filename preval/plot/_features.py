"""The largest coefficients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from preval._utils.types import Host
from preval.evidence._tables import format_display_name
from preval.plot._axes import LITERAL_TEXT_OPTIONS, add_legend, create_axes, set_class_ticks
from preval.plot._pipeline import get_output_names, split_pipeline

_MAX_BAR_CLASSES = 5  # more classes are drawn as a heatmap


def top_features(
    model: Any,
    count: int = 15,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the largest coefficients, in logits for each standard deviation of the term.

    With more than two classes, each class's largest terms are selected in round-robin order, and
    each term shows its effect on every class.

    Parameters
    ----------
    model : PreVal, PaperPreVal or Pipeline
        A fitted model.
    count : int, default 15
        The number of terms to show.
    names : sequence of str, optional
        Every feature's name; by default ``feature_names_in_``, or else column indices. For a
        pipeline, these are the features that reach its last step.
    ax : matplotlib.axes.Axes, optional
        Where to draw; by default, a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    transformers, model = split_pipeline(model)
    terms = model._get_terms()
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}.")
    if names is not None and len(names) != model.n_features_in_:
        raise ValueError(f"names has {len(names)} entries for {model.n_features_in_} features.")
    if names is None and not hasattr(model, "feature_names_in_"):
        names = get_output_names(transformers)
        if names is None:
            names = [f"column {index}" for index in range(model.n_features_in_)]
    term_names = terms.get_names(None if names is None else [*map(str, names)])
    effects = model.coef_ * model.feature_std_
    selected, k = _select_top_terms(effects, count), len(effects)

    row_height = 0.27 if k == 1 or k > _MAX_BAR_CLASSES else 0.12 * (k + 1)
    ax = ax or create_axes(
        min(6.4 + 0.1 * k, 11), 1.2 + (k > _MAX_BAR_CLASSES) + row_height * len(selected)
    )
    draw = _draw_bars if k <= _MAX_BAR_CLASSES else _draw_heatmap
    draw(ax, effects[:, selected], model.classes_)
    ax.set_yticks(
        range(len(selected)),
        [format_display_name(term_names[index]) for index in selected],
        **LITERAL_TEXT_OPTIONS,
    )
    ax.set_ylim(len(selected) - 0.5, -0.5)
    return ax


def _select_top_terms(effects: Host, count: int) -> Host:
    """Return the terms to show, in the order of the class that each raises most."""
    magnitudes = np.abs(effects)
    ranked = np.argsort(-magnitudes, axis=1, kind="stable")[:, :count]
    round_robin = ranked[np.argsort(-magnitudes.max(axis=1), kind="stable")].T.ravel()
    selected = round_robin[np.sort(np.unique(round_robin, return_index=True)[1])[:count]]
    return np.asarray(selected[np.argsort(effects[:, selected].argmax(axis=0), kind="stable")])


def _draw_bars(ax: Axes, effects: Host, classes: Host) -> None:
    k, positions = len(effects), np.arange(effects.shape[1])
    if k == 1:
        ax.barh(positions, effects[0], color=["C0" if value > 0 else "C3" for value in effects[0]])
        quantity = f"Log-odds of class {format_display_name(classes[-1])}"
    else:
        for index, values in enumerate(effects):
            label = f"class {format_display_name(classes[index])}"
            ax.barh(positions + (index - (k - 1) / 2) * 0.8 / k, values, 0.8 / k, label=label)
        add_legend(ax, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
        quantity = "Each class's logit"
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set_xlabel(f"{quantity},\nper standard deviation", **LITERAL_TEXT_OPTIONS)


def _draw_heatmap(ax: Axes, effects: Host, classes: Host) -> None:
    max_magnitude = float(np.abs(effects).max()) or 1.0
    image = ax.imshow(
        effects.T,
        "RdBu",
        aspect="auto",
        interpolation="nearest",
        vmin=-max_magnitude,
        vmax=max_magnitude,
    )
    ax.figure.colorbar(image, ax=ax, label="Logits per standard deviation")
    set_class_ticks(ax.xaxis, classes.tolist(), is_horizontal=True)
    ax.set_xlabel("Class")
