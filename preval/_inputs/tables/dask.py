"""A Dask frame or non-numeric Dask array as a table. Partitions are converted on the workers."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import dask
import dask.array
import numpy as np

from preval._inputs.tables.matrix import Schema, TermMatrix
from preval._inputs.tables.readers import ArrayTable, open_table
from preval._inputs.tables.signatures import compute_row_signatures, have_same_signatures
from preval._inputs.tables.statistics import TableStatistics, compute_statistics, merge_statistics
from preval._inputs.tables.table import Table
from preval._utils.arrays import is_dask, split_range
from preval._utils.types import Host, Matrix

_CHUNK_ENTRIES = 1 << 24  # a partition's terms can take far more memory than its columns do
_SAMPLED_ROWS = 64  # in each partition, to detect a change of row order
_SPARSE_ENTRY_BYTES = 32  # a value and its index, twice while the partitions are joined


class DaskTable:
    def __init__(
        self, X: Any, partitions: list[Any] | None = None, verify_order: bool = False
    ) -> None:
        """``partitions`` replace a frame's own. With ``verify_order``, a pass raises ValueError
        if a frame's rows are not in the order of the first pass."""
        self.index: Any = None
        if is_dask(X):
            X = X.rechunk({1: -1})
            partitions, lengths = list(X.to_delayed().ravel()), X.chunks[0]
            sample = _open_partition(np.zeros((1, X.shape[1]), X.dtype))
            self.coded_columns = [] if X.dtype.kind in "biuf" else [*range(X.shape[1])]
        else:
            partitions, sample = partitions or X.to_delayed(), _open_partition(X._meta)
            summaries = dask.compute(*map(dask.delayed(_summarize_partition), partitions))
            (first, *others), signatures = zip(*summaries, strict=True)
            if verify_order:
                partitions = list(map(dask.delayed(_verify_order), partitions, signatures))
            lengths, self.index = [*map(len, [first, *others])], first.append(others)
            self.coded_columns = sample.coded_columns
        self._partitions = [part for part, n in zip(partitions, lengths, strict=True) if n]
        self._lengths = [length for length in lengths if length]
        self.shape, self.columns = (sum(lengths), sample.shape[1]), sample.columns
        is_float32 = sample.is_float32 and not self.coded_columns
        self._dtype = np.dtype(np.float32 if is_float32 else np.float64)

    @property
    def partition_count(self) -> int:
        return len(self._partitions)

    def compute_statistics(
        self, weights: Host, recounted_columns: frozenset[int]
    ) -> TableStatistics:
        parts = np.split(weights, np.cumsum(self._lengths[:-1], dtype=int))
        tasks = [
            dask.delayed(_compute_statistics)(partition, part, recounted_columns)
            for partition, part in zip(self._partitions, parts, strict=True)
        ]
        return reduce(merge_statistics, dask.compute(*tasks))

    def build_matrix(self, schema: Schema, max_sparse_bytes: float) -> Matrix:
        """Return the terms as a Dask array, or as a CSR matrix if they are sparse and small."""
        term_count, nonzero_count = schema.count_terms(self.shape[1])
        sparse_bytes = _SPARSE_ENTRY_BYTES * nonzero_count * self.shape[0]
        if schema.is_sparse(self.shape[1]) and sparse_bytes <= max_sparse_bytes:
            from scipy import sparse

            convert = dask.delayed(_TermTask(schema, TermMatrix.to_csr))
            return sparse.vstack(dask.compute(*map(convert, self._partitions)), "csr")
        dtype = self._dtype
        return self.map_terms(
            schema,
            lambda terms: terms[:, :].astype(dtype, copy=False),
            np.empty((0, term_count), dtype),
        )

    def map_terms(self, schema: Schema, function: Callable[[TermMatrix], Host], meta: Host) -> Any:
        """Return a Dask array of the results, with the dtype and row shape of ``meta``."""
        task, row_shape = dask.delayed(_TermTask(schema, function)), meta.shape[1:]
        chunks = [
            dask.array.from_delayed(
                task(partition, rows), (rows.stop - rows.start, *row_shape), meta=meta
            )
            for partition, length in zip(self._partitions, self._lengths, strict=True)
            for rows in split_range(length, _CHUNK_ENTRIES // int(np.prod(row_shape)))
        ]
        return dask.array.concatenate(chunks)


class _TermTask:
    """Wraps the schema, so that Dask does not traverse its levels in search of tasks."""

    def __init__(self, schema: Schema, function: Callable[[TermMatrix], Any]) -> None:
        self._schema, self._function = schema, function

    def __call__(self, partition: Any, rows: slice = slice(None)) -> Any:
        table = _open_partition(getattr(partition, "iloc", partition)[rows])
        return self._function(TermMatrix(table, self._schema))


def _summarize_partition(partition: Any) -> tuple[Any, Host]:
    return partition.index, _sample_signatures(partition)


def _sample_signatures(partition: Any) -> Host:
    step = max(len(partition) // _SAMPLED_ROWS, 1)
    return compute_row_signatures(partition.iloc[::step])


def _verify_order(partition: Any, expected_signatures: Host) -> Any:
    if not have_same_signatures(expected_signatures, _sample_signatures(partition)):
        raise ValueError(
            "A partition of the Dask DataFrame X returned other rows, or another row order, than "
            "on the first pass. Call persist() on the DataFrame before selecting X and y from it."
        )
    return partition


def _open_partition(partition: Any) -> Table:
    return open_table(partition) or ArrayTable(np.asarray(partition))


def _compute_statistics(
    partition: Any, weights: Host, recounted_columns: frozenset[int]
) -> TableStatistics:
    return compute_statistics(_open_partition(partition), weights, recounted_columns)
