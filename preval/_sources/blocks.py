"""The blocks of X that a source yields, and the ``Source`` protocol."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from preval._utils.arrays import split_range
from preval._utils.types import Device, Host

Result = TypeVar("Result")
Item = TypeVar("Item")

# Merging the result after this many blocks bounds the float32 accumulation error.
MAX_BLOCKS_PER_TASK = 64


@dataclass(frozen=True)
class Rows:
    """A subset of a source's rows, with the per-row data that tasks need."""

    index: Host
    weights: Host
    labels: Host | None = None
    sampled: Host | None = None
    """Mask of the rows to retain for the λ search."""
    sketched: Host | None = None
    """Mask of the rows to sketch."""
    groups: Host | None = None
    """If given, each group's rows are adjacent, and blocks hold whole groups."""
    parts: Host | None = None
    """If given, each block holds rows of one part. The parts' rows may be interleaved."""
    residuals: Device = None
    """(rows, k), on the device."""

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, key: slice | Host) -> "Rows":
        if isinstance(key, slice) and key == slice(None):
            return self
        return Rows(*[None if column is None else column[key] for column in vars(self).values()])  # type: ignore[arg-type]

    def split_range(self, length: int) -> list[slice]:
        """Split into slices of about ``length`` rows, without splitting a group."""
        even_slices = list(split_range(len(self), length))
        if self.groups is None or len(even_slices) < 2:
            return even_slices
        starts = np.append(find_group_starts(self.groups), len(self))
        boundaries = np.unique(
            starts[np.searchsorted(starts, [0, *(block_slice.stop for block_slice in even_slices)])]
        )
        return [slice(*pair) for pair in pairwise(boundaries.tolist())]

    def split_blocks(self, length: int) -> Sequence[slice | Host]:
        """Return a selector for the rows of each block, ordered by part."""
        if self.parts is None:
            return [slice(None)] if 0 < len(self) <= length else self.split_range(length)
        order = np.argsort(self.parts, kind="stable")
        parts = np.split(order, find_group_starts(self.parts.take(order))[1:])
        return [
            as_selector(part[block_slice])
            for part in parts
            for block_slice in split_range(len(part), length)
        ]

    def to_selector(self) -> slice | Host:
        return as_selector(self.index)


class RowBlock(NamedTuple):
    X: Any
    rows: Rows

    def get_part_index(self) -> int:
        assert self.rows.parts is not None
        return int(self.rows.parts[0])


class ColumnBlock(NamedTuple):
    X: Any
    columns: slice


RowTask = Callable[[Iterable[RowBlock]], Result]
ColumnTask = Callable[[Iterable[ColumnBlock]], Result]
Merge = Callable[[Result, Result], Result]


class Source(Protocol):
    """Runs a task on the blocks of X, where they are stored, and merges the results in order."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    density: float
    """The fraction of entries that are stored."""
    in_memory: bool
    """Whether X can be reread without I/O or conversion."""
    has_columns: bool
    """Whether ``reduce_columns`` is supported."""

    @property
    def format(self) -> str | None:
        """Return "csr" or "csc" if X is sparse, which makes only one axis efficient to read."""

    def reduce_rows(
        self, task: RowTask[Result], merge: Merge[Result], rows: Rows, length: int
    ) -> Result: ...

    def reduce_columns(
        self, task: ColumnTask[Result], merge: Merge[Result], index: Host, length: int
    ) -> Result:
        """Missing-value indicator blocks are interleaved, so ordered results must be sorted."""


def reduce_blocks(
    task: Callable[[Iterable[Item]], Result],
    merge: Merge[Result],
    blocks: Iterator[Item],
) -> Result:
    """Call ``task`` on a bounded number of ``blocks`` at a time, and merge the results."""
    result = task(islice(blocks, MAX_BLOCKS_PER_TASK))
    for first_block in blocks:
        result = merge(result, task(chain([first_block], islice(blocks, MAX_BLOCKS_PER_TASK - 1))))
    return result


def find_group_starts(groups: Host) -> Host:
    """Return the start index of each run of equal values."""
    return np.flatnonzero(np.concatenate([[True], groups[1:] != groups[:-1]]))


def as_selector(index: Host) -> slice | Host:
    """Return consecutive indices as a slice, which avoids a copy, and others unchanged."""
    first, last = int(index[0]), int(index[-1])
    is_consecutive = last - first == len(index) - 1 and (index[1:] > index[:-1]).all()
    return slice(first, last + 1) if is_consecutive else index
