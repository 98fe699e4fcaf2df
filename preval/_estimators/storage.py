"""The state of a model, in a form that every later release can open."""

import operator
import pkgutil
from typing import Any, SupportsIndex

from preval._estimators.attributes import compute_term_importances

FORMAT = 6
"""The stored state's version. Increment it on any change, and migrate in ``__setstate__``."""

# Defaults for the parameters and fitted attributes that each format from 2 on added.
_MIGRATION_DEFAULTS: list[tuple[dict[str, Any], dict[str, Any]]] = [
    ({"refine": False}, {"logistic_share_": 0.0}),
    ({"solver": "auto"}, {"solver_": "gram"}),
    ({"missing": "error", "unpenalized": None, "max_features": None}, {}),
    ({}, {"_set_limits": None}),
]


class NewerFormatError(ValueError):
    pass


def check_format(version: int) -> None:
    if version > FORMAT:
        raise NewerFormatError(
            f"This model is stored in format {version}, but this preval reads up to format "
            f"{FORMAT}. Upgrade preval to open it."
        )


def _migrate_expansions(attributes: dict[str, Any]) -> None:
    """Tag each expansion with its type, and list the pooled levels as aliases of the rare term."""
    expansions: dict[int, tuple[Any, ...]] = {}
    ignored = {}
    for index, stored in attributes.get("_expansions", {}).items():
        if not isinstance(stored, tuple):
            expansions[index] = "vectors", stored
            continue
        names, pooled, has_missing_term, had_missing, had_identifiers = stored
        aliases, flags = dict.fromkeys(pooled or (), len(names)), (has_missing_term, had_missing)
        fraction = float(had_identifiers)
        expansions[index] = "levels", names, aliases, pooled is not None, *flags, -1, fraction
        if had_identifiers and not names:
            columns = attributes["_columns"]
            ignored[columns[index] if columns else index] = "identifiers or free text"
    attributes.update(_expansions=expansions, ignored_features_=ignored)


class VersionedStateMixin:
    def __getstate__(self) -> dict[str, Any]:
        return {"format": FORMAT, "attributes": vars(self).copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state["format"])
        vars(self).update(state["attributes"])
        if state["format"] < 4 and "feature_std_" in vars(self):
            coef, stds = vars(self)["coef_"], vars(self)["feature_std_"]
            vars(self)["feature_importances_"] = compute_term_importances(coef, stds)
        if state["format"] < 6 and "coef_" in vars(self):
            _migrate_expansions(vars(self))
        if "calibration" in vars(self):  # only PreVal has changed
            for parameters, fitted in _MIGRATION_DEFAULTS[state["format"] - 1 :]:
                vars(self).update(parameters | fitted if "coef_" in vars(self) else parameters)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Name our own classes by their public path, so that private modules are free to move.

        Setting ``__module__`` would do that too, but would hide their source from ``inspect``.
        """
        if not type(self).__module__.startswith("preval."):  # a user's subclass
            return super().__reduce_ex__(protocol)
        return operator.call, (_PublicClass(type(self)),), self.__getstate__()


class _PublicClass:
    """A proxy for a class, which is pickled as a lookup of its name in ``preval``."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __call__(self) -> Any:
        return self._cls()

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"preval:{self._cls.__name__}",)
