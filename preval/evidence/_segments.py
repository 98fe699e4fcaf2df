"""Split serially dependent rows into contiguous segments that are approximately independent.

Row order invalidates folds and permutations only if both the labels and X are autocorrelated.
"""

from typing import NamedTuple

import numpy as np

from preval._problem.holdout import mark_multigroup_classes
from preval._utils.types import Host, Matrix
from preval.evidence._autocorrelation import estimate_dependence, has_autocorrelated_labels
from preval.evidence._units import Observations

_SEGMENT_COUNT = 10  # fewer segments have fewer buffers, and more give narrower intervals
# A part of a split run holds at least this fraction of all rows, or else this one of its class.
_MIN_ROW_FRACTION, _MIN_CLASS_FRACTION = 1 / 20, 1 / 4
_MIN_EXTRA_BLOCKS = 5  # beyond one for each class, so that a p-value of 0.05 is attainable
_MAX_EXTRA_BLOCKS = 18  # if the autocorrelation is weak, short blocks cost little validity
_MIN_BLOCK_LENGTH = 3
_BUFFER_FRACTION = 1 / 3  # of the dependence length, or of a segment if that is shorter
_WEAK_AUTOCORRELATION, _STRONG_AUTOCORRELATION = 0.1, 0.5  # typical of batches and of time series

GROUPS_ADVICE = (
    "Pass groups with one value for each independent recording, subject or batch. If the rows are "
    "independent and only sorted, shuffle them."
)


class Segments(NamedTuple):
    """Each array has one entry for each observation."""

    blocks: Host
    """The index of its run of equal labels, or of its part of a long run."""
    units: Host
    """The unit that is held out: the user's group, or else a segment of consecutive blocks."""
    neighbors: Host
    """(2, n): the observations one buffer length earlier and later."""
    is_interior: Host
    """False in the buffer that is centred on each boundary between segments."""
    autocorrelation: float
    is_confounded: bool
    """Whether the rows hold too few blocks of the dependence length for a test."""

    @property
    def is_untestable(self) -> bool:
        """Whether the class effect is indistinguishable from a drift of X."""
        return self.is_confounded and self.autocorrelation > _STRONG_AUTOCORRELATION

    def describe(self) -> str:
        text = (
            "y has runs of equal labels, and consecutive rows of X are correlated within a class "
            f"(lag-1 autocorrelation {self.autocorrelation:.2f})."
        )
        confounding = " The runs are too few to separate the classes from drift or batch effects."
        return text + confounding * self.is_confounded


def find_segments(
    X: Matrix, labels: Host, observations: Observations, has_groups: bool, max_memory: float | None
) -> Segments | None:
    """Return None without serial dependence. ``labels`` has a code for each row of X."""
    rows, units = observations.rows, observations.units
    # The series is each group's rows in order or, without groups, the first row of each unit.
    if has_groups:
        series = np.argsort(units, kind="stable")
        groups, positions = units[series], np.argsort(series)
    else:
        first = np.unique(units, return_index=True)[1]
        series = np.sort(first)
        groups, positions = np.zeros(len(series), np.intp), series.searchsorted(first[units])
    labels = np.unique(labels[rows[series]], return_inverse=True)[1]
    if not has_autocorrelated_labels(labels, groups):
        return None
    class_count = labels.max() + 1
    cells = groups * class_count + labels
    if (dependence := estimate_dependence(X, rows[series], cells, max_memory)) is None:
        return None

    n, length = len(series), float(dependence.length)
    is_run_start = np.diff(cells, prepend=-1) != 0
    extra_blocks = np.interp(
        dependence.autocorrelation,
        [_WEAK_AUTOCORRELATION, _STRONG_AUTOCORRELATION],
        [_MAX_EXTRA_BLOCKS, _MIN_EXTRA_BLOCKS],
    )
    is_start = _split_runs(is_run_start, labels, length)
    is_confounded = is_start.sum() < class_count + _MIN_EXTRA_BLOCKS
    while is_start.sum() < class_count + extra_blocks and length > _MIN_BLOCK_LENGTH:
        length *= 0.9
        is_start = _split_runs(is_run_start, labels, length)
    if has_groups:
        segments, buffer = groups, 0
    else:
        segments = _join_blocks(is_start, is_run_start, labels)
        buffer = int(np.ceil(_BUFFER_FRACTION * min(dependence.length, n / (segments[-1] + 1))))
    neighbors = np.clip([positions - buffer, positions + buffer], 0, n - 1)
    window = np.clip([positions - (buffer + 1) // 2, positions + buffer // 2], 0, n - 1)
    return Segments(
        is_start.cumsum()[positions] - 1,
        segments[positions],
        series[neighbors],
        np.equal(*segments[window]),
        dependence.autocorrelation,
        bool(is_confounded),
    )


def exempt_rare_classes(is_kept: Host, labels: Host) -> Host:
    """Return ``is_kept``, but True for each class that would lose over half of its rows."""
    is_exempt = 2 * np.bincount(labels, is_kept) < np.bincount(labels)
    return np.asarray(is_kept | is_exempt.take(labels))


def _split_runs(is_run_start: Host, labels: Host, min_length: float) -> Host:
    """Return a mask of block starts. Long runs are split evenly, into ``min_length`` or more."""
    n, starts, runs = len(labels), np.flatnonzero(is_run_start), is_run_start.cumsum() - 1
    lengths = np.diff(starts, append=n)
    class_sizes = np.bincount(labels)[labels[starts]]
    target = np.minimum(_MIN_ROW_FRACTION * n, _MIN_CLASS_FRACTION * class_sizes)
    counts = (lengths // np.maximum(target, min_length)).clip(1)
    parts = (np.arange(n) - starts[runs]) * counts[runs] // lengths[runs]
    return np.asarray(is_run_start | (np.diff(parts, prepend=0) > 0))


def _join_blocks(is_start: Host, is_run_start: Host, labels: Host) -> Host:
    """Return each row's segment. Every class of two or more rows spans at least two segments."""
    n, runs = len(labels), is_run_start.cumsum() - 1
    grid = np.flatnonzero(is_start)[is_start.cumsum() - 1] * _SEGMENT_COUNT // n
    is_split = (np.bincount(runs, is_start) > 1)[runs]
    is_boundary = (np.diff(grid, prepend=0) > 0) | (is_start & (is_split | np.roll(is_split, 1)))
    is_boundary[0] = False
    for label in np.flatnonzero(
        ~mark_multigroup_classes(labels, is_boundary.cumsum(), labels.max() + 1)
    ):
        rows = np.flatnonzero(labels == label)
        is_boundary[rows[len(rows) // 2]] |= len(rows) > 1
    return np.asarray(is_boundary.cumsum())
