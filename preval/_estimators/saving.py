"""Select the state that ``save`` writes, and validate the state that ``load`` reads."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from preval._estimators.storage import FORMAT

_PER_ROW_ATTRIBUTES = {"loo_proba_", "loo_labels_", "loo_weights_", "loo_rows_"}


def get_saved_state(model: Any) -> dict[str, Any]:
    """A user's subclass is saved as the estimator that it extends."""
    cls = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("preval."))
    attributes = {
        name: value for name, value in vars(model).items() if _is_saved_attribute(cls, name)
    }
    # A backend object is code, and only a further fit would use it.
    if not isinstance(attributes["backend"], str):
        attributes["backend"] = "auto"
    if isinstance(attributes.get("dtype"), type | np.dtype):
        attributes["dtype"] = np.dtype(attributes["dtype"]).name
    if not isinstance(attributes["lambdas"], list | tuple | int | float | np.generic | None):
        attributes["lambdas"] = np.asarray(attributes["lambdas"])
    if isinstance(attributes.get("unpenalized"), Iterable) and not isinstance(
        attributes["unpenalized"], str
    ):
        attributes["unpenalized"] = [*map(_to_builtin_scalar, attributes["unpenalized"])]
    return {"format": FORMAT, "estimator": cls.__name__, "attributes": attributes}


def restore_model(state: dict[str, Any]) -> Any:
    if state["estimator"] not in ("PreVal", "PaperPreVal"):
        raise ValueError(f"it names an unknown estimator, {state['estimator']!r}")
    model = getattr(sys.modules["preval"], state["estimator"])()
    if unknown := [
        name for name in state["attributes"] if not _is_saved_attribute(type(model), name)
    ]:
        raise ValueError(f"it has an unknown attribute, {unknown[0]!r}")
    model.__setstate__(state)
    k = len(model.classes_)
    shape = 1 if k == 2 and not model._is_multilabel else k, model._get_terms().width
    if (model.coef_.shape, model.intercept_.shape) != (shape, shape[:1]):
        raise ValueError("its coefficients do not match its classes and terms")
    if not (np.isfinite(model.coef_).all() and np.isfinite(model.intercept_).all()):
        raise ValueError("its coefficients are not finite")
    return model


def _to_builtin_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _is_saved_attribute(cls: type, name: str) -> bool:
    """Return whether ``name`` is a parameter or an annotated attribute, and is not per-row."""
    is_declared = any(name in inspect.get_annotations(base) for base in cls.__mro__)
    is_known = is_declared or name in inspect.signature(cls).parameters
    return is_known and name not in _PER_ROW_ATTRIBUTES
