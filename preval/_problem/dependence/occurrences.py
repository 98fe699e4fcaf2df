"""Count the occurrences that each distinct row represents."""

import numpy as np

from preval._problem.dependence.cardinality import Cardinality
from preval._problem.design import Design
from preval._utils.types import Host

_INTEGER_TOLERANCE = 1e-6  # the relative rounding error that a count may have
_MAX_COUNT = 1e12  # any large float is within tolerance of an integer
_MIN_GCD_SAMPLE_SIZE = 32  # this many random counts are unlikely to have a common factor


def count_occurrences(design: Design, weights: Host, cardinality: Cardinality) -> Host | None:
    """Return None if every distinct row occurs once.

    Sample ``weights`` count as occurrences only where the labels show that the features recur,
    since otherwise they would let a row predict itself.
    """
    duplicates = design.duplicates
    if duplicates.inverse is None and cardinality.cells is None:
        return None
    occurrences = duplicates.sum_weights(design.rows.weights > 0).astype(float)
    if cardinality.cells is not None:
        counts = _as_counts(weights * (design.rows.weights > 0), occurrences.max() > 1)
        if counts is not None:
            # In a contingency table most cells are mixed, and the other weights are counts too.
            is_counted = cardinality.is_mixed | (cardinality.is_mixed.mean() >= 0.5)
            occurrences = np.where(is_counted, duplicates.sum_weights(counts), occurrences)
    return occurrences if occurrences.max() > 1 else None


def _as_counts(weights: Host, has_duplicates: bool) -> Host | None:
    """Return ``weights`` as integer counts, or None if they are importance weights."""
    positive = weights[weights > 0]
    min_weight = float(positive.min())
    # Data with duplicate rows is not aggregated, so the minimum weight represents one row.
    if has_duplicates or not _are_integers(positive):
        return np.round(weights / min_weight) if _are_integers(positive / min_weight) else None
    counts = np.round(weights)
    if len(positive) >= _MIN_GCD_SAMPLE_SIZE:
        counts /= np.gcd.reduce(counts.astype(np.int64))
    return counts


def _are_integers(values: Host) -> bool:
    errors = np.abs(values - np.round(values))
    return bool(
        values.max() < _MAX_COUNT and (errors < np.minimum(_INTEGER_TOLERANCE * values, 1e-3)).all()
    )
