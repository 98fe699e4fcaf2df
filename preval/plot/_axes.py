"""Axes helpers shared by the plots."""

from collections.abc import Sequence
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from preval.evidence._tables import format_display_name

LITERAL_TEXT_OPTIONS: dict[str, Any] = {
    "parse_math": False,
    "usetex": False,
}  # names may contain $ or _
_MAX_TICKS = 40


def create_axes(width: float, height: float) -> Axes:
    return pyplot.figure(figsize=(width, height), layout="constrained").add_subplot()


def add_legend(ax: Axes, **options: Any) -> None:
    for text in ax.legend(fontsize="small", **options).get_texts():
        text.set(**LITERAL_TEXT_OPTIONS)


def set_class_ticks(axis: Axis, names: Sequence[Any], is_horizontal: bool = False) -> None:
    """Label evenly spaced classes, at most ``_MAX_TICKS`` of them."""
    indices = range(0, len(names), -(-len(names) // _MAX_TICKS))
    texts = [format_display_name(names[index]) for index in indices]
    is_rotated = is_horizontal and sum(map(len, texts)) + 2 * len(texts) > 50
    size = "small" if len(texts) <= _MAX_TICKS // 2 else "x-small"
    axis.set_ticks(indices, texts, rotation=90 * is_rotated, fontsize=size, **LITERAL_TEXT_OPTIONS)
