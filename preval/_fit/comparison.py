"""Decide whether one model's held-out loss is lower than another's."""

import numpy as np

from preval._fit.losses import LOSS_FLOOR
from preval._utils.types import Host


def compare_candidates(
    losses: Host | float, gains: Host | float, min_fraction: Host | float, noise: Host | float = 0.0
) -> Host:
    """Return whether each gain exceeds both ``min_fraction`` of its loss and its ``noise``."""
    return np.asarray(gains > np.maximum(min_fraction * (losses + LOSS_FLOOR), noise))


def estimate_gains(row_gains: Host, weights: Host, groups: Host | None = None) -> tuple[Host, Host]:
    """Return the means of (T, n) paired differences, and their cluster-robust standard errors."""
    fractions = weights / weights.sum()
    gains = np.einsum("tn,n->t", row_gains, fractions)
    influences = (row_gains - gains[:, None]) * fractions
    if groups is not None:
        influences = np.array([np.bincount(groups, each) for each in influences])
        fractions = np.bincount(groups, fractions)
    variances = (influences**2).sum(axis=1) / max(1 - (fractions**2).sum(), 1e-9)
    return gains, np.sqrt(variances)
