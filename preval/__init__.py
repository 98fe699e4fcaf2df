"""Prevalidated ridge classification: calibrated probabilities with no tuning."""

from preval._estimators.estimators import PaperPreVal, PreVal, load
from preval._estimators.many import fit_many
from preval._estimators.sklearn import NotFittedError

__version__ = "0.1.0"
__all__ = ["NotFittedError", "PaperPreVal", "PreVal", "fit_many", "load"]
