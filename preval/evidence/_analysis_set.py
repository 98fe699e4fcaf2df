"""The analysis set: the observations that a significance test resamples labels for."""

from typing import NamedTuple

import numpy as np

from preval._inputs.features import read_block
from preval._utils.types import Host, Matrix
from preval.evidence._segments import Segments, exempt_rare_classes
from preval.evidence._units import Observations


class FitInputs(NamedTuple):
    """The arguments of a fit. ``weights`` and ``groups`` have one entry for each row of X."""

    X: Matrix
    rows: Host
    """The analysis set's row indices in ``X``."""
    weights: Host
    groups: Host | None


class AnalysisSet(NamedTuple):
    rows: Host
    """Row indices in the user's data."""
    units: Host
    weights: Host
    fit_inputs: FitInputs
    has_pure_units: bool
    """Whether each unit has one label, which is drawn as a whole."""
    is_included: Host
    """A mask of the observations that are not outliers, interpolated or in a buffer."""


def select_analysis_set(
    X: Matrix,
    observations: Observations,
    has_pure_units: bool,
    groups: Host | None,
    segments: Segments | None,
) -> AnalysisSet:
    """Sample weights are ignored. With ``has_pure_units``, each unit gets a total weight of 1,
    because its size may depend on its label, as after oversampling."""
    is_included = observations.is_inlier
    if segments is not None:
        is_included = is_included & exempt_rare_classes(segments.is_interior, observations.strata)
    rows, units = observations.rows[is_included], observations.units[is_included]
    _, first, units = np.unique(units, return_index=True, return_inverse=True)
    if has_pure_units and groups is None:
        rows, units = rows[np.sort(first)], np.arange(len(first))
    if len(first) < 2:
        raise ValueError("A test needs at least 2 independent rows or groups.")
    weights = 1 / np.bincount(units).take(units) if has_pure_units else np.ones(len(rows))
    indices = rows
    if (np.diff(rows) == 0).any():  # each observation needs a separate row
        X, indices = read_block(X, rows), np.arange(len(rows))
    row_weights, row_units = np.zeros(X.shape[0]), np.zeros(X.shape[0], np.intp)
    row_weights[indices], row_units[indices] = weights, units
    fit_inputs = FitInputs(X, indices, row_weights, None if len(first) == len(rows) else row_units)
    return AnalysisSet(rows, units, weights, fit_inputs, has_pure_units, is_included)
