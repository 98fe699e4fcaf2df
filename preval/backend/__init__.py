"""What a backend must provide, a base class that provides it, and lookup by name."""

from preval.backend._base import ArrayBackend
from preval.backend._protocol import (
    Backend,
    CompressedRows,
    Derivatives,
    GapSummary,
    LogisticModel,
    Summary,
    Targets,
)
from preval.backend._registry import available_backends, get_backend

__all__ = [
    "ArrayBackend",
    "Backend",
    "CompressedRows",
    "Derivatives",
    "GapSummary",
    "LogisticModel",
    "Summary",
    "Targets",
    "available_backends",
    "get_backend",
]
