"""Validate the estimators' parameters."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from preval._inputs.encoding import Encoding
from preval._utils.types import Host


@dataclass(frozen=True)
class Options:
    lambdas: Host | None = None
    backend: Any = "auto"
    standardize: bool = True
    calibration: str = "auto"
    refine: bool = True
    solver: str = "auto"
    missing: str = "impute"
    unpenalized: Any = None
    """Column indices of X, once names and masks have been resolved."""
    max_features: Any = None
    class_weight: Any = None
    dtype: str = "auto"
    max_memory: float | None = None
    n_jobs: int | None = None
    verbose: bool = False
    is_refit: bool = False
    """True for the fit of one fold or permutation, which does not warn about the data."""
    indicator_count: int = 0
    """The number of indicators that each label packs, if there are many targets."""
    source_columns: Host | None = None
    """The source column of X for each encoded term, or None if no option needs it."""

    @property
    def allows_missing(self) -> bool:
        return self.missing == "impute"


def check_options(parameters: dict[str, Any]) -> Options:
    checked: dict[str, Any] = dict(parameters, lambdas=_check_lambdas(parameters["lambdas"]))
    if isinstance(checked.get("dtype"), type | np.dtype):
        checked["dtype"] = np.dtype(checked["dtype"]).name
    for name, value in checked.items():
        is_default = value is getattr(Options, name)
        if not is_default and name in _RULES and not _RULES[name][0](value):
            raise ValueError(f"{name} must be {_RULES[name][1]}, not {value!r}.")
    return Options(**checked)


def resolve_column_options(options: Options, encoding: Encoding) -> Options:
    """Resolve ``unpenalized`` to column indices, and map each term to its source column."""
    if options.unpenalized is None and options.max_features is None:
        return options
    source_columns = encoding.find_source_columns(np.arange(encoding.get_term_starts()[-1]))
    unpenalized = _resolve_unpenalized(options.unpenalized, encoding)
    return replace(options, unpenalized=unpenalized, source_columns=source_columns)


def _resolve_unpenalized(unpenalized: Any, encoding: Encoding) -> Host | None:
    """Return column indices. An integer that also labels a different column is an error."""
    if unpenalized is None:
        return None
    items: list[Any] = (
        [unpenalized]
        if isinstance(unpenalized, str) or not isinstance(unpenalized, Iterable)
        else [*unpenalized]
    )
    column_count, labels = encoding.width, encoding.columns or []
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != column_count:
            raise ValueError(
                f"unpenalized is a mask of {len(items)} entries, but X has {column_count} columns."
            )
        return np.flatnonzero(items)
    indices = []
    for item in items:
        label_matches = [index for index, label in enumerate(labels) if label == item]
        is_index = _is_integer(item) and -column_count <= item < column_count
        if is_index and label_matches and label_matches != [item % column_count]:
            raise ValueError(
                f"unpenalized contains {item!r}, which is the index of one column of X and the "
                "label of another. Pass a boolean mask."
            )
        if not (is_index or label_matches):
            raise ValueError(
                f"unpenalized contains {item!r}, which is neither a name nor an index among X's "
                f"{column_count} columns."
            )
        indices += label_matches or [item % column_count]
    return np.unique(indices) if indices else None


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _check_lambdas(lambdas: Any) -> Host | None:
    if lambdas is None:
        return None
    values = np.atleast_1d(lambdas)
    is_numeric_vector = values.dtype.kind in "iuf" and values.ndim == 1 and values.size
    if not (is_numeric_vector and np.isfinite(values).all() and (values > 0).all()):
        raise ValueError(
            "lambdas must be None, a positive finite number or a non-empty sequence of them, "
            f"not {lambdas!r}."
        )
    return values.astype(np.float64)


def _make_choice_rule(*choices: str) -> tuple[Any, str]:
    return lambda v: isinstance(v, str) and v in choices, " or ".join(map(repr, choices))


def _is_class_weight(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(v, Real) and 0 <= float(v) < np.inf for v in value.values())
    return value is None or (isinstance(value, str) and value == "balanced")


_BOOLEAN_RULE = (lambda v: isinstance(v, bool | np.bool_), "True or False")
_RULES: dict[str, tuple[Any, str]] = {
    "standardize": _BOOLEAN_RULE,
    "calibration": _make_choice_rule("auto", "scale"),
    "refine": _BOOLEAN_RULE,
    "solver": _make_choice_rule("auto", "gram", "cg"),
    "missing": _make_choice_rule("impute", "error"),
    "max_features": (
        lambda v: (isinstance(v, str) and v == "auto") or (_is_integer(v) and v > 0),
        "None, 'auto' or a positive integer",
    ),
    "class_weight": (_is_class_weight, "None, 'balanced' or a dict of finite weights of 0 or more"),
    "dtype": _make_choice_rule("auto", "float32", "float64"),
    "max_memory": (
        lambda v: v is None or (isinstance(v, Real) and float(v) > 0),
        "None or a positive number of bytes",
    ),
    "n_jobs": (
        lambda v: v is None or (isinstance(v, Integral) and v != 0),
        "None or a non-zero integer",
    ),
    "verbose": (lambda v: isinstance(v, Integral | np.bool_), "True or False"),
}
