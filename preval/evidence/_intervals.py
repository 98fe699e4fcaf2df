"""95% confidence intervals for the model that is fitted on all rows."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from preval._utils.types import Host
from preval.evidence._metrics import ErrorEstimate

_CONTINUITY_CORRECTION = 0.5  # misclassifications; gives a perfect score a non-zero width
_MIN_MARGIN_RATIO = 0.9  # relative to the symmetric margin, because the skew is only estimated
_UPPER_GAIN_FRACTION = 0.7  # below 1, because the gain is only estimated


class Metric(NamedTuple):
    """A cross-validated value, and a 95% interval for the model that is fitted on all rows."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"

    def complement(self) -> "Metric":
        """Return 1 minus this metric."""
        return Metric(1 - self.value, 1 - self.high, 1 - self.low)

    def within(self, least: float, most: float) -> "Metric":
        """Clip the value and both bounds to the range from ``least`` to ``most``."""
        return Metric._make(np.clip(self, least, most).tolist())


class Sampling(NamedTuple):
    """The sampling design: how the observations cluster into independent units."""

    units: Host
    effective_size: float
    """Kish's effective number of units."""
    error_weight: float
    """The weight fraction of one independent error: an observation's, times the design effect."""

    @classmethod
    def from_influence(cls, units: Host, weights: Host, influence: Host) -> "Sampling":
        """``influence`` may be that of any smooth metric."""
        fractions, iid_variance = weights / weights.sum(), (influence**2).sum()
        cluster_variance = (np.bincount(units, influence) ** 2).sum()
        design_effect = max(cluster_variance / iid_variance, 1) if iid_variance else 1.0
        size = 1 / (np.bincount(units, fractions) ** 2).sum()
        return cls(units, max(size, 2.0), min((fractions**2).sum() * design_effect, 1 / size))

    def adjust_for_auc(self, labels: Host, weights: Host) -> "Sampling":
        """Lower ``effective_size`` to Satterthwaite's estimate, which a rare class dominates."""
        if labels.ndim > 1:
            return self
        variances = np.bincount(self.units, weights / np.bincount(labels, weights)[labels]) ** 2
        size = variances.sum() ** 2 / (variances**2).sum()
        return self._replace(effective_size=np.clip(size, 2, self.effective_size))


def compute_interval(
    error: ErrorEstimate, sampling: Sampling, inflation: float, gain: float = 0.0
) -> Metric:
    """Return a score interval whose variance is linear in the error, with a slope from the skew.

    ``inflation`` multiplies the variance. ``gain`` is the estimated decrease in the error from
    training on all rows instead of one fold's training rows.
    """
    influence, size = np.bincount(sampling.units, error.influence), sampling.effective_size
    variance = (influence**2).sum() * (size / (size - 1)) ** 2
    cost = error.misclassification_cost * sampling.error_weight
    third_moment = (influence**3).sum() + _CONTINUITY_CORRECTION * cost**3
    slope = third_moment / (variance + _CONTINUITY_CORRECTION * cost**2 or 1.0)
    t_squared = stdtrit(size - 1, 0.975) ** 2
    # Each bound solves (bound − value)² = t² · (inflation · variance + slope · (bound − value)).
    shift, symmetric_margin = t_squared * slope / 2, np.sqrt(t_squared * inflation * variance)
    half_width = np.hypot(symmetric_margin, shift)
    lower_margin = max(half_width - shift, _MIN_MARGIN_RATIO * symmetric_margin)
    upper_margin = max(half_width + shift, symmetric_margin)
    gain = max(gain, 0.0)
    low = error.value - gain - lower_margin
    high = error.value + max(upper_margin - _UPPER_GAIN_FRACTION * gain, 0)
    return Metric(error.value, float(low), float(high))
