"""Sparse blocks with implicit centering."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from preval._utils.arrays import split_range
from preval._utils.types import Host
from preval.backend import Backend, LogisticModel, Summary, Targets
from preval_numpy import _blas_panels
from preval_numpy._jit import cast_like, kernel, slice_row, slice_vector
from preval_numpy._math import hash_entry
from preval_numpy._threads import ThreadPool

_MAX_SPARSE_DENSITY = 0.08  # BLAS is faster for a column with a higher density
_DENSE_CHUNK_COLUMNS = 512


@dataclass(frozen=True)
class CenteredSparse:
    """The matrix ``entries − outer(left, right)``."""

    entries: Any
    left: Host
    right: Host
    dtype: np.dtype[Any]

    @cached_property
    def T(self) -> "CenteredSparse":
        return CenteredSparse(self.entries.T, self.right, self.left, self.dtype)

    @cached_property
    def _csr_arrays(self) -> tuple[Host, Host, Host]:
        """The CSR arrays, cached because refinement multiplies by the same block many times."""
        rows, columns, order = self.entries.row, self.entries.col, None
        if (rows[1:] < rows[:-1]).any():  # tocsr() would also sort the columns of each row
            order = np.argsort(rows.astype(np.min_scalar_type(len(self.left))), kind="stable")
        starts = np.append(0, np.bincount(rows, minlength=len(self.left)).cumsum())
        columns, values = (
            A if order is None else A.take(order) for A in (columns, self.entries.data)
        )
        return starts, np.ascontiguousarray(columns, np.int32), values

    def compute_squared_norms(self) -> Host:
        entries = self.entries
        squares = self.left * (self.left * (self.right**2).sum() - 2 * (entries @ self.right))
        squares += np.bincount(entries.row, entries.data**2, len(squares))
        return np.asarray(squares.clip(0))

    def add_gram(self, gram: Host, weight: float, threads: ThreadPool) -> None:
        csc = self.entries.tocsc()
        order = len(gram)
        is_dense = np.diff(csc.indptr) > _MAX_SPARSE_DENSITY * order
        dense_columns = np.flatnonzero(is_dense)
        for chunk in split_range(len(dense_columns), _DENSE_CHUNK_COLUMNS):
            columns = dense_columns[chunk]
            dense = csc[:, columns].toarray(order="C")
            dense -= np.outer(self.left, self.right[columns])
            _blas_panels.add_gram(gram, dense.astype(gram.dtype), weight, threads)
        csc, right = csc[:, ~is_dense], self.right[~is_dense]
        csc.sort_indices()
        # (A − l·rᵀ)(A − l·rᵀ)ᵀ = A·Aᵀ + l·tᵀ + t·lᵀ
        t = (right * right).sum() / 2 * self.left - csc @ right
        arguments = (
            *_get_compressed_arrays(csc.tocsr()),
            *_get_compressed_arrays(csc),
            self.left,
            t,
            weight,
            gram,
        )
        threads.map(
            lambda start, stop: _add_gram(*arguments, np.zeros(order), start, stop),
            (order + 1) // 2,
            order + csc.nnz // order * 8,
        )

    def multiply(self, B: Host, threads: ThreadPool, triangular: bool = False) -> Host:
        """Return ``self @ B``. A ``triangular`` B is zero below its diagonal."""
        B = np.ascontiguousarray(B)
        out = np.empty((len(self.left), B.shape[1]), B.dtype)
        offset = _blas_panels.multiply(self.right[None].astype(B.dtype), B, threads)[0]
        arguments = *self._csr_arrays, self.left, offset, B, triangular, out
        threads.map(
            lambda start, stop: _multiply(*arguments, start, stop),
            len(out),
            B.shape[1] * (1 + self.entries.nnz // len(out)),
        )
        return out


def summarize(block: Any, weights: Host, keys: Host) -> Summary:
    entries, (n, p), total_weight = block.tocoo(), block.shape, weights.sum()
    arrays = [np.ascontiguousarray(A) for A in (entries.row, entries.col, entries.data, weights)]
    stored, hashes, sums = np.zeros((p, 3)), np.zeros(n, np.uint64), np.zeros(n)
    _sum_entries(*arrays, np.ascontiguousarray(keys), stored, hashes, sums)
    mean, power_sums = stored[:, 0] / (total_weight or 1.0), np.zeros((p, 4))
    _sum_powers(*arrays, mean, power_sums)
    # Count the entries: rounding in the total weight would give a constant column a variance.
    zero_powers = (total_weight - stored[:, 1]) * (stored[:, 2] < np.count_nonzero(weights))
    moments = power_sums.T.copy()
    for moment in moments:
        zero_powers *= -mean
        moment += zero_powers
    # Summary.about corrects the mean's rounding error, so a constant column's mean is exact.
    return Summary.about(mean, total_weight, moments, hashes, sums)


def standardize(
    block: Any, center: Host, scale: Host, row_scale: Host, dtype: np.dtype[Any]
) -> CenteredSparse:
    entries = block.tocoo()
    rows, columns, offset = entries.row, entries.col, center * scale
    # Implicit centering suffers cancellation if the mean is large. Such columns are mostly dense.
    is_explicit = np.abs(offset) > 1
    if is_explicit.any():
        is_explicit &= 2 * np.bincount(columns, None, len(center)) > len(row_scale)
    keep = ~is_explicit[columns] if is_explicit.any() else slice(None)
    rows, columns = rows[keep], columns[keep]
    values = entries.data[keep] * scale.take(columns) * row_scale.take(rows)
    if is_explicit.any():
        explicit_columns = np.flatnonzero(is_explicit)
        dense = (
            (block[:, explicit_columns].toarray() - center[explicit_columns])
            * scale[explicit_columns]
            * row_scale[:, None]
        )
        values = np.concatenate([values, dense.ravel()])
        rows = np.concatenate([rows, np.repeat(np.arange(len(dense)), len(explicit_columns))])
        columns = np.concatenate([columns, np.tile(explicit_columns, len(dense))])
    scaled = sparse.coo_array((values, (rows, columns)), block.shape)
    return CenteredSparse(scaled, row_scale, np.where(is_explicit, 0.0, offset), dtype)


def add_logistic_gradient(
    backend: Backend, gradient: Host, model: LogisticModel, block: Any, targets: Targets
) -> float:
    """Scale the coefficients instead of the block, in float64 to tolerate cancellation."""
    center, scale, coefficients = model
    scaled_coefficients = coefficients[:, :-1] * scale
    logits = block @ scaled_coefficients.T + (
        coefficients[:, -1] - (scaled_coefficients * center).sum(axis=1)
    )
    residuals = np.ascontiguousarray(logits.T, gradient.dtype)
    loss = float(backend.softmax_residuals(residuals, targets))
    row_residuals = np.ascontiguousarray(residuals.T, np.float64)
    sums = row_residuals.sum(axis=0)
    gradient[:, :-1] += ((block.T @ row_residuals).T - np.outer(sums, center)) * scale
    gradient[:, -1] += sums
    return loss


def _get_compressed_arrays(matrix: Any) -> tuple[Host, Host, Host]:
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data


@kernel
def _add_gram(
    row_starts: Host,
    columns: Host,
    row_values: Host,
    column_starts: Host,
    rows: Host,
    column_values: Host,
    left: Host,
    t: Host,
    weight: float,
    gram: Host,
    products: Host,
    start: int,
    stop: int,
) -> None:
    """Alternate between long and short rows of the triangle, to balance the threads' work."""
    order = len(left)
    for step in range(2 * start, min(2 * stop, order)):
        i = order - 1 - step // 2 if step % 2 else step // 2
        for entry in range(row_starts[i], row_starts[i + 1]):
            value, other = row_values[entry], column_starts[columns[entry] + 1] - 1
            while rows[other] > i:
                products[rows[other]] += value * column_values[other]
                other -= 1
            products[i] += value * value
        size = order - i
        target, sums = slice_row(gram, i, i, size), slice_vector(products, i, size)
        left_slice, t_slice = slice_vector(left, i, size), slice_vector(t, i, size)
        for j in range(size):
            target[j] += weight * (
                sums[j] + left_slice[0] * t_slice[j] + t_slice[0] * left_slice[j]
            )
            sums[j] = 0


