"""Encode dates and times as a trend and calendar indicators."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from preval._inputs.tables.dates import Seconds
from preval._utils.types import Host

_HOUR, _DAY = 3600, 86400
_MIN_ROWS_PER_BIN = 75  # each bin without an effect adds about 0.5 / rows to the log-loss
_MIN_ROWS_FOR_CYCLES = 100
_MIN_YEAR_RANGE = 330 * _DAY  # from 1 January to 1 December
_RANGE_RESOLUTION = 256
_OUTLIER_IQR_FACTOR = 3  # a date beyond this is a sentinel or a typo, such as 9999-12-31

# For each period, from narrow to wide: the bin of each of its months, weekdays or hours.
_BINS = {
    "year": [
        [f"month={month + 1}" for month in range(12)],
        [f"quarter={month // 3 + 1}" for month in range(12)],
    ],
    "week": [
        [f"weekday={day}" for day in ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")],
        5 * ["weekday=Mon-Fri"] + 2 * ["weekday=Sat-Sun"],
    ],
    "day": [
        [f"hour={hour}" for hour in range(24)],
        [f"hour={hour // 3 * 3}-{hour // 3 * 3 + 2}" for hour in range(24)],
        [f"hour={hour // 6 * 6}-{hour // 6 * 6 + 5}" for hour in range(24)],
    ],
}


class TemporalStatistics(NamedTuple):
    """Statistics of the non-missing values in rows of positive weight."""

    kind: str
    minimum: float
    maximum: float
    hours: Host
    """The distinct values, rounded down to the hour, in seconds."""
    counts: Host

    @classmethod
    def from_seconds(cls, seconds: Seconds, weights: Host) -> "TemporalStatistics | None":
        values = seconds.values[(weights > 0) & ~np.isnan(seconds.values)]
        if seconds.kind is None or not len(values):
            return None
        hours, counts = np.unique(np.floor(values / _HOUR) * _HOUR, return_counts=True)
        return cls(seconds.kind, float(values.min()), float(values.max()), hours, counts)

    def merge(self, other: "TemporalStatistics") -> "TemporalStatistics":
        hours, inverse = np.unique(np.append(self.hours, other.hours), return_inverse=True)
        counts = np.bincount(inverse, np.append(self.counts, other.counts))
        minimum, maximum = min(self.minimum, other.minimum), max(self.maximum, other.maximum)
        return TemporalStatistics(self.kind, minimum, maximum, hours, counts)


class TemporalTerms(NamedTuple):
    """The terms of a temporal column: the trend in days, then each cycle's indicators."""

    kind: str
    bounds: tuple[float, float] | None
    """In seconds. The trend is 0 at the lower bound, and is constant outside the bounds."""
    cycles: dict[str, list[str | None]]
    """By period, the term of each month, weekday or hour, or None if it had under two rows."""

    @classmethod
    def from_statistics(cls, statistics: TemporalStatistics) -> "TemporalTerms":
        kind, minimum, maximum, hours, counts = statistics
        if kind == "duration":
            return cls(kind, None, {})
        lower_quartile, upper_quartile = np.quantile(hours, [0.25, 0.75], method="nearest")
        margin = max(_OUTLIER_IQR_FACTOR * (upper_quartile - lower_quartile), 365 * _DAY)
        is_inlier = (hours >= lower_quartile - margin) & (hours <= upper_quartile + margin)
        hours, counts = hours[is_inlier], counts[is_inlier]
        lower, upper = max(minimum, float(hours[0])), min(maximum, float(hours[-1]) + _HOUR)
        cycles = {}
        for period in _list_periods(kind, hours) if counts.sum() >= _MIN_ROWS_FOR_CYCLES else ():
            terms = _choose_bins(period, hours, counts)
            if len(_list_distinct(terms)) > 1:
                cycles[period] = terms
        return cls(kind, _round_inward(lower, upper), cycles)

    @property
    def term_count(self) -> int:
        return 1 + sum(len(_list_distinct(terms)) for terms in self.cycles.values())

    def get_term_names(self, name: str) -> list[str]:
        bins = [term for terms in self.cycles.values() for term in _list_distinct(terms)]
        return [f"{name} {term}" for term in ["in days", *bins]]

    def encode(self, seconds: Host) -> tuple[Host, list[Host]]:
        """Return the trend and, for each cycle, each row's term index, or −1 if it has none."""
        trend = seconds if self.bounds is None else seconds.clip(*self.bounds) - self.bounds[0]
        is_missing, indicators, start = np.isnan(seconds), [], 1
        seconds = np.where(is_missing, 0, seconds)
        for period, terms in self.cycles.items():
            distinct = _list_distinct(terms)
            indices = np.array([start + distinct.index(term) if term else -1 for term in terms])
            indicators.append(np.where(is_missing, -1, indices[_compute_phases(period, seconds)]))
            start += len(distinct)
        return trend / _DAY, indicators


def _list_periods(kind: str, hours: Host) -> list[str]:
    """List the periods that the data covers, with more than one sample per period."""
    time_range = hours[-1] - hours[0]
    is_covered = {
        "year": time_range >= _MIN_YEAR_RANGE,
        "week": time_range >= 6 * _DAY and np.diff(hours).min() < 7 * _DAY,
        # With daylight saving time, local midnight maps to two distinct UTC hours.
        "day": kind == "time" or (time_range >= 23 * _HOUR and len(np.unique(hours % _DAY)) > 2),
    }
    return [period for period in is_covered if is_covered[period]]


def _choose_bins(period: str, hours: Host, counts: Host) -> list[str | None]:
    """Return the finest bins that have enough rows on average, or else the widest."""
    phases = _compute_phases(period, hours)
    for bins in _BINS[period]:
        row_counts = Counter[str]()
        for name, count in zip(bins, np.bincount(phases, counts, len(bins)).tolist(), strict=True):
            row_counts[name] += count
        if counts.sum() >= _MIN_ROWS_PER_BIN * len(+row_counts):
            break
    return [name if row_counts[name] > 1 else None for name in bins]


def _compute_phases(period: str, seconds: Host) -> Host:
    """Return each value's month, weekday or hour, from 0."""
    hours = np.floor(seconds / _HOUR).astype(np.int64)
    if period == "year":
        return hours.view("M8[h]").astype("M8[M]").view(np.int64) % 12
    return hours % 24 if period == "day" else (hours // 24 + 3) % 7  # 1970 began on a Thursday


def _list_distinct(terms: list[str | None]) -> list[str]:
    return list(filter(None, dict.fromkeys(terms)))


def _round_inward(lower: float, upper: float) -> tuple[float, float]:
    """Round the bounds, whose exact values disclose single rows, such as a date of birth."""
    if lower == upper:
        return 0.0, 0.0
    step = 2 ** np.floor(np.log2((upper - lower) / _RANGE_RESOLUTION))
    return float((np.floor(lower / step) + 1) * step), float((np.ceil(upper / step) - 1) * step)
