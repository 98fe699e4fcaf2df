"""The one path from validated input to a result, whatever the input and the method."""

from collections.abc import Callable
from typing import Any, TypeVar

from preval._inputs.options import Options
from preval._problem.dataset import Dataset
from preval._runtime.runtime import Runtime, open_runtime

Result = TypeVar("Result")

Reader = Callable[[Options, Runtime], Dataset]
"""Validates the data and computes its statistics."""

Method = Callable[[Dataset, Options, Runtime], Result]


def run_pipeline(X: Any, read: Reader, method: Method[Result], options: Options) -> Result:
    """``X`` is the features, or their first batch. It determines the device."""
    with open_runtime(options, X) as runtime:
        return method(read(options, runtime), options, runtime)
