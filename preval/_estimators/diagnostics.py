"""Warn about training data that was ignored or is ambiguous."""

import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from preval._inputs.encoding import Encoding
from preval._inputs.sentinels import find_sentinels
from preval._inputs.tables.text import is_missing_marker
from preval._utils.types import Host, Matrix

_MAX_LISTED_ITEMS = 5


def warn_about_data(models: list[Any], encoding: Encoding, X: Matrix) -> None:
    """The ``models`` were fitted on the terms X, or on batches of which X is the first."""
    messages = list(encoding.diagnostics.warnings)
    if ignored := models[0].ignored_features_:
        details = _format_list(f"{column!r} ({reason})" for column, reason in ignored.items())
        messages.append(f"These columns of X got no useful term: {details}. See ignored_features_.")
    if sentinels := find_sentinels(X, models[0].feature_std_[: X.shape[1]]):
        details = _format_list(
            f"{', '.join(f'{value:.15g}' for value in values)} in column "
            f"{encoding.get_label(int(encoding.find_source_columns(term)))!r}"
            for term, values in sentinels.items()
        )
        messages.append(
            f"X holds recurring values so far from the others that they hide the column's effect: "
            f"{details}. If they stand for missing values, replace them with NaN."
        )
    for model in models:
        messages += () if model._is_multilabel else _find_label_warnings(model.classes_)
    for message in messages:
        warnings.warn(message, stacklevel=3)


def _find_label_warnings(classes: Host) -> Iterator[str]:
    groups = defaultdict(list)
    for label in classes.tolist() if classes.dtype.kind in "OSTU" else ():
        text = label.decode(errors="backslashreplace") if isinstance(label, bytes) else label
        if isinstance(text, str):
            words = unicodedata.normalize("NFKC", text).casefold().split()
            groups[" ".join(words).removesuffix(".")].append(label)
    if similar := [" and ".join(map(ascii, group)) for group in groups.values() if len(group) > 1]:
        yield (
            "These labels of y differ only in space, case, a final period or Unicode form, and "
            f"were fitted as separate classes: {_format_list(similar)}. If they are one class, "
            "give them one spelling."
        )
    markers = [group[0] for key, group in groups.items() if is_missing_marker(key)]
    if markers and 1 < len(groups) - len(markers) == sum(key.isdigit() for key in groups):
        yield (
            f"y holds {markers[0]!r} among numbers, and it was fitted as a class. If it stands for "
            "a missing label, drop those rows."
        )


def _format_list(items: Iterable[str]) -> str:
    texts = list(items)
    remainder = (
        f"; and {len(texts) - _MAX_LISTED_ITEMS} more" if len(texts) > _MAX_LISTED_ITEMS else ""
    )
    return "; ".join(texts[:_MAX_LISTED_ITEMS]) + remainder
