"""Bind the calls that ``fake_cupy`` recorded to real CuPy's signatures. Runs in a subprocess."""

import inspect
import pkgutil
import re
import sys
from unittest.mock import MagicMock

import cupy

# These wrap the CUDA libraries, which reading a signature does not need.
for library in ("cublas", "cusolver"):
    sys.modules[f"cupy_backends.cuda.libs.{library}"] = vars(cupy.cuda)[library] = MagicMock()
    sys.modules[f"cupyx.{library}"] = MagicMock()


def find_binding_errors(calls):
    errors = []
    for name, positional_count, keywords in calls:
        try:
            function = pkgutil.resolve_name(name)
            if positional_count is not None:
                _bind_arguments(function, positional_count, keywords)
        except (AttributeError, ImportError, TypeError) as error:
            errors.append(f"{name}: {error}")
    return errors


def _bind_arguments(function, positional_count, keywords):
    if isinstance(function, cupy.ufunc):
        if positional_count != function.nin or set(keywords) - {"out", "dtype"}:
            raise TypeError("arguments do not match the ufunc's signature")
        return
    try:
        inspect.signature(function).bind(*range(positional_count), **dict.fromkeys(keywords))
    except ValueError:  # compiled: its signature is the first line of its docstring
        names = re.findall(r"\w+", function.__doc__.splitlines()[0].partition("(")[2])
        if unknown := set(keywords) - set(names):
            raise TypeError(f"unexpected keyword arguments {unknown}") from None
