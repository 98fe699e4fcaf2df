"""The same problem on a subset of its columns, with the same duplicates, groups and samples."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any

import numpy as np

from preval._inputs.features import read_block
from preval._problem.problem import Problem
from preval._problem.scaling import choose_scaling
from preval._runtime.runtime import Runtime
from preval._sources.arrays import ArraySource, stack_rows
from preval._sources.blocks import RowBlock, Source
from preval._sources.sizing import compute_block_length
from preval._sources.statistics import ColumnStatistics
from preval._utils.arrays import get_float_dtype, is_sparse
from preval._utils.types import Host
from preval.backend._devices import to_host

_MAX_DENSIFIED_COLUMNS = 16  # they take no more memory than the indices and sums of a sparse row


def select_columns(problem: Problem, columns: Host, standardize: bool, runtime: Runtime) -> Problem:
    """Copy ``columns`` into memory, and scale them among themselves."""
    design = problem.design
    moments = ColumnStatistics(*(moment.take(columns) for moment in design.statistics.columns))
    scaling = choose_scaling(moments, design.source.dtype, standardize)
    design = replace(
        design,
        source=ArraySource(_read_columns(problem, columns, runtime), runtime),
        statistics=design.statistics._replace(columns=moments),
        scaling=scaling._replace(unit=scaling.unit * design.mean_weight),
        columns=columns if design.columns is None else design.columns.take(columns),
        shared=None,
    )
    return replace(problem, design=design)


def estimate_column_bytes(source: Source, count: int) -> float:
    """Return the memory for ``count`` columns, which exist twice while blocks are joined."""
    density = 1 if count <= _MAX_DENSIFIED_COLUMNS else min(3 * source.density, 1)
    return 2 * count * source.shape[0] * get_float_dtype(source.dtype).itemsize * density


def _read_columns(problem: Problem, columns: Host, runtime: Runtime) -> Any:
    source, count = problem.design.source, len(columns)
    runtime.memory.require_bytes(estimate_column_bytes(source, count), f"{count:,} columns")
    if isinstance(source, ArraySource) and source.in_memory:
        return _copy_columns(source.X, columns)
    runtime.progress.set_stage("selected columns")
    length = compute_block_length(runtime, source, source.shape[1], is_for_gram=False)
    blocks = source.reduce_rows(partial(_copy_blocks, columns), add, problem.design.rows, length)
    order = np.argsort(np.concatenate([block.rows.index for block in blocks]))
    return read_block(stack_rows([block.X for block in blocks]), order)


def _copy_blocks(columns: Host, blocks: Iterable[RowBlock]) -> list[RowBlock]:
    return [RowBlock(_copy_columns(X, columns), rows) for X, rows in blocks]


def _copy_columns(X: Any, columns: Host) -> Any:
    selected = X[:, columns]
    if is_sparse(selected):
        return selected.toarray() if len(columns) <= _MAX_DENSIFIED_COLUMNS else selected
    return np.ascontiguousarray(to_host(selected))