@kernel
def _multiply(
    row_starts: Host,
    columns: Host,
    values: Host,
    left: Host,
    offset: Host,
    B: Host,
    triangular: bool,
    out: Host,
    start: int,
    stop: int,
) -> None:
    width = B.shape[1]
    for i in range(start, stop):
        target = slice_row(out, i, 0, width)
        for j in range(width):
            target[j] = -left[i] * offset[j]
        for entry in range(row_starts[i], row_starts[i + 1]):
            first = columns[entry] if triangular else 0
            size, value = width - first, cast_like(B, values[entry])
            source = slice_row(B, columns[entry], first, size)
            target = slice_row(out, i, first, size)
            for j in range(size):
                target[j] += value * source[j]


@kernel
def _sum_entries(
    rows: Host,
    columns: Host,
    values: Host,
    weights: Host,
    keys: Host,
    stored: Host,
    hashes: Host,
    sums: Host,
) -> None:
    """Add to ``stored`` each column's weighted sum, weight, and positive-weight entry count."""
    for entry in range(len(values)):
        i, j, value = rows[entry], columns[entry], np.float64(values[entry])
        stored[j, 0] += weights[i] * value
        stored[j, 1] += weights[i]
        stored[j, 2] += weights[i] > 0
        hashes[i] += hash_entry(value, keys[j])
        sums[i] += value


@kernel
def _sum_powers(
    rows: Host, columns: Host, values: Host, weights: Host, mean: Host, sums: Host
) -> None:
    for entry in range(len(values)):
        j, power = columns[entry], weights[rows[entry]]
        deviation = values[entry] - mean[j]
        for order in range(4):
            power *= deviation
            sums[j, order] += power
