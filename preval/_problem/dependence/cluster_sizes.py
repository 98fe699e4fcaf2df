"""Decide from their sizes whether clusters of rows are replicates or part of the population.

New rows come from new clusters in the first case, and from the same clusters in the second. A
replicated design gives equal sizes, and independent sampling gives Poisson-like sizes.
"""

from typing import NamedTuple

import numpy as np

from preval._utils.types import Host

# Sizes are under-dispersed below this fraction of the Poisson variance, at this significance level.
_MAX_DISPERSION, _SIGNIFICANCE = 0.6, 0.005
# Bootstraps, integer weights written as rows and several annotators give smaller mean sizes.
_MIN_PROFILE_SIZE = 4.5
# A smaller mean suffices if this many sizes have this fraction of the Poisson variance.
_MIN_POISSON_SIZE, _MIN_POISSON_COUNT, _MIN_POISSON_DISPERSION = 3.0, 30, 0.85
# A few equal clusters could as well be the components of a balanced mixture.
_MIN_REPLICATED_CLUSTERS = 10
_POINT_MASS_RATIO = 15
_NEGLIGIBLE_FRACTION = 0.05
# Oversampling leaves some classes unclustered, and adds at least this fraction of the rows.
_MIN_OVERSAMPLED_FRACTION = 0.15


class Recurrence(NamedTuple):
    fraction: float
    """The fraction of the clusters whose rows are held out one at a time."""
    is_ambiguous: bool


def estimate_recurrence(
    clusters: Host, labels: Host, row_counts: Host, are_exact: bool
) -> Recurrence:
    """Each distinct row has a cluster index, a label and a number of occurrences.

    ``are_exact`` says that the rows of a cluster have equal features, up to rounding.
    """
    all_sizes = np.round(np.bincount(clusters, row_counts))
    sizes = all_sizes[all_sizes > 1]
    if not len(sizes):
        return Recurrence(0.0, False)
    rate, variance = _fit_truncated_poisson(float(sizes.mean()))
    if are_exact and not _are_profile_sizes(sizes, variance):
        return Recurrence(0.0, False)
    if _is_underdispersed(sizes, variance):
        return Recurrence(0.0, not are_exact and len(sizes) < _MIN_REPLICATED_CLUSTERS)
    class_counts = np.bincount(labels, row_counts)
    clustered_counts = np.bincount(labels, row_counts * (all_sizes.take(clusters) > 1))
    unclustered_count = class_counts[2 * clustered_counts < class_counts].sum()
    min_count = _MIN_OVERSAMPLED_FRACTION * class_counts.sum()
    if are_exact:
        is_population = bool(unclustered_count < min_count)
        return Recurrence(float(is_population), is_population)
    # exp(−rate) is the Good-Turing probability that a new row is from a new cluster.
    fraction = float(1 - np.exp(-rate)) ** 4
    if fraction < _NEGLIGIBLE_FRACTION:
        return Recurrence(0.0, False)
    if min(unclustered_count, sizes.sum()) >= min_count:
        return Recurrence(0.0, True)
    return Recurrence(1.0 if fraction > 1 - _NEGLIGIBLE_FRACTION else fraction, True)


def has_point_mass(labels: Host, row_counts: Host) -> bool:
    """Return whether one row, such as all zeros, recurs far more than the median of its class.

    Merging its occurrences would more than halve the effective number of observations.
    """
    mode = row_counts.argmax()
    median_count = np.median(row_counts[labels == labels[mode]])
    return bool(row_counts[mode] > max(np.sqrt(row_counts.sum()), _POINT_MASS_RATIO * median_count))


def _fit_truncated_poisson(mean: float) -> tuple[float, float]:
    """Return the rate and variance of the Poisson distribution on sizes ≥ 2 that has this mean.

    Single rows are left out of the fit, since they may come from a continuous population.
    """
    rates = np.geomspace(1e-3, 30, 200)
    tail_probabilities = -np.expm1(-rates) - rates * np.exp(-rates)
    means = rates * -np.expm1(-rates) / tail_probabilities
    variances = rates**2 / tail_probabilities + means - means**2
    if mean > means[-1]:
        return mean, mean
    return float(np.interp(mean, means, rates)), float(np.interp(mean, means, variances))


def _are_profile_sizes(sizes: Host, expected_variance: float) -> bool:
    """Return whether exact duplicates recur more often than resampling would explain."""
    is_dispersed = sizes.var() >= _MIN_POISSON_DISPERSION * expected_variance
    is_poisson = is_dispersed and len(sizes) >= _MIN_POISSON_COUNT
    return bool(sizes.mean() >= (_MIN_POISSON_SIZE if is_poisson else _MIN_PROFILE_SIZE))


def _is_underdispersed(sizes: Host, expected_variance: float) -> bool:
    from scipy.special import chdtr

    statistic, degrees_of_freedom = sizes.var() * len(sizes) / expected_variance, len(sizes) - 1
    return bool(
        statistic < _MAX_DISPERSION * degrees_of_freedom
        and chdtr(degrees_of_freedom, statistic) < _SIGNIFICANCE
    )
