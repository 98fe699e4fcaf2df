"""Choose how the columns are centered and scaled."""

from typing import Any, NamedTuple

import numpy as np

from preval._sources.statistics import ColumnStatistics
from preval._utils.types import Device, Host
from preval.backend import Backend

_MAX_VARIANCE_RATIO = 100  # every scaled column has a variance of at least 0.01
_MIN_MAGNITUDE = 1e-150  # below this, squares underflow
# Penalty factors are computed if a scaled variance is below the first threshold, and then apply to
# the columns below the second.
_LOW_VARIANCE, _NEAR_UNIT_VARIANCE = 0.2, 0.5
_TYPICAL_KURTOSIS = 6  # twice a normal column's


class Scaling(NamedTuple):
    """The fit uses Z = (X − center)·scale."""

    center: Host
    scale: Host
    """0 for a constant column."""
    unit: float = 1.0
    """Converts a penalty on the scaled columns to the user's units."""
    penalty_factors: Host | None = None
    """Per-column penalty factors that compensate for low scaled variance, or None."""


class Scaler(NamedTuple):
    """Transforms blocks of X to Z on the device. It is cheap to serialize for workers."""

    backend: Backend
    center: Device
    scale: Device
    dtype: np.dtype[Any]

    @classmethod
    def from_scaling(cls, scaling: Scaling, backend: Backend, dtype: np.dtype[Any]) -> "Scaler":
        center, scale = backend.to_device(scaling.center), backend.to_device(scaling.scale)
        return cls(backend, center, scale, dtype)

    def apply(self, X: Any, row_scale: Device = None, columns: slice = slice(None)) -> Device:
        """Center and scale a block of these ``columns``, and multiply it by ``row_scale``."""
        backend = self.backend
        row_scale = backend.xp.ones(X.shape[0]) if row_scale is None else row_scale
        center, scale = self.center[columns], self.scale[columns]
        return backend.standardize(backend.load(X), center, scale, row_scale, self.dtype)


def choose_scaling(columns: ColumnStatistics, dtype: np.dtype[Any], standardize: bool) -> Scaling:
    """Divide each column by sqrt((its variance + the median variance) / 2).

    This bounds high-variance columns, does not amplify rarely non-zero ones, and leaves
    standardized data unchanged.
    """
    mean, variance, kurtosis = columns
    is_single_precision = dtype.kind == "f" and dtype.itemsize <= 4
    tolerance = (
        2 * np.finfo(np.float32).eps if is_single_precision else 16 * np.finfo(np.float64).eps
    )
    is_varying = np.sqrt(variance) > float(tolerance) * np.abs(mean)
    valid_variances = variance[is_varying]
    if not len(valid_variances):
        if 0 < np.abs(mean).max() < _MIN_MAGNITUDE:
            raise ValueError(
                f"X's values are all under {_MIN_MAGNITUDE}, too small to fit. Rescale it."
            )
        return Scaling(mean, np.zeros(len(mean)))
    if not standardize:  # one common factor keeps float32 in range
        return Scaling(
            mean, is_varying / np.sqrt(valid_variances.max()), float(valid_variances.max())
        )
    middle = len(valid_variances) // 2
    valid_variances.partition(middle)
    median = (valid_variances[middle] + valid_variances[: len(valid_variances) - middle].max()) / 2
    squared_divisors = np.minimum((variance + median) / 2, _MAX_VARIANCE_RATIO * variance)
    if len(valid_variances) < len(mean):
        squared_divisors[~is_varying] = 1
    return Scaling(
        mean,
        is_varying / np.sqrt(squared_divisors),
        penalty_factors=_compute_penalty_factors(variance / squared_divisors, kurtosis, is_varying),
    )


def _compute_penalty_factors(
    scaled_variance: Host, kurtosis: Host, is_varying: Host
) -> Host | None:
    """Return penalty factors that are equivalent to scaling low-variance columns to variance 1.

    A column whose variance is low because it is rarely non-zero, such as a rare word, has values of
    typical size and a correspondingly high kurtosis. Its penalty is not reduced: held-out rows
    cannot reveal the overfitting, since they contributed to its scale.
    """
    if not (is_varying & (scaled_variance < _LOW_VARIANCE)).any():
        return None
    kurtosis = np.nan_to_num(kurtosis, nan=0, posinf=0)
    typical_kurtosis = max(
        float(np.median(kurtosis[scaled_variance >= _NEAR_UNIT_VARIANCE])), _TYPICAL_KURTOSIS
    )
    scaled_variance = np.where(
        is_varying, scaled_variance * np.maximum(kurtosis / typical_kurtosis, 1), 1.0
    )
    if scaled_variance.min() < _LOW_VARIANCE:
        return np.where(scaled_variance < _NEAR_UNIT_VARIANCE, scaled_variance, 1.0)
    return None
