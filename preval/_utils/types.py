"""Type aliases for host and device arrays."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Host: TypeAlias = NDArray[Any]
"""A NumPy array."""

Device: TypeAlias = Any
"""An array of the backend's namespace."""

Matrix: TypeAlias = Any
"""Validated features: any object with ``shape``, ``dtype`` and two-dimensional slicing."""
