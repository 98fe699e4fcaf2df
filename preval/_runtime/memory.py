"""Estimate the memory of a fit before allocating it.

Each solver reports the bytes of its own matrices. All other allocations are counted here.
"""

from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from preval._runtime.host_memory import get_available_host_bytes
from preval.backend import Backend

READ_CHUNK_BYTES = 32 << 20  # large enough to amortize the latency of a read from a store
_ROW_BYTES = 128  # labels, weights, hashes, orderings and their temporaries
_COLUMN_BYTES = 96  # moments, scaling and their temporaries
_CLASS_PAIR_BYTES = 300  # the matrices of calibration and class mixing
_SCORE_COPIES = 4  # scores, two-fold scores, logits and probabilities
_REFINEMENT_SCORE_COPIES = 7  # also the logistic model's logits, and blended logits
_OPTIMIZER_COPIES = 100  # of the coefficients: up to four models with L-BFGS histories
_MIN_CG_BYTES = 700  # per row and per column
_MAX_CG_ENTRIES = 10**11  # conjugate gradients on more entries would take days
_BLOCK_COPIES = 12  # a block as read, converted and scaled, in float64, and its products
_READ_CHUNK_COPIES = 8  # a chunk as read, decompressed and converted
_GRAM_ENTRY_BYTES = 24  # per entry of a float64 Gram matrix and two factors
_MIN_BLOCK_ENTRIES = 1 << 14  # Python overhead dominates smaller blocks
_GRAM_BLOCK_LENGTH = 512  # amortizes BLAS's memory traffic on the Gram matrix
# Smaller allocations are not checked: querying the available memory would slow small fits by 10%,
# and Numba alone uses more than this.
_MIN_CHECKED_BYTES = 160 << 20

# The fraction of the unused ``max_memory``, or else of the free memory, that a row cache may use.
_MAX_MEMORY_FRACTION, _FREE_MEMORY_FRACTION = 0.75, 0.25


class MemoryEstimate(NamedTuple):
    """The dimensions that determine the memory of a fit."""

    rows: int
    feature_count: int
    class_count: int
    itemsize: int
    solver_bytes: float
    score_copies: int = _SCORE_COPIES

    def with_refinement(self) -> "MemoryEstimate":
        optimizer_bytes = (
            _OPTIMIZER_COPIES * self.class_count * (self.feature_count + 1) * self.itemsize
        )
        return self._replace(
            solver_bytes=self.solver_bytes + optimizer_bytes, score_copies=_REFINEMENT_SCORE_COPIES
        )

    @property
    def score_bytes(self) -> int:
        """The bytes per row whose scores are stored."""
        return self.score_copies * self.class_count * self.itemsize


def limit_block_bytes(backend: Backend, max_memory: float | None) -> Backend:
    """Return the backend with ``block_bytes`` limited so that blocks use ≤ ``max_memory`` / 8."""
    if max_memory is None:
        return backend
    backend = copy(backend)
    max_entries = int(max(max_memory / 400, _MIN_BLOCK_ENTRIES))
    backend.block_bytes = min(backend.block_bytes, 4 * max_entries)
    return backend


