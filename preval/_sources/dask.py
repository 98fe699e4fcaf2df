"""A source for Dask arrays: tasks run on the chunks' workers, followed by a tree reduction."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, cast

import dask
import numpy as np

from preval._inputs.features import check_features
from preval._inputs.missing_values import NonFiniteValueError
from preval._runtime.runtime import Runtime
from preval._sources.arrays import ArraySource
from preval._sources.blocks import (
    ColumnBlock,
    ColumnTask,
    Merge,
    Result,
    RowBlock,
    Rows,
    RowTask,
    as_selector,
)
from preval._sources.dask_devices import Devices, pack, unpack
from preval._utils.arrays import split_range
from preval._utils.types import Host

# Trades the per-task overhead against the number of Gram matrices that one merge holds.
_FAN_IN = 4


class DaskSource:
    density, format = 1.0, None
    in_memory, has_columns = False, True

    def __init__(self, X: Any, runtime: Runtime) -> None:
        self.X, self.shape, self.dtype = X, X.shape, X.dtype
        self._progress, backend = runtime.progress, runtime.backend
        self._devices = None if backend.xp is np else Devices.from_backend(backend)
        self._task_bytes = 4 * runtime.memory.read_chunk_bytes

    def reduce_rows(
        self, task: RowTask[Result], merge: Merge[Result], rows: Rows, length: int
    ) -> Result:
        X = self.X[rows.to_selector()]
        slices = (
            self._split_tasks(X, 0)
            if rows.groups is None
            else rows.split_range(self._compute_task_length(X, 0))
        )
        X = X.rechunk((tuple(task_slice.stop - task_slice.start for task_slice in slices), -1))
        run = partial(_reduce_rows, task, merge, length)
        return self._compute(run, merge, X, [rows[task_slice] for task_slice in slices])

    def reduce_columns(
        self, task: ColumnTask[Result], merge: Merge[Result], index: Host, length: int
    ) -> Result:
        X = self.X[as_selector(index)]
        slices = self._split_tasks(X, 1)
        X = X.rechunk((-1, tuple(task_slice.stop - task_slice.start for task_slice in slices)))
        run = partial(_reduce_columns, task, merge, length)
        return self._compute(run, merge, X, [task_slice.start for task_slice in slices])

    def _compute_task_length(self, X: Any, axis: int) -> int:
        return int(max(self._task_bytes // (X.shape[1 - axis] * X.dtype.itemsize), 1))

    def _split_tasks(self, X: Any, axis: int) -> list[slice]:
        """Keep X's chunks, but merge tiny ones and split those whose rechunking is too large."""
        max_length, slices, start, stop = self._compute_task_length(X, axis), [], 0, 0
        for chunk_length in X.chunks[axis]:
            stop += chunk_length
            if stop - start >= max_length / 16 or stop == X.shape[axis]:
                parts = split_range(
                    stop - start, max_length if X.numblocks[1 - axis] > 1 else stop - start
                )
                slices += [slice(start + part.start, start + part.stop) for part in parts]
                start = stop
        return slices

    def _compute(self, run: Any, merge: Merge[Result], X: Any, task_arguments: list[Any]) -> Result:
        if (devices := self._devices) is None:
            return self._run_graph(run, merge, X, task_arguments)
        run, packed_merge = partial(devices.run, pack(run)), partial(devices.merge, merge)
        task_arguments = [pack(argument) for argument in task_arguments]
        return cast(Result, unpack(self._run_graph(run, packed_merge, X, task_arguments)))

    def _run_graph(
        self, run: Any, merge: Merge[Result], X: Any, task_arguments: list[Any]
    ) -> Result:
        # A single graph node holds the task, including its p × p factor, for all chunks.
        shared_task = dask.delayed(_OpaqueValue(run), traverse=False)
        results = [
            dask.delayed(_run_task)(shared_task, chunk, _OpaqueValue(argument))
            for chunk, argument in zip(X.to_delayed().ravel(), task_arguments, strict=True)
        ]
        while len(results) > 1:
            parts = (results[merge_slice] for merge_slice in split_range(len(results), _FAN_IN))
            results = [dask.delayed(_merge_results)(merge, *part) for part in parts]
        # Labels and the factor are embedded in the graph, because scattered data is lost if its
        # worker fails. Suppress the large-graph warning, but only if distributed is already
        # imported: otherwise, exiting this block would delete all of its settings.
        warning_config = {"distributed.admin.large-graph-warning-threshold": "1 TB"}
        with dask.config.set(warning_config if "distributed" in sys.modules else {}):
            (result,) = [value.compute() for value in self._progress.track(results)]
        if isinstance(result, NonFiniteValueError):
            raise result
        return cast(Result, result)


class _OpaqueValue:
    """Prevents Dask from traversing a value for tasks, or tokenizing it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _run_task(run: _OpaqueValue, chunk: Any, argument: _OpaqueValue) -> Any:
    try:
        return run.value(ArraySource(check_features(chunk).values), argument.value)
    except (
        NonFiniteValueError
    ) as error:  # if raised, the worker would log a missing value as a failure
        return error.with_traceback(None)


def _merge_results(merge: Merge[Result], *results: Any) -> Any:
    errors = [result for result in results if isinstance(result, NonFiniteValueError)]
    return errors[0] if errors else reduce(merge, results)


def _reduce_rows(task: Any, merge: Any, length: int, chunk: ArraySource, rows: Rows) -> Any:
    def run_reindexed(blocks: Iterable[RowBlock]) -> Any:
        return task(RowBlock(X, rows[local_rows.to_selector()]) for X, local_rows in blocks)

    local_rows = replace(rows, index=np.arange(len(rows)))
    return chunk.reduce_rows(run_reindexed, merge, local_rows, length)


def _reduce_columns(
    task: Any, merge: Any, length: int, chunk: ArraySource, first_column: int
) -> Any:
    def run_reindexed(blocks: Iterable[ColumnBlock]) -> Any:
        return task(
            ColumnBlock(X, slice(first_column + columns.start, first_column + columns.stop))
            for X, columns in blocks
        )

    return chunk.reduce_columns(run_reindexed, merge, np.arange(chunk.shape[0]), length)
