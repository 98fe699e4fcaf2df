"""A source that imputes missing values per block, and appends missing-value indicators."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.missing_values import impute_sparse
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
    Source,
)
from preval._sources.sizing import is_one_block
from preval._utils.arrays import get_float_dtype, is_on_gpu, is_sparse
from preval._utils.types import Host
from preval.backend import Backend, get_backend


class Imputation(NamedTuple):
    source: Source
    """X before imputation."""
    fill_values: Host
    """Each column's mean."""
    indicator_columns: Host
    """The sorted indices of the columns that have a missing-value indicator."""
    incomplete_columns: Host
    """The columns with a missing value in a row of positive weight."""


class BlockImputer(NamedTuple):
    """Imputes a block on its own device, since the fit expects blocks of X's array type."""

    backend: Backend
    host_backend: Backend

    @classmethod
    def from_runtime(cls, runtime: Runtime) -> "BlockImputer":
        backend = runtime.backend
        return cls(backend, backend if backend.xp is np else get_backend("numpy"))

    def get_block_backend(self, X: Any) -> Backend:
        return self.backend if is_on_gpu(X) else self.host_backend

    def impute(self, X: Any, fill_values: Host, indicator_columns: Host) -> Any:
        """Return an imputed copy of X, followed by the indicators of ``indicator_columns``."""
        if is_sparse(X):
            return impute_sparse(X, fill_values, indicator_columns)
        backend = self.get_block_backend(X)
        return backend.fill_gaps(
            backend.load(X), *map(backend.to_device, (fill_values, indicator_columns))
        )


class ImputedSource:
    def __init__(self, imputation: Imputation, runtime: Runtime) -> None:
        self._source, fill_values, indicator_columns, _ = imputation
        (n, p), source = self._source.shape, self._source
        self.shape, self.dtype = (n, p + len(indicator_columns)), get_float_dtype(source.dtype)
        self.density, self.format = source.density, source.format
        self.in_memory, self.has_columns = source.in_memory, source.has_columns
        self._arguments = BlockImputer.from_runtime(runtime), fill_values, indicator_columns

    def reduce_rows(
        self, task: RowTask[Result], merge: Merge[Result], rows: Rows, length: int
    ) -> Result:
        imputing_task = partial(_run_on_imputed_rows, *self._arguments, task)
        return self._source.reduce_rows(imputing_task, merge, rows, length)

    def reduce_columns(
        self, task: ColumnTask[Result], merge: Merge[Result], index: Host, length: int
    ) -> Result:
        imputing_task = partial(_run_on_imputed_columns, *self._arguments, task)
        return self._source.reduce_columns(imputing_task, merge, index, length)


def create_imputed_source(imputation: Imputation, runtime: Runtime) -> Source:
    """Impute X up front if it is small, or if it is sparse and so copied by the fit anyway."""
    source = imputation.source
    if isinstance(source, ArraySource) and (is_sparse(source.X) or is_one_block(runtime, source)):
        X = BlockImputer.from_runtime(runtime).impute(
            source.X, imputation.fill_values, imputation.indicator_columns
        )
        return ArraySource(X, runtime)
    return ImputedSource(imputation, runtime)


def _run_on_imputed_rows(
    imputer: BlockImputer,
    fill_values: Host,
    indicator_columns: Host,
    task: RowTask[Result],
    blocks: Iterable[RowBlock],
) -> Result:
    return task(
        RowBlock(imputer.impute(X, fill_values, indicator_columns), rows) for X, rows in blocks
    )


def _run_on_imputed_columns(
    imputer: BlockImputer,
    fill_values: Host,
    indicator_columns: Host,
    task: ColumnTask[Result],
    blocks: Iterable[ColumnBlock],
) -> Result:
    def iterate_imputed_blocks() -> Iterator[ColumnBlock]:
        for X, columns in blocks:
            start, stop = np.searchsorted(indicator_columns, [columns.start, columns.stop]).tolist()
            imputed = imputer.impute(
                X, fill_values[columns], indicator_columns[start:stop] - columns.start
            )
            if start == stop:
                yield ColumnBlock(imputed, columns)
            else:
                yield ColumnBlock(imputed[:, : X.shape[1]], columns)
                yield ColumnBlock(
                    imputed[:, X.shape[1] :],
                    slice(len(fill_values) + start, len(fill_values) + stop),
                )

    return task(iterate_imputed_blocks())
