"""The n × n Gram matrix K = ZZᵀ of the distinct rows.

Let u be the unit vector along √w. With M = K + a·uuᵀ + λI, I − H = λN, where
N = M⁻¹ − uuᵀ/(a + λ). Held-out residuals come from N directly, with no 1 − h to cancel.
"""

from collections.abc import Iterable
from functools import partial
from operator import add, or_
from typing import Any, NamedTuple

import numpy as np

from preval._problem.design import Design
from preval._problem.scaling import Scaler
from preval._problem.shared_gram import SharedGram
from preval._ridge.factor import Factor, Penalty, ResidualFreedom, factorize
from preval._runtime.runtime import Runtime
from preval._sources.blocks import ColumnBlock
from preval._sources.sizing import compute_block_length, is_one_block
from preval._utils.types import Device, Host
from preval.backend import Backend


class RowFactor(NamedTuple):
    factor: Factor
    """Of M."""
    padding: float
    """1/(a + λ)."""
    diagonal: Host
    """N's diagonal: one less each row's leverage, over λ."""
    residual_freedom: ResidualFreedom


class _ScaledBlock(NamedTuple):
    Z: Device
    X: Any
    columns: slice


class RowGram:
    def __init__(self, design: Design, runtime: Runtime, dtype: np.dtype[Any]) -> None:
        backend, source, rows = runtime.backend, design.source, design.distinct
        self._design, self._runtime = design, runtime
        self.scaler = Scaler.from_scaling(design.scaling, backend, dtype)
        self.root_weights = backend.to_device(np.sqrt(rows.weights))
        self._u_squared = rows.weights * design.inverse_weight

        shared = design.shared
        self._shared = shared = shared if shared and shared.products[0].dtype == dtype else None
        self._cached_blocks = None
        if shared is None and is_one_block(
            runtime, source
        ):  # keep Z, which the coefficients need again
            task = partial(_apply_scaling, self.scaler, self.root_weights, list)
            self._cached_blocks = source.reduce_columns(task, add, rows.index, source.shape[1])
        if shared is not None:
            self.matrix, self._rescaled_matrix = shared.extract_matrices(backend, rows)
        else:
            task = partial(
                _compute_grams, self.scaler, self.root_weights, design.scaling.penalty_factors
            )
            self.matrix, self._rescaled_matrix = self._reduce("Gram matrix", task, _add_grams)
        # Centering leaves K singular along u. Adding a·uuᵀ changes no result.
        diagonal = backend.to_host(self.matrix.diagonal()).astype(float)
        self._padding_size = float(diagonal.mean())
        self._diagonals = [diagonal + self._padding_size * self._u_squared]
        u = backend.to_device(np.sqrt(self._u_squared).astype(dtype))
        backend.add_gram(self.matrix, u[:, None], self._padding_size)
        if self._rescaled_matrix is not None:
            self._rescaled_matrix += self.matrix
            self._diagonals.append(backend.to_host(self._rescaled_matrix.diagonal()).astype(float))

    def to_shared(self) -> SharedGram:
        """The term a·uuᵀ stays. It is equal for all pairs of rows, so centering removes it."""
        design, xp = self._design, self._runtime.backend.xp
        factors = (1 / self.root_weights).astype(self.matrix.dtype)

        def remove_weights(upper: Device) -> Device:
            return (upper + xp.triu(upper, 1).T) * factors * factors[:, None]

        increment = (
            None
            if self._rescaled_matrix is None
            else remove_weights(self._rescaled_matrix - self.matrix)
        )
        scaling = design.scaling._replace(unit=design.scaling.unit / design.mean_weight)
        positions = design.duplicates.expand(np.arange(len(design.distinct)))
        Z = self._cached_blocks[0].Z if self._cached_blocks else None
        root_weights = np.sqrt(design.distinct.weights)
        return SharedGram(
            scaling, positions, (remove_weights(self.matrix), increment), Z, root_weights
        )

    def factorize(self, penalty: Penalty) -> RowFactor | None:
        backend = self._runtime.backend
        matrix = self._rescaled_matrix if penalty.uses_penalty_factors else self.matrix
        factor = factorize(
            backend, matrix, penalty.size, self._diagonals[penalty.uses_penalty_factors]
        )
        if factor is None:
            return None
        padding = 1 / (self._padding_size + penalty.size)
        freedom = factor.compute_residual_freedom(backend, penalty, 0, 1, penalty.size * padding)
        return RowFactor(factor, padding, factor.diagonal - self._u_squared * padding, freedom)

    def compute_coefficients(self, dual: Device, penalty: Penalty) -> Device:
        """Turn (k, n) dual coefficients into (k, p) ones. This reads X."""
        backend = self._runtime.backend
        if self._shared is not None and self._shared.Z is not None:
            coefficients = self._shared.compute_coefficients(backend, self._design.distinct, dual)
            coefficients *= self.scaler.scale > 0  # such a column is constant in these rows
        else:
            task = partial(_multiply_blocks, backend, dual)
            parts = self._reduce("coefficients", task, or_, dual.shape[0])
            coefficients = backend.xp.concatenate(
                [parts[indices] for indices in sorted(parts)], axis=1
            )
        if penalty.uses_penalty_factors:
            coefficients /= backend.to_device(penalty.get_factors(self._design.scaling))
        return coefficients

    def _reduce(self, stage: str, task: Any, merge: Any, extra: int = 0) -> Any:
        """Run a task on the column blocks of Z. It makes ``extra`` entries for each column."""
        runtime, source, index = self._runtime, self._design.source, self._design.distinct.index
        if self._cached_blocks is not None:
            with runtime.progress.report_stage(stage):
                return task(self._cached_blocks)
        runtime.progress.set_stage(stage)
        task = partial(_apply_scaling, self.scaler, self.root_weights, task)
        length = compute_block_length(runtime, source, len(index), extra)
        return source.reduce_columns(task, merge, index, length)