class Memory:
    """The memory budget of one fit."""

    def __init__(self, backend: Backend, max_memory: float | None, needs_gram: bool) -> None:
        self._backend, self._max_memory, self._needs_gram = backend, max_memory, needs_gram
        self.block_entries, self.read_chunk_bytes = backend.block_bytes // 4, READ_CHUNK_BYTES
        self._reserved_bytes = 0.0
        if max_memory is not None:  # read chunks and their copies use max_memory / 8
            self.read_chunk_bytes = int(
                min(READ_CHUNK_BYTES, max(max_memory / 64, 4 * _MIN_BLOCK_ENTRIES))
            )

    def compute_block_length(self, width: float, gram_order: int = 0) -> int:
        """Return the number of vectors of ``width`` entries in a block.

        ``gram_order`` is the order of the Gram matrix that the blocks are accumulated into, if any.
        """
        min_length = min(_GRAM_BLOCK_LENGTH, gram_order // 4)
        return int(max(self.block_entries / max(width, 1), min_length, 1))

    def allows_parallel_blocks(self, gram_order: int) -> bool:
        """Each worker has its own Gram matrix. No estimate counts those, so they must be small."""
        return self._max_memory is None and gram_order**2 <= self.block_entries

    def count_scorable_rows(self, estimate: MemoryEstimate) -> int:
        """Return the number of rows whose scores fit in the budget. It may be negative."""
        n, p, k, itemsize, *_ = estimate
        base_bytes = self._estimate_base_bytes(estimate)
        approximate_bytes = min(base_bytes, 200 * n * p) + n * estimate.score_bytes
        if self._max_memory is None and approximate_bytes < _MIN_CHECKED_BYTES:
            return n
        # The probabilities are finally transferred to the host, which may copy them.
        max_host_rows = (self._host_bytes - n * _ROW_BYTES) // (2 * k * itemsize)
        max_rows = (self._available_bytes - base_bytes) // estimate.score_bytes
        return int(min(max_rows, max_host_rows, n))

    def reserve_device_bytes(self, byte_count: float, gram_order: int) -> bool:
        """Reserve ``byte_count`` if it fits, with the Gram matrices, in half of the free memory."""
        if self._backend.xp is np:
            return False
        if self._max_memory is not None and byte_count > _FREE_MEMORY_FRACTION * self._max_memory:
            return False
        free_bytes = min(self._backend.free_memory() or 0, self._available_bytes)
        fits = byte_count + _GRAM_ENTRY_BYTES * gram_order**2 <= free_bytes / 2
        self._reserved_bytes += byte_count * fits
        return fits

    def require_minimum(self, n: int, p: int, density: float) -> None:
        """Raise MemoryError if X's shape cannot be fitted even with two classes in float32."""
        gram_estimate = MemoryEstimate(n, p, 2, 4, 8 * min(n, p) ** 2)
        if self._needs_gram or self.count_scorable_rows(gram_estimate) > 0:
            self.require(gram_estimate)
        elif n * p * density > _MAX_CG_ENTRIES:
            raise MemoryError(
                f"X, with {n:,} rows by {p:,} features, is too large. Its Gram matrix needs "
                f"{_format_bytes(gram_estimate.solver_bytes)}, but "
                f"{_format_bytes(self._available_bytes)} are available, and solver='cg' accepts at "
                f"most {_MAX_CG_ENTRIES:,} entries. Use fewer rows or fewer features."
            )
        else:
            cg_bytes = min(_MIN_CG_BYTES * (n + p), gram_estimate.solver_bytes)
            self.require(gram_estimate._replace(solver_bytes=cg_bytes))

    def require(self, estimate: MemoryEstimate, min_scored_count: float = 1) -> int:
        """Return ``count_scorable_rows``, or raise MemoryError if below ``min_scored_count``."""
        (n, p, *_), scorable_count = estimate, self.count_scorable_rows(estimate)
        min_scored_count = min(min_scored_count, n)
        if scorable_count >= min_scored_count:
            return scorable_count
        required_bytes = (
            self._estimate_base_bytes(estimate) + min_scored_count * estimate.score_bytes
        )
        available_bytes = (
            self._available_bytes
            if required_bytes > self._available_bytes
            else self._min_available_bytes
        )
        raise MemoryError(
            f"Fitting {n:,} rows by {p:,} features needs {_format_bytes(required_bytes)} of "
            f"working memory, but {_format_bytes(available_bytes)} are available. The solver needs "
            f"{estimate.solver_bytes / 1e9:.3g} GB of that, and the rest is mostly scores. Use "
            + ("solver='auto' with PreVal, " if self._needs_gram else "")
            + "fewer rows, fewer features or fewer classes, "
            + ("or raise max_memory." if self._max_memory else "or a machine with more memory.")
        )

    def can_allocate(self, byte_count: float) -> bool:
        """Return whether ``byte_count`` can be allocated before the fit's memory is estimated."""
        return byte_count <= self.get_auxiliary_bytes()

    def get_auxiliary_bytes(self) -> float:
        """Return the bytes available for allocations that ``MemoryEstimate`` does not cover."""
        return _FREE_MEMORY_FRACTION * self._min_available_bytes

    def require_bytes(self, byte_count: float, description: str) -> None:
        if self._max_memory is None and byte_count < _MIN_CHECKED_BYTES:
            return
        if byte_count > self._min_available_bytes / 2:
            raise MemoryError(
                f"A copy of {description} needs {_format_bytes(byte_count)}, which is over half of "
                f"the {_format_bytes(self._min_available_bytes)} that are available. Select fewer, "
                "or raise max_memory or the system's memory limit."
            )

    def get_unused_bytes(self, estimate: MemoryEstimate) -> float:
        """Return the bytes that remain if the scores of all rows are stored."""
        used_bytes = self._estimate_base_bytes(estimate) + estimate.rows * estimate.score_bytes
        return max(self._available_bytes - used_bytes, 0)

    def limit_copy_bytes(
        self, estimate: MemoryEstimate, scored_count: int, requested_bytes: float
    ) -> float:
        """Return how much of ``requested_bytes`` a row cache may use."""
        if self._max_memory is None and requested_bytes < _MIN_CHECKED_BYTES:
            return requested_bytes
        unused_bytes = self._available_bytes - self._estimate_base_bytes(estimate)
        unused_bytes -= scored_count * estimate.score_bytes
        fraction = _MAX_MEMORY_FRACTION if self._max_memory else _FREE_MEMORY_FRACTION
        max_bytes = min(unused_bytes, self._host_bytes) * fraction
        min_bytes = _READ_CHUNK_COPIES / 2 * self.read_chunk_bytes
        return min(max(max_bytes, min_bytes), requested_bytes)

    @property
    def _available_bytes(self) -> float:
        """The unreserved bytes on the backend's device."""
        return self._initial_bytes - self._reserved_bytes

    @cached_property
    def _initial_bytes(self) -> float:
        device_bytes = None if self._max_memory is not None else self._backend.free_memory()
        return self._host_bytes if device_bytes is None else device_bytes

    @cached_property
    def _host_bytes(self) -> float:
        return get_available_host_bytes() if self._max_memory is None else self._max_memory

    @property
    def _min_available_bytes(self) -> float:
        return min(self._available_bytes, self._host_bytes)

    def _estimate_base_bytes(self, estimate: MemoryEstimate) -> float:
        n, p, k, itemsize, solver_bytes, _ = estimate
        gram_order = min(n, p)
        block_bytes = min(_BLOCK_COPIES * 4 * self.block_entries, 24 * n * p)
        block_bytes += 3 * min(_GRAM_BLOCK_LENGTH, gram_order // 4) * gram_order * itemsize
        chunk_bytes = _READ_CHUNK_COPIES * min(self.read_chunk_bytes, n * p)
        model_bytes = p * (_COLUMN_BYTES + k * (8 + 2 * itemsize)) + _CLASS_PAIR_BYTES * k * k
        return solver_bytes + n * _ROW_BYTES + block_bytes + chunk_bytes + model_bytes


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count:,.0f} bytes ({byte_count / 1e9:.3g} GB)"
