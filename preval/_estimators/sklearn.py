"""scikit-learn's estimator protocol, with scikit-learn imported lazily."""

import inspect
import sys
from copy import deepcopy
from functools import cache
from typing import Any, Self

_METADATA_NAMES = ("sample_weight", "groups")


class NotFittedError(ValueError, AttributeError):
    """The model has not been fitted.

    Once scikit-learn is imported, the raised error also subclasses its ``NotFittedError``.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return make_not_fitted_error, self.args


def make_not_fitted_error(message: str) -> NotFittedError:
    exceptions = sys.modules.get("sklearn.exceptions")
    if exceptions is None:
        return NotFittedError(message)
    return _make_combined_error_type(exceptions.NotFittedError)(message)


@cache
def _make_combined_error_type(sklearn_error_type: type) -> type[NotFittedError]:
    return type("NotFittedError", (NotFittedError, sklearn_error_type), {})


@cache
def _get_default_params(cls: Any) -> dict[str, Any]:
    return {name: p.default for name, p in inspect.signature(cls).parameters.items()}


class SklearnClassifier:
    """Parameters are the constructor's arguments, stored unchanged."""

    _estimator_type = "classifier"  # scikit-learn before 1.6 reads this and ``_more_tags``

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments by name."""
        return {name: getattr(self, name) for name in _get_default_params(type(self))}  # type: ignore[arg-type]

    def set_params(self, **params: Any) -> Self:
        """Change the constructor's arguments."""
        valid = list(self.get_params())
        if unknown := [name for name in params if name not in valid]:
            raise ValueError(f"Invalid parameter {unknown[0]!r} for {self!r}. Valid ones: {valid}.")
        vars(self).update(params)
        return self

    def set_fit_request(self, **requests: bool | str | None) -> Self:
        """Ask scikit-learn's routers to pass ``sample_weight`` or ``groups`` to ``fit``."""
        return self._set_request("fit", requests)

    def set_score_request(self, **requests: bool | str | None) -> Self:
        """Ask scikit-learn's routers to pass ``sample_weight`` to ``score``."""
        return self._set_request("score", requests)

    def get_metadata_routing(self) -> Any:
        """Return the requests as scikit-learn's ``MetadataRequest``."""
        from sklearn.utils.metadata_routing import MetadataRequest

        routing = MetadataRequest(owner=type(self).__name__)
        for method in ("fit", "score"):
            for name in self._get_routable_params(method):
                alias = vars(self).get("_requests", {}).get((method, name))
                getattr(routing, method).add_request(param=name, alias=alias)
        return routing

    def __repr__(self) -> str:
        defaults = _get_default_params(type(self))  # type: ignore[arg-type]
        non_default = [
            f"{k}={v!r}" for k, v in self.get_params().items() if repr(v) != repr(defaults[k])
        ]
        return f"{type(self).__name__}({', '.join(non_default)})"

    def __sklearn_clone__(self) -> Self:
        clone = type(self)(**deepcopy(self.get_params()))
        vars(clone).update({name: v for name, v in vars(self).items() if name == "_requests"})
        return clone

    def __sklearn_is_fitted__(self) -> bool:
        return "coef_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        return Tags(
            estimator_type="classifier",
            target_tags=TargetTags(required=True),
            classifier_tags=ClassifierTags(multi_label="missing" in vars(self)),
            input_tags=InputTags(sparse=True, allow_nan=self._allows_missing()),
        )

    def _more_tags(self) -> dict[str, Any]:
        return {"requires_y": True, "allow_nan": self._allows_missing()}

    def _allows_missing(self) -> bool:
        return vars(self).get("missing") == "impute"

    def _get_routable_params(self, method: str) -> list[str]:
        accepted = inspect.signature(getattr(self, method)).parameters
        return [name for name in _METADATA_NAMES if name in accepted]

    def _set_request(self, method: str, requests: dict[str, bool | str | None]) -> Self:
        for name, alias in requests.items():
            if name not in self._get_routable_params(method):
                raise TypeError(
                    f"{method} takes only {self._get_routable_params(method)}, not {name!r}."
                )
            if not (alias is None or isinstance(alias, bool | str)):
                raise ValueError(f"The request for {name} must be a bool, None or another name.")
        added = {(method, name): alias for name, alias in requests.items()}
        vars(self)["_requests"] = vars(self).get("_requests", {}) | added
        return self
