"""Plots of fitted models and evaluation results. They need matplotlib, from the ``plot`` extra."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("preval.plot needs matplotlib: pip install matplotlib") from error

from preval.plot._confusion import confusion
from preval.plot._features import top_features
from preval.plot._null import permutation_null
from preval.plot._path import lambda_path
from preval.plot._reliability import reliability
from preval.plot._roc import roc

__all__ = ["confusion", "lambda_path", "permutation_null", "reliability", "roc", "top_features"]
