"""Multiply by the scaled distinct rows Z, and by their transpose.

Z's rows carry no weights here. Its columns may be off center: the solver only multiplies Zᵀ by
vectors that sum to zero, and ignores a constant in what Z returns.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial, reduce
from operator import add, iadd
from typing import Any, Protocol

import numpy as np

from preval._inputs.features import read_block
from preval._problem.design import Design
from preval._problem.scaling import Scaler
from preval._ridge.scores import concatenate_scores, score_blocks
from preval._runtime.runtime import Runtime
from preval._sources.arrays import ArraySource, stack_rows
from preval._sources.blocks import RowBlock, Rows, Source, as_selector
from preval._sources.sizing import compute_block_length
from preval._utils.arrays import is_sparse, split_range
from preval._utils.types import Device, Host
from preval.backend import CompressedRows
from preval.backend._devices import to_host

# Each block of X costs a pass over the other factor. A few times its width in rows repays that.
BLOCK_DEPTH, _MAX_BLOCK_ROWS = 3, 256
_ENTRIES = 1 << 16  # at a time, which stay in cache
_SPARSE_ENTRY_COST = 3  # a float32 value with a 64-bit index, in values


class Products(Protocol):
    def multiply(self, B: Device) -> Device:
        """Return Z·B."""

    def multiply_transposed(self, A: Device) -> Device:
        """Return Zᵀ·A."""

    def squared_norms(self, factors: Host) -> Host:
        """Return those of Z's centered rows, once its columns are multiplied by ``factors``."""


def is_compressed(design: Design) -> bool:
    return isinstance(design.source, ArraySource) and is_sparse(design.source.X)


def make_products(design: Design, runtime: Runtime, scaler: Scaler) -> Products:
    return (_SparseProducts if is_compressed(design) else _StreamedProducts)(
        design, runtime, scaler
    )


class _SparseProducts:
    """Keeps a scaled copy of sparse X by rows and one by columns, so that no thread scatters."""

    def __init__(self, design: Design, runtime: Runtime, scaler: Scaler) -> None:
        assert isinstance(design.source, ArraySource)
        self._backend, X = runtime.backend, design.source.X.tocsr()
        X = X if design.duplicates.inverse is None else X[design.distinct.index]
        self._matrix, self._offsets = _scale_sparse(X, design, scaler.dtype)
        self._by_rows, self._by_columns = (
            CompressedRows(*map(self._backend.to_device, (M.indptr, M.indices, M.data)))
            for M in (self._matrix, self._matrix.tocsc())
        )

    def multiply(self, B: Device) -> Device:
        return self._backend.multiply_compressed(self._by_rows, B)

    def multiply_transposed(self, A: Device) -> Device:
        return self._backend.multiply_compressed(self._by_columns, A)

    def squared_norms(self, factors: Host) -> Host:
        S, offsets, squares = self._matrix, self._offsets, factors**2
        entries = type(S)((S.data**2, S.indices, S.indptr), S.shape) @ squares.astype(S.dtype)
        crossed = S @ (offsets * squares).astype(S.dtype)
        return np.asarray(entries - 2 * crossed + (offsets**2 * squares).sum()).clip(0)


def _scale_sparse(X: Any, design: Design, dtype: np.dtype[Any]) -> tuple[Any, Host]:
    """Return X times the scales, and the means that its columns are left with.

    A large mean would cancel digits. Such a column is mostly set already, so it is centered.
    """
    from scipy import sparse

    center, scale, *_ = design.scaling
    offsets = center * scale
    centered = np.flatnonzero(np.abs(offsets) > 1)
    factors = np.where(np.abs(offsets) > 1, 0, scale)
    values = np.empty(X.nnz, dtype)
    for span in split_range(X.nnz, _ENTRIES):
        values[span] = factors.take(X.indices[span]) * X.data[span]
    index_type = np.int32 if max(X.nnz, *X.shape) < 2**31 else np.int64
    structure = X.indices.astype(index_type, copy=False), X.indptr.astype(index_type, copy=False)
    matrix = sparse.csr_array((values, *structure), X.shape)
    if len(centered):
        dense = ((X[:, centered].toarray() - center[centered]) * scale[centered]).astype(dtype)
        starts = np.arange(len(dense) + 1) * len(centered)
        matrix += sparse.csr_array((dense.ravel(), np.tile(centered, len(dense)), starts), X.shape)
        offsets[centered] = 0
    return matrix, offsets