def _apply_scaling(
    scaler: Scaler, root_weights: Device, task: Any, blocks: Iterable[ColumnBlock]
) -> Any:
    return task(
        _ScaledBlock(scaler.apply(X, root_weights, columns), X, columns) for X, columns in blocks
    )


def _compute_grams(
    scaler: Scaler,
    root_weights: Device,
    penalty_factors: Host | None,
    blocks: Iterable[_ScaledBlock],
) -> tuple[Device, Device]:
    """Return K, and the increment by which a column with penalty factor r counts 1/r times."""
    backend, shape = scaler.backend, (root_weights.shape[0],) * 2
    gram = backend.xp.zeros(shape, scaler.dtype)
    increment = None if penalty_factors is None else backend.xp.zeros(shape, scaler.dtype)
    for Z, X, columns in blocks:
        backend.add_gram(gram, Z)
        if penalty_factors is not None and len(
            indices := np.flatnonzero(penalty_factors[columns] < 1)
        ):
            selected = backend.to_device(columns.start + indices)
            scale = scaler.scale[selected] * backend.to_device(
                np.sqrt(1 / penalty_factors[columns][indices] - 1)
            )
            rescaled_scaler = scaler._replace(center=scaler.center[selected], scale=scale)
            backend.add_gram(increment, rescaled_scaler.apply(X[:, indices], root_weights))
    return gram, increment


def _add_grams(a: tuple[Device, Device], b: tuple[Device, Device]) -> tuple[Device, Device]:
    for total, part in zip(a, b, strict=True):
        if total is not None:
            total += part
    return a


def _multiply_blocks(
    backend: Backend, dual: Device, blocks: Iterable[_ScaledBlock]
) -> dict[int, Device]:
    return {block.columns.start: backend.multiply(dual, block.Z) for block in blocks}
