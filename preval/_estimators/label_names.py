"""Present the names of two label columns to scikit-learn's scorers.

They treat any two ``classes_`` as a binary target, and require ``pos_label`` to be one of them.
For a label matrix it is 1, the value of a positive indicator.
"""

from typing import Any

import numpy as np


class ClassesDescriptor:
    """The attribute ``classes_``. The stored value stays a plain array."""

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None or (classes := vars(model).get("classes_")) is None:
            raise AttributeError("classes_ is set by fit.")
        is_pair = model._is_multilabel and len(classes) == 2 and isinstance(classes[0], str)
        return classes.view(_LabelPair) if is_pair else classes

    def __set__(self, model: Any, classes: Any) -> None:
        vars(model)["classes_"] = np.asarray(classes) if type(classes) is _LabelPair else classes


class _NameList(list[Any]):
    def __contains__(self, item: object) -> bool:
        return item == 1 or super().__contains__(item)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)


class _LabelPair(np.ndarray[Any, Any]):
    def tolist(self) -> Any:
        return _NameList(super().tolist()) if self.dtype == object else super().tolist()

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)
