"""The default implementation of every kernel, in array operations."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from preval._utils.arrays import get_float_dtype, is_sparse, split_by_entries, split_range
from preval._utils.imputation import fill_gaps
from preval._utils.softmax import normalize, shift_to_zero, sigmoid_losses
from preval._utils.types import Device, Host
from preval.backend._devices import to_host
from preval.backend._protocol import (
    Backend,
    CompressedRows,
    Derivatives,
    GapSummary,
    LogisticModel,
    Summary,
    Targets,
)

_MAX_PANEL_COUNT = 8  # covers 56% of a square matrix; more panels would save little


class ArrayBackend:
    """A complete :class:`Backend` that needs only a NumPy-like namespace.

    Subclass it, set ``xp``, and override the kernels that have a faster implementation. A namespace
    whose arrays are not in host memory also needs ``to_host``.
    """

    block_bytes = 6 << 20
    keeps_sparse = False
    pads_groups = False
    leaf_order = 512
    """``inverse_factor`` recurses until the matrix order is at most this."""
    panel_rows = 2048
    """The minimum width of the panels that skip the zeros of a triangular matrix."""

    @property
    def xp(self) -> Any:
        raise AttributeError("A subclass of ArrayBackend must set xp.")

    def activate(self, X: Any, n_jobs: int | None) -> AbstractContextManager[Backend]:
        return nullcontext(self)

    def on_worker(self, block: Any, worker_index: int | None) -> AbstractContextManager[Any]:
        return nullcontext()

    def count_workers(self) -> int:
        return 1

    def map_chunks(self, task: Callable[[int, int], Any], item_count: int) -> list[Any]:
        return [task(0, item_count)]

    def free_memory(self) -> int | None:
        return None

    def to_device(self, array: Any) -> Device:
        return self.xp.asarray(to_host(array))

    def to_host(self, array: Device) -> Host:
        return np.asarray(array)

    def sort(self, keys: Host) -> Host:
        return np.sort(keys)

    def argsort(self, keys: Host) -> Host:
        """If key and index fit in 64 bits, sort them packed together, which is faster."""
        index_bits = len(keys).bit_length()
        if int(keys.max()).bit_length() + index_bits > 64:
            return np.argsort(keys)
        packed = keys << np.uint64(index_bits) | np.arange(len(keys), dtype=np.uint64)
        packed.sort()
        return (packed & np.uint64(2**index_bits - 1)).view(np.int64)

    def load(self, block: Any) -> Device:
        dtype = get_float_dtype(block.dtype)
        if not is_sparse(block):
            return self.to_device(block).astype(dtype, copy=False)
        entries = block.tocoo()
        dense = self.xp.zeros(block.shape, dtype)
        rows, columns = self.to_device(entries.row), self.to_device(entries.col)
        dense[rows, columns] = self.to_device(entries.data.astype(dtype))
        return dense

    def summarize(self, block: Device, weights: Host, keys: Host) -> Summary:
        # Shifting by a data row avoids cancellation, and gives exactly 0 in a constant column.
        shift = block[int(weights.argmax())].astype(np.float64)
        sums = self.shifted_sums(block, shift, self.to_device(weights), self.to_device(keys))
        return Summary.about(self.to_host(shift), weights.sum(), *map(self.to_host, sums))

    def shifted_sums(
        self, block: Device, shift: Device, weights: Device, keys: Device
    ) -> tuple[Device, Device, Device]:
        """Return Σw·d to Σw·d⁴ as (4, p), for d = block − shift, then row hashes and sums."""
        values = block.astype(np.float64)
        deviations = values - shift
        powers, moments = weights[:, None], []
        for _ in range(4):
            powers = powers * deviations
            moments.append(powers.sum(axis=0))
        hashes = self.hash_entries(values, keys).sum(axis=1)
        return self.xp.stack(moments), hashes, values.sum(axis=1)

    def hash_entries(self, values: Device, keys: Device) -> Device:
        """Hash float64 values with their columns' keys. Zero hashes to 0, as in a sparse row."""
        bits = self.xp.ascontiguousarray(values + 0.0).view(np.uint64)  # −0.0 + 0.0 is 0.0
        mixed = (bits ^ (bits >> 32)) * keys
        return mixed ^ (mixed >> 32)

    def summarize_gaps(self, block: Device, weights: Host, labels: Host, k: int) -> GapSummary:
        xp, device_weights = self.xp, self.to_device(weights)
        is_missing = xp.isnan(block)
        sums = (xp.where(is_missing, 0, block) * device_weights[:, None]).sum(axis=0)
        missing_weights = self.class_sums(
            is_missing.astype(np.float64), self.to_device(labels), device_weights, k
        )
        return GapSummary(self.to_host(sums), self.to_host(missing_weights))

    def fill_gaps(self, block: Device, fill_values: Device, indicator_columns: Device) -> Device:
        return fill_gaps(self.xp, block, fill_values, indicator_columns)

    def standardize(
        self, block: Device, center: Device, scale: Device, row_scale: Device, dtype: np.dtype[Any]
    ) -> Device:
        return ((block - center) * scale * row_scale[:, None]).astype(dtype, copy=False)

    def add_gram(self, gram: Device, Z: Device, weight: float = 1.0) -> None:
        for rows in self._split_panels(Z.shape[0]):
            panel = self.multiply(Z[rows], Z[rows.start :].T)
            panel, target = self.xp.triu(panel), gram[rows, rows.start :]
            target += panel if weight == 1 else weight * panel

    def multiply(self, A: Device, B: Device) -> Device:
        return self.xp.ascontiguousarray(A @ B)

    def multiply_compressed(self, A: CompressedRows, B: Device) -> Device:
        xp, starts, width = self.xp, self.to_host(A.starts), B.shape[1]
        product = xp.empty((len(starts) - 1, width), B.dtype)
        for rows in split_by_entries(starts, self.block_bytes // (24 * width)):
            first, last = int(starts[rows.start]), int(starts[rows.stop])
            sums = xp.zeros((last - first + 1, width))
            sums[1:] = B.take(A.indices[first:last], axis=0) * A.values[first:last, None]
            sums = sums.cumsum(axis=0).take(A.starts[rows.start : rows.stop + 1] - first, axis=0)
            product[rows] = sums[1:] - sums[:-1]
        return product

    def class_sums(self, Z: Device, labels: Device, weights: Device, k: int) -> Device:
        return self.multiply(self._encode_one_hot(labels, k) * weights.astype(Z.dtype), Z)

    def multiply_triangular(self, B: Device, U: Device, transpose: bool = False) -> Device:
        # A GPU copies each panel of U, which is worthwhile only if B has many rows.
        use_panels = self.xp is np or len(B) >= self.panel_rows
        panels = self._split_panels(len(U)) if use_panels else [slice(0, len(U))]
        # Each panel reads only columns of B that are yet to be overwritten.
        for panel in panels if transpose else reversed(panels):
            nonzero = slice(panel.start, None) if transpose else slice(panel.stop)
            B[:, panel] = self.multiply(
                B[:, nonzero], U[panel, nonzero].T if transpose else U[nonzero, panel]
            )
        return B

    def inverse_factor(self, gram: Device, shift: float) -> Device | None:
        factor = self.shifted_triangle(gram, shift)
        return factor if self._invert_cholesky(factor) else None

    def shifted_triangle(self, gram: Device, shift: float) -> Device:
        """Return the upper triangle of ``gram + shift * I``, with zeros below it."""
        triangle = self.xp.triu(gram)
        diagonal = self.xp.arange(gram.shape[0])
        triangle[diagonal, diagonal] += shift
        return triangle

    def _invert_cholesky(self, M: Device) -> bool:
        """Replace M = RᵀR with R⁻¹ by 2×2 block recursion, which is mostly matrix products."""
        if M.shape[0] <= self.leaf_order:
            return self.invert_leaf(M)
        half = -(-M.shape[0] // 32) * 16  # a multiple of the SIMD width
        M11, M12, M22 = M[:half, :half], M[:half, half:], M[half:, half:]
        if not self._invert_cholesky(M11):
            return False
        self.multiply_triangular(M12.T, M11)  # R₁₂ = R₁₁⁻ᵀ·M₁₂
        self.add_gram(M22, M12.T, -1.0)
        if not self._invert_cholesky(M22):
            return False
        self.multiply_triangular(M12.T, M11, transpose=True)
        self.multiply_triangular(M12, M22)
        M12 *= -1  # (R⁻¹)₁₂ = −R₁₁⁻¹·R₁₂·R₂₂⁻¹
        return True

    def invert_leaf(self, M: Device) -> bool:
        """Replace a small M = RᵀR with R⁻¹, and return whether it was positive definite."""
        xp = self.xp
        try:
            lower = xp.linalg.cholesky(xp.triu(M) + xp.triu(M, 1).T)
            M[...] = xp.triu(xp.linalg.inv(lower.T))
        except np.linalg.LinAlgError:
            return False
        return bool(xp.isfinite(M).all())

    def squared_norms(self, A: Device) -> Device:
        return (A * A).sum(axis=1, dtype=np.float64)

    def loo_scores(
        self, values: Device, gain: Device, label_gain: Device, labels: Device, prior: Device
    ) -> Device:
        indicators = self._encode_one_hot(labels, values.shape[0]) - prior[:, None]
        return (values * gain + indicators * label_gain).astype(values.dtype, copy=False)

    def solve_groups(
        self, V: Device, u: Device, group_rows: Device, rhs: Device, diagonal: float, sign: float
    ) -> None:
        xp = self.xp
        group_size, rank = group_rows.shape[1], V.shape[1] + 1
        is_padding = ((group_rows == group_rows[:, :1]) & (xp.arange(group_size) > 0))[:, :, None]
        rows = xp.where(is_padding, 0, V[group_rows]).astype(np.float64, copy=False)
        u_rows = xp.where(is_padding, 0, u[group_rows][:, :, None])
        group_rhs = rhs[:, group_rows].transpose(1, 2, 0).astype(np.float64)
        if group_size <= rank:
            system = sign * (rows @ rows.transpose(0, 2, 1))
            u_outer = u_rows * u_rows.transpose(0, 2, 1)
            system += (diagonal + is_padding) * xp.eye(group_size) - u_outer
            solution = xp.linalg.solve(system, group_rhs)
        else:  # Woodbury: (dI + LRᵀ)⁻¹ = (I − L(dI + RᵀL)⁻¹Rᵀ)/d
            left = xp.concatenate([sign * rows, -u_rows], axis=2)
            right = xp.concatenate([rows, u_rows], axis=2).transpose(0, 2, 1)
            inner = xp.linalg.solve(diagonal * xp.eye(rank) + right @ left, right @ group_rhs)
            solution = (group_rhs - left @ inner) / diagonal
        rhs[:, group_rows] = xp.where(is_padding, solution[:, :1], solution).transpose(2, 0, 1)

    def softmax_residuals(self, logits: Device, targets: Targets) -> Device | float:
        total_loss = 0.0
        for rows, chunk_targets in self._split_targets(targets, len(logits)):
            loss, _, logits[:, rows] = self._evaluate_softmax(logits[:, rows], chunk_targets)
            total_loss += loss
        return total_loss

    def calibration_derivatives(
        self, scores: Device, scale: float, intercepts: Host, targets: Targets
    ) -> Derivatives:
        xp, k, total_loss = self.xp, scores.shape[0], 0.0
        device_intercepts = self.to_device(intercepts.astype(scores.dtype))[:, None]
        sums, proba_gram = xp.zeros((4, k)), xp.zeros((k, k))
        for rows, chunk_targets in self._split_targets(targets, k):
            chunk_scores = scores[:, rows]
            loss, proba, residuals = self._evaluate_softmax(
                scale * chunk_scores + device_intercepts, chunk_targets
            )
            weighted = proba * chunk_targets.weights
            deviation = chunk_scores - (proba * chunk_scores).sum(axis=0)
            terms = (
                residuals,
                residuals * chunk_scores,
                weighted * deviation,
                weighted * deviation * deviation,
            )
            sums += xp.stack([term.sum(axis=1, dtype=np.float64) for term in terms])
            proba_gram += self.multiply(weighted, proba.T)
            total_loss += loss
        return self.assemble(
            float(total_loss), self.to_host(sums), np.triu(self.to_host(proba_gram))
        )

    def sigmoid_residuals(self, logits: Device, indicators: Device, weights: Device) -> Device:
        totals = []
        for chunk in split_range(len(logits), self.block_bytes // (8 * logits.shape[1])):
            losses, proba = sigmoid_losses(self.xp, logits[chunk], indicators[chunk])
            totals.append((losses * weights).sum(axis=1, dtype=np.float64))
            logits[chunk] = (proba - indicators[chunk]) * weights
        return self.xp.concatenate(totals)

    def sigmoid_derivatives(
        self,
        scores: Device,
        indicators: Device,
        weights: Device,
        target_indices: Host,
        parameters: Host,
    ) -> Host:
        xp, totals = self.xp, []
        for chunk in split_range(len(target_indices), self.block_bytes // (8 * scores.shape[1])):
            chunk_indices = self.to_device(target_indices[chunk])
            a, b, floor, label_mass = (
                self.to_device(column.astype(scores.dtype))[:, None]
                for column in parameters[chunk].T
            )
            S = scores.take(chunk_indices, axis=0)
            target = floor + label_mass * indicators.take(chunk_indices, axis=0)
            losses, proba = sigmoid_losses(xp, a * S + b, target)
            residuals, curvature = proba - target, proba * (1 - proba)
            terms = losses, residuals * S, residuals, curvature * S * S, curvature * S, curvature
            sums = [(term * weights).sum(axis=1, dtype=np.float64) for term in terms]
            totals.append(xp.stack(sums, axis=1))
        return self.to_host(xp.concatenate(totals))

    def add_logistic_gradient(
        self,
        gradient: Device,
        model: LogisticModel,
        block: Device,
        row_indices: Device,
        targets: Targets,
    ) -> Device | float:
        (center, scale, coefficients), loss = model, 0.0
        for chunk, chunk_targets in self._split_targets(targets, sum(gradient.shape) / 2):
            ones = self.xp.ones(len(chunk_targets.labels))
            Z = self.standardize(block[row_indices[chunk]], center, scale, ones, gradient.dtype)
            logits = self.multiply(coefficients[:, :-1], Z.T)
            logits += coefficients[:, -1:]
            loss += self.softmax_residuals(logits, chunk_targets)
            gradient[:, :-1] += self.multiply(logits, Z)
            gradient[:, -1] += logits.sum(axis=1)
        return loss

    @staticmethod
    def assemble(loss: float, sums: Host, proba_gram: Host) -> Derivatives:
        """Build the derivatives from sums over rows.

        With residuals r, probabilities p and d = s − Σp·s, ``sums`` (4, k) holds Σr, Σr·s,
        Σw·p·d and Σw·p·d² by class. ``proba_gram`` is the upper triangle of Σw·p·pᵀ.
        """
        k = sums.shape[1]
        gradient, hessian = np.empty(k + 1), np.empty((k + 1, k + 1))
        gradient[1:], totals = sums[0], sums.sum(axis=1)
        gradient[0], hessian[0, 0] = totals[1], totals[3]
        hessian[0, 1:] = hessian[1:, 0] = sums[2]
        symmetric = np.add(proba_gram, proba_gram.T, dtype=np.float64)
        # Rows of the intercept block sum to zero, which gives the diagonal without forming p − p².
        symmetric.flat[:: k + 1] -= symmetric.sum(axis=1)
        hessian[1:, 1:] = -symmetric
        return Derivatives(loss, gradient, hessian)

    def _split_panels(self, order: int) -> list[slice]:
        return list(split_range(order, max(self.panel_rows, -(-order // _MAX_PANEL_COUNT))))

    def _split_targets(self, targets: Targets, width: float) -> Iterator[tuple[slice, Targets]]:
        """Split the rows so that float64 temporaries of ``width`` columns fit ``block_bytes``."""
        for rows in split_range(len(targets.labels), int(self.block_bytes / (8 * width))):
            yield rows, Targets(targets.labels[rows], targets.weights[rows], targets.floor)

    def _encode_one_hot(self, labels: Device, k: int) -> Device:
        return self.xp.arange(k)[:, None] == labels

    def _evaluate_softmax(self, logits: Device, targets: Targets) -> tuple[Device, Device, Device]:
        """Return the loss, the probabilities, and the gradient with respect to the logits."""
        xp, dtype = self.xp, logits.dtype
        target = self._encode_one_hot(targets.labels, logits.shape[0]).astype(dtype)
        target *= float(1 - targets.floor.sum())
        target += self.to_device(targets.floor.astype(dtype))[:, None]
        shifted = shift_to_zero(logits.copy())
        target_logit = (target * shifted).sum(axis=0)
        proba, normalizer = normalize(xp, shifted)
        losses = xp.log(normalizer) - target_logit
        loss = (losses * targets.weights).sum(dtype=np.float64)
        return loss, proba, (proba - target) * targets.weights
