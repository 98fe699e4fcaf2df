"""A source for sliceable X: arrays, frames, sparse matrices, memory maps, HDF5 and Zarr."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from mmap import mmap
from operator import add
from typing import Any

import numpy as np

from preval._inputs.features import read_block
from preval._runtime.memory import READ_CHUNK_BYTES
from preval._runtime.progress import SILENT
from preval._runtime.runtime import Runtime
from preval._sources.blocks import (
    ColumnBlock,
    ColumnTask,
    Item,
    Merge,
    Result,
    RowBlock,
    Rows,
    RowTask,
    Source,
    as_selector,
    reduce_blocks,
)
from preval._sources.parallel import reduce_in_parallel, shorten_blocks
from preval._utils.arrays import (
    compute_density,
    get_chunk_shape,
    get_float_dtype,
    is_on_gpu,
    is_sparse,
    split_range,
)
from preval._utils.types import Host, Matrix
from preval.backend import Backend
from preval.backend._devices import to_host


class ArraySource:
    """Yields views of an in-memory array.

    Each read of a store or a frame has a high latency, so those are read in large chunks, which are
    then split into blocks.
    """

    has_columns = True

    def __init__(self, X: Matrix, runtime: Runtime | None = None):
        """Without a ``runtime``, it reports no progress and processes one block at a time."""
        self.X, self.shape, self.dtype = X, X.shape, X.dtype
        self.density = compute_density(X)
        self.in_memory = isinstance(X, np.ndarray) or is_sparse(X) or is_on_gpu(X)
        self._progress = runtime.progress if runtime else SILENT
        self._read_chunk_bytes = runtime.memory.read_chunk_bytes if runtime else READ_CHUNK_BYTES
        self._parallel_backend = None
        if runtime and self.in_memory and runtime.memory.allows_parallel_blocks(min(X.shape)):
            self._parallel_backend = runtime.backend

    @property
    def format(self) -> str | None:
        return self.X.format if hasattr(self.X, "nnz") else None

    def reduce_rows(
        self, task: RowTask[Result], merge: Merge[Result], rows: Rows, length: int
    ) -> Result:
        if is_sparse(self.X):
            self.X = self.X.tocsr()
        if not self.in_memory:
            return reduce_blocks(task, merge, self._iterate_stored_rows(rows, length))

        def read(selection: slice | Host) -> RowBlock:
            block = rows[selection]
            return RowBlock(read_block(self.X, block.to_selector()), block)

        return self._reduce(task, merge, read, rows.split_blocks, len(rows), length)

    def reduce_columns(
        self, task: ColumnTask[Result], merge: Merge[Result], index: Host, length: int
    ) -> Result:
        if is_sparse(self.X):
            self.X = self.X.tocsc()
        rows, p = as_selector(index), self.shape[1]
        if not self.in_memory:
            return reduce_blocks(task, merge, self._iterate_stored_columns(rows, length))

        def read(columns: slice) -> ColumnBlock:
            return ColumnBlock(read_block(self.X, rows, columns), columns)

        return self._reduce(task, merge, read, lambda size: [*split_range(p, size)], p, length)

    def is_usable_in_place(self, backend: Backend) -> bool:
        """Return whether the backend can reread X's rows without a copy or disk access."""
        if self.dtype != get_float_dtype(self.dtype):
            return False
        if backend.free_memory() is not None:
            return is_on_gpu(self.X)
        base_buffer = self.X
        while isinstance(base_buffer, np.ndarray):
            base_buffer = base_buffer.base
        has_contiguous_rows = (
            isinstance(self.X, np.ndarray) and self.X.strides[1] == self.X.itemsize
        )
        return has_contiguous_rows and not isinstance(base_buffer, mmap)

    def _reduce(
        self,
        task: Callable[[Iterable[Item]], Result],
        merge: Merge[Result],
        read: Callable[[Any], Item],
        split: Callable[[int], Sequence[Any]],
        size: int,
        length: int,
    ) -> Result:
        """``split`` takes a block length, and returns what to ``read`` for each block."""
        backend = self._parallel_backend
        if size <= length or backend is None or backend.count_workers() == 1:
            return reduce_blocks(task, merge, map(read, self._progress.track(split(length))))
        selectors = split(shorten_blocks(size, length, backend.count_workers()))
        return reduce_in_parallel(
            lambda part: task(map(read, part)), merge, selectors, backend, self._progress
        )

    def _iterate_stored_rows(self, rows: Rows, length: int) -> Iterator[RowBlock]:
        reads_all_rows = rows.groups is None and len(rows) == self.shape[0]
        read_chunks = split_read_chunks(self.X, 0, self._read_chunk_bytes)
        if not reads_all_rows:
            read_chunks = rows.split_range(read_chunks[0].stop)
        for read_chunk in self._progress.track(read_chunks):
            chunk_rows = rows[read_chunk]
            X = read_block(self.X, chunk_rows.to_selector())
            for selection in chunk_rows.split_blocks(length):
                yield RowBlock(X[selection], chunk_rows[selection])

    def _iterate_stored_columns(self, rows: slice | Host, length: int) -> Iterator[ColumnBlock]:
        read_chunks = split_read_chunks(self.X, 1, self._read_chunk_bytes)
        for read_chunk in self._progress.track(read_chunks):
            X = read_block(self.X, rows, read_chunk)
            for block_slice in split_range(X.shape[1], length):
                columns = slice(
                    read_chunk.start + block_slice.start, read_chunk.start + block_slice.stop
                )
                yield ColumnBlock(X if X.shape[1] <= length else X[:, block_slice], columns)


def split_read_chunks(X: Matrix, axis: int, read_chunk_bytes: int) -> list[slice]:
    """Split ``axis`` at storage chunk boundaries if possible, to decompress each chunk once."""
    axis_length = X.shape[axis]
    # A sparse entry stores an index as well as a value.
    bytes_per_index = X.shape[1 - axis] * X.dtype.itemsize * min(3 * compute_density(X), 1)
    read_chunk_bytes = min(read_chunk_bytes, getattr(X, "read_chunk_bytes", read_chunk_bytes))
    length = int(max(read_chunk_bytes / max(bytes_per_index, 1), 1))
    storage_length = (get_chunk_shape(X) or (1, 1))[axis]
    length = (
        max(length // storage_length, 1) * storage_length
        if storage_length <= 4 * length
        else 4 * length
    )
    return [
        slice(start, min(start + length, axis_length)) for start in range(0, axis_length, length)
    ]


def read_rows(source: Source, rows: Rows) -> Any:
    """Return a small set of ``rows`` on the host, in unspecified order."""
    return stack_rows(source.reduce_rows(_copy_blocks, add, replace(rows, groups=None), len(rows)))


def _copy_blocks(blocks: Iterable[RowBlock]) -> list[Any]:
    return [to_host(block.X).copy() for block in blocks]  # batches may reuse their buffers


def stack_rows(blocks: list[Any]) -> Any:
    """Concatenate row blocks that ``read`` returned."""
    if len(blocks) == 1:
        return blocks[0]
    if any(map(is_sparse, blocks)):
        from scipy import sparse

        return sparse.vstack([sparse.csr_array(block) for block in blocks], "csr")
    return np.concatenate(blocks if all(map(is_on_gpu, blocks)) else [*map(to_host, blocks)])