class _StreamedProducts:
    """Reads X by rows for each product, from a cached copy if the source is slow and one fits."""

    def __init__(self, design: Design, runtime: Runtime, scaler: Scaler) -> None:
        self._design, self._runtime, self._scaler = design, runtime, scaler
        self._source = _cache_source(design, runtime)

    def multiply(self, B: Device) -> Device:
        coefficients = self._runtime.backend.xp.ascontiguousarray(B.T)
        parts = self._read(partial(score_blocks, self._scaler, coefficients), add, B.shape[1])
        row_indices, values = concatenate_scores(self._runtime.backend, parts)
        return self._sort_rows(row_indices, values.T)

    def multiply_transposed(self, A: Device) -> Device:
        rows = replace(self._design.distinct, residuals=A)
        sums = self._read(partial(multiply_residuals, self._scaler), iadd, A.shape[1], rows)
        return self._runtime.backend.xp.ascontiguousarray(sums.T)

    def squared_norms(self, factors: Host) -> Host:
        backend, scaler = self._runtime.backend, self._scaler
        scaler = scaler._replace(scale=scaler.scale * backend.to_device(factors))
        row_indices, norms = zip(
            *self._read(partial(_compute_block_norms, scaler), add, 0), strict=True
        )
        return backend.to_host(
            self._sort_rows(np.concatenate(row_indices), backend.xp.concatenate(norms))
        )

    def _read(self, task: Any, merge: Any, width: int, rows: Rows | None = None) -> Any:
        source = self._source
        length = compute_block_length(
            self._runtime, source, source.shape[1], width, is_for_gram=False
        )
        return source.reduce_rows(
            task,
            merge,
            rows or self._design.distinct,
            max(length, min(BLOCK_DEPTH * width, _MAX_BLOCK_ROWS)),
        )

    def _sort_rows(self, row_indices: Host, values: Device) -> Device:
        """Batches may come in any order."""
        return values.take(self._runtime.backend.to_device(np.argsort(row_indices)), axis=0)


def _cache_source(design: Design, runtime: Runtime) -> Source:
    """Return an in-memory copy of a source that is slow to read, or else the source itself."""
    source = design.source
    n, p = design.source.shape
    size = n * p * source.dtype.itemsize * min(_SPARSE_ENTRY_COST * source.density, 1)
    if source.in_memory or not runtime.memory.can_allocate(size):
        return source
    length = compute_block_length(runtime, source, p, is_for_gram=False)
    parts = source.reduce_rows(_copy_blocks, add, design.rows, length)
    order = np.argsort(np.concatenate([rows.index for _, rows in parts]))
    X = stack_rows([block.X for block in parts])
    del parts  # at most two copies exist at once
    return ArraySource(read_block(X, as_selector(order)))


def _copy_blocks(blocks: Iterable[RowBlock]) -> list[RowBlock]:
    return [RowBlock(to_host(X).copy(), rows) for X, rows in blocks]  # batches may reuse buffers


def multiply_residuals(scaler: Scaler, blocks: Iterable[RowBlock]) -> Device:
    parts = (scaler.backend.multiply(rows.residuals.T, scaler.apply(X)) for X, rows in blocks)
    return reduce(iadd, parts)


def _compute_block_norms(scaler: Scaler, blocks: Iterable[RowBlock]) -> list[tuple[Host, Device]]:
    return [(rows.index, scaler.backend.squared_norms(scaler.apply(X))) for X, rows in blocks]
