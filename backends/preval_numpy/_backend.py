"""Dispatch each kernel to Numba, BLAS or the sparse implementation.

Compiled kernels assume, without checking, that an array's last axis is contiguous. Arguments
therefore pass through ``_as_contiguous``, ``orient_row_major`` or ``as_row_major``, which copy only
if necessary.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import copy
from typing import Any

import numpy as np

from preval._utils.arrays import get_float_dtype, is_sparse
from preval._utils.types import Host
from preval.backend import (
    ArrayBackend,
    Backend,
    CompressedRows,
    Derivatives,
    GapSummary,
    LogisticModel,
    Summary,
    Targets,
)
from preval_numpy import (
    _blas,
    _blas_panels,
    _block_kernels,
    _missing_value_kernels,
    _ridge_kernels,
    _sigmoid_kernels,
    _softmax_kernels,
    _tiles,
)
from preval_numpy._blas_threads import limit_blas_threads
from preval_numpy._layout import allocate_aligned, as_row_major, orient_row_major
from preval_numpy._threads import MIN_WORK_PER_THREAD, ThreadPool, resolve_thread_count

_MAX_SMALL_PRODUCT_SIZE = 200_000  # multiplications that NumPy's BLAS runs single-threaded
_EXPONENTIAL_COST = 8  # of a logit in a loss kernel, in elements of a simple loop
_MAX_SMALL_GROUP_SIZE = 24  # larger groups are solved individually, by Cholesky factorization


class NumpyBackend(ArrayBackend):
    """The CPU backend. Its Numba kernels are single-threaded until it is activated.

    ``tiles=False`` leaves all linear algebra to BLAS and LAPACK, as on a CPU without AVX2.
    """

    xp = np
    keeps_sparse = True
    leaf_order = 416  # the factor and its inverse then fit in the L2 cache
    panel_rows = 512
    tiles = _tiles.IS_SUPPORTED
    _threads = ThreadPool()

    def __init__(self, tiles: bool = True) -> None:
        self.tiles = tiles and _tiles.IS_SUPPORTED

    def __getstate__(self) -> dict[str, Any]:
        """Exclude the thread pool: a Dask worker has its own threads."""
        return {name: value for name, value in vars(self).items() if name != "_threads"}

    @contextmanager
    def activate(self, X: Any, n_jobs: int | None) -> Iterator[Backend]:
        active = copy(self)
        active._threads = threads = ThreadPool(resolve_thread_count(n_jobs), controls_blas=True)
        with limit_blas_threads(threads.count), closing(threads):
            yield active

    def count_workers(self) -> int:
        return self._threads.blas_count

    def map_chunks(self, task: Callable[[int, int], Any], item_count: int) -> list[Any]:
        return self._threads.map_blas(task, item_count, MIN_WORK_PER_THREAD)

    def to_device(self, array: Any) -> Host:
        return array if type(array) is np.ndarray else np.asarray(super().to_device(array))

    def load(self, block: Any) -> Any:
        if is_sparse(block):
            return block.astype(get_float_dtype(block.dtype), copy=False)
        return super().load(block)

    def summarize(self, block: Any, weights: Host, keys: Host) -> Summary:
        if isinstance(block, np.ndarray):
            return super().summarize(block, weights, keys)
        from preval_numpy import _sparse

        return _sparse.summarize(block, weights, keys)

    def shifted_sums(
        self, block: Host, shift: Host, weights: Host, keys: Host
    ) -> tuple[Host, Host, Host]:
        (n, p), (row_major, transposed) = block.shape, orient_row_major(block)
        sum_kernel = _block_kernels.sum_by_columns if transposed else _block_kernels.sum_by_rows
        hashes, sums = np.zeros(n, np.uint64), np.zeros(n)
        inputs = row_major, *_as_contiguous(shift, weights, keys)

        def process_chunk(start: int, stop: int) -> Host:
            moments = np.zeros((4, p))
            sum_kernel(*inputs, moments, hashes, sums, start, stop)
            return moments

        return _sum_parts(self._threads.map(process_chunk, n, p)), hashes, sums

    def summarize_gaps(self, block: Host, weights: Host, labels: Host, k: int) -> GapSummary:
        (n, p), (row_major, transposed) = block.shape, orient_row_major(block)
        inputs = row_major, *_as_contiguous(weights, labels)

        def allocate_summary() -> GapSummary:
            return GapSummary(np.zeros(p), np.zeros((k, p)))

        def summarize_rows(start: int, stop: int) -> GapSummary:
            _missing_value_kernels.sum_by_rows(
                *inputs, *(summary := allocate_summary()), start, stop
            )
            return summary

        def summarize_columns(start: int, stop: int) -> None:
            _missing_value_kernels.sum_by_columns(
                *inputs, *shared, np.empty(n, np.intp), start, stop
            )

        if transposed:
            shared = allocate_summary()
            self._threads.map(summarize_columns, p, n)
            return shared
        return GapSummary(
            *map(_sum_parts, zip(*self._threads.map(summarize_rows, n, p), strict=True))
        )

    def fill_gaps(self, block: Host, fill_values: Host, indicator_columns: Host) -> Host:
        (n, p), (row_major, transposed) = block.shape, orient_row_major(block)
        out = np.empty((n, p + len(indicator_columns)), block.dtype, "F" if transposed else "C")
        arguments = (
            row_major,
            *_as_contiguous(fill_values),
            transposed,
            out.T if transposed else out,
        )
        self._run_parallel(_missing_value_kernels.impute, arguments, *row_major.shape)
        out[:, p:] = np.isnan(block[:, indicator_columns])
        return out

    def standardize(
        self, block: Any, center: Host, scale: Host, row_scale: Host, dtype: np.dtype[Any]
    ) -> Any:
        if not isinstance(block, np.ndarray):
            from preval_numpy import _sparse

            return _sparse.standardize(block, center, scale, np.ascontiguousarray(row_scale), dtype)
        row_major, transposed = orient_row_major(block)
        Z = allocate_aligned(row_major.shape, dtype)
        arguments = row_major, *_as_contiguous(center, scale, row_scale), transposed, Z
        self._run_parallel(_block_kernels.standardize, arguments, *row_major.shape)
        return Z.T if transposed else Z

    def add_gram(self, gram: Host, Z: Any, weight: float = 1.0) -> None:
        out = as_row_major(gram)
        if not isinstance(Z, np.ndarray):
            Z.add_gram(out, float(weight), self._threads)
        elif self._prefers_tiles(Z, Z.T, upper=True):
            _tiles.add_product(Z, Z.T, out, self._threads, float(weight), upper=True)
        else:
            _blas_panels.add_gram(out, Z, float(weight), self._threads)
        _write_back(gram, out)

    def multiply(self, A: Host, B: Any) -> Host:
        if not isinstance(B, np.ndarray):
            return np.ascontiguousarray(B.T.multiply(A.T, self._threads).T)
        if A.size * B.shape[1] <= _MAX_SMALL_PRODUCT_SIZE:
            return np.ascontiguousarray(A @ B)
        if not self._prefers_tiles(A, B):
            return _blas_panels.multiply(A, B, self._threads)
        # np.zeros maps pages that fault once when the kernel reads them, and again when it writes.
        product = np.full((len(A), B.shape[1]), 0, A.dtype)
        _tiles.add_product(A, B, product, self._threads)
        return product

    def multiply_compressed(self, A: CompressedRows, B: Host) -> Host:
        starts, indices, values = _as_contiguous(*A)
        if self.tiles:
            return _tiles.multiply_compressed(
                starts, indices, values, as_row_major(B), self._threads
            )
        from scipy.sparse import csr_array

        return np.asarray(csr_array((values, indices, starts), (len(starts) - 1, len(B))) @ B)

    def class_sums(self, Z: Any, labels: Host, weights: Host, k: int) -> Host:
        if not isinstance(Z, np.ndarray) or Z.strides[1] != Z.itemsize:
            return np.asarray(super().class_sums(Z, labels, weights, k))
        arguments = Z, *_as_contiguous(labels, weights)

        def process_chunk(start: int, stop: int) -> Host:
            sums = np.zeros((k, Z.shape[1]), Z.dtype)
            _ridge_kernels.add_class_sums(*arguments, sums, start, stop)
            return sums

        return np.asarray(_sum_parts(self._threads.map(process_chunk, *Z.shape)))

    def multiply_triangular(self, B: Any, U: Host, transpose: bool = False) -> Any:
        if not isinstance(B, np.ndarray):
            return B.multiply(U.T if transpose else U, self._threads, triangular=not transpose)
        if B.size * len(U) <= _MAX_SMALL_PRODUCT_SIZE:
            B[...] = B @ (U.T if transpose else U)
            return B
        if self._prefers_tiles(B, U):
            return super().multiply_triangular(B, U, transpose)
        if self._prefers_tiles(U, B.T):
            B.T[...] = self.multiply(U if transpose else U.T, B.T)
        else:
            _blas_panels.multiply_triangular(B, U, transpose, self._threads)
        return B

    def shifted_triangle(self, gram: Host, shift: float) -> Host:
        triangle = np.empty(gram.shape, gram.dtype)
        arguments = as_row_major(gram), float(shift), triangle
        self._run_parallel(_ridge_kernels.copy_triangle, arguments, *gram.shape)
        return triangle

    def invert_leaf(self, M: Host) -> bool:
        return _tiles.invert_cholesky(M) if self.tiles else _blas.invert_cholesky(M)

    def squared_norms(self, A: Any) -> Host:
        if not isinstance(A, np.ndarray):
            return np.asarray(A.compute_squared_norms())
        norms = np.zeros(len(A))
        self._run_parallel(
            _ridge_kernels.add_squared_norms, (*orient_row_major(A), norms), *A.shape
        )
        return norms

    def loo_scores(
        self, values: Host, gain: Host, label_gain: Host, labels: Host, prior: Host
    ) -> Host:
        values = np.ascontiguousarray(values)
        arguments = values, *_as_contiguous(gain, label_gain, labels, prior)
        self._run_parallel(_ridge_kernels.compute_loo_scores, arguments, *values.T.shape)
        return values

    def solve_groups(
        self, V: Host, u: Host, group_rows: Host, rhs: Host, diagonal: float, sign: float
    ) -> None:
        group_count, group_size = group_rows.shape
        if group_size > max(_MAX_SMALL_GROUP_SIZE, V.shape[1]):
            return super().solve_groups(V, u, group_rows, rhs, diagonal, sign)
        if group_size > _MAX_SMALL_GROUP_SIZE:
            for rows in group_rows:
                system = np.zeros((group_size, group_size), V.dtype)
                self.add_gram(system, V[rows], sign)
                self.add_gram(system, u[rows, None].astype(V.dtype), -1.0)
                U = self.inverse_factor(system, diagonal)
                if U is None:  # not numerically positive definite; the base class uses float64
                    super().solve_groups(V, u, rows[None], rhs, diagonal, sign)
                else:
                    intermediate = self.multiply_triangular(rhs.take(rows, axis=1), U)
                    rhs[:, rows] = self.multiply_triangular(intermediate, U, transpose=True)
            return None
        arguments = *_as_contiguous(V, u, group_rows), rhs, float(diagonal), float(sign)

        def process_chunk(start: int, stop: int) -> None:
            scratch = np.empty((group_size * (group_size + len(rhs)), min(stop - start, 32)))
            _ridge_kernels.solve_groups(*arguments, scratch, start, stop)

        self._threads.map(
            process_chunk, group_count, group_size * group_size * (V.shape[1] + 8 * len(rhs))
        )
        return None

    def softmax_residuals(self, logits: Host, targets: Targets) -> float:
        (k, n), out = logits.shape, as_row_major(logits)
        arguments = out, np.zeros(k), *_unpack_targets(targets)

        def process_chunk(start: int, stop: int) -> Any:
            return _softmax_kernels.compute_residuals(
                *arguments, _softmax_kernels.allocate_scratch(logits), start, stop
            )

        loss = float(sum(self._threads.map(process_chunk, n, _EXPONENTIAL_COST * k)))
        _write_back(logits, out)
        return loss

    def calibration_derivatives(
        self, scores: Host, scale: float, intercepts: Host, targets: Targets
    ) -> Derivatives:
        k, n = scores.shape
        scaled_proba = np.empty((k, n), scores.dtype)
        arguments = (
            as_row_major(scores),
            float(scale),
            *_as_contiguous(intercepts),
            *_unpack_targets(targets),
            scaled_proba,
        )

        def process_chunk(start: int, stop: int) -> tuple[float, Host]:
            sums = np.zeros((4, k))
            loss = _softmax_kernels.compute_derivatives(
                *arguments, sums, _softmax_kernels.allocate_scratch(scores), start, stop
            )
            return loss, sums

        losses, sums = zip(*self._threads.map(process_chunk, n, _EXPONENTIAL_COST * k), strict=True)
        proba_gram = np.zeros((k, k), scores.dtype)
        self.add_gram(proba_gram, scaled_proba)
        return self.assemble(sum(losses), _sum_parts(sums), proba_gram)

    def sigmoid_residuals(self, logits: Host, indicators: Host, weights: Host) -> Host:
        out, losses = as_row_major(logits), np.empty(len(logits))
        arguments = out, as_row_major(indicators), *_as_contiguous(weights), losses
        self._run_parallel(
            _sigmoid_kernels.compute_residuals,
            arguments,
            len(out),
            _EXPONENTIAL_COST * out.shape[1],
        )
        _write_back(logits, out)
        return losses

    def sigmoid_derivatives(
        self, scores: Host, indicators: Host, weights: Host, target_indices: Host, parameters: Host
    ) -> Host:
        sums = np.zeros((len(target_indices), 6))
        arguments = (
            as_row_major(scores),
            as_row_major(indicators),
            *_as_contiguous(weights, target_indices, parameters),
            sums,
        )
        self._run_parallel(
            _sigmoid_kernels.compute_derivatives,
            arguments,
            len(target_indices),
            _EXPONENTIAL_COST * scores.shape[1],
        )
        return sums

    def add_logistic_gradient(
        self, gradient: Host, model: LogisticModel, block: Any, row_indices: Host, targets: Targets
    ) -> float:
        if not isinstance(block, np.ndarray):
            from preval_numpy import _sparse

            return _sparse.add_logistic_gradient(self, gradient, model, block[row_indices], targets)
        if not (self.tiles and gradient.size <= _tiles.MAX_COEFFICIENT_COUNT):
            return float(
                super().add_logistic_gradient(gradient, model, block, row_indices, targets)
            )
        vectors = *_as_contiguous(row_indices, model.center, model.scale), *_unpack_targets(targets)
        return _tiles.add_logistic_gradient(
            gradient, model.coefficients, as_row_major(block), vectors, self._threads
        )

    def _prefers_tiles(self, A: Host, B: Host, upper: bool = False) -> bool:
        return self.tiles and _tiles.is_faster_than_blas(A, B, upper)

    def _run_parallel(
        self, kernel: Any, arguments: tuple[Any, ...], item_count: int, item_cost: int
    ) -> None:
        self._threads.map(
            lambda start, stop: kernel(*arguments, start, stop), item_count, item_cost
        )


def _as_contiguous(*arrays: Host) -> list[Host]:
    return [np.ascontiguousarray(array) for array in arrays]


def _write_back(matrix: Host, result: Host) -> None:
    """Copy ``result`` into ``matrix`` if ``as_row_major(matrix)`` made a copy."""
    if result is not matrix:
        matrix[...] = result


def _sum_parts(parts: Any) -> Any:
    return sum(parts[1:], parts[0])


def _unpack_targets(targets: Targets) -> tuple[Any, ...]:
    return *_as_contiguous(*targets), 1.0 - float(targets.floor.sum())
