"""Approximate the log-loss's Hessian by ZᵀDZ, for every output of a target alike.

D holds the rows' curvatures, and Z has a last column of ones.
"""

from collections.abc import Callable

import numpy as np

from preval._fit.candidates.logistic.objective import CachedRows
from preval._fit.context import RidgeFit
from preval._fit.folds import has_shared_folds
from preval._ridge.factor import invert_with_diagonal, multiply_factor
from preval._sources.sizing import compute_block_length
from preval._utils.arrays import split_range
from preval._utils.types import Device, Host

_CURVATURE_FLOOR = 0.02  # of the mean: a row that is confident now may not stay so
_MIN_ROWS, _ROWS_PER_FEATURE = 4000, 6  # a more accurate Hessian saves less than it costs
_MIN_DIAGONAL = 0.05  # of a column's variance times the mean curvature, where a sample missed it
_MAX_HESSIAN_COST = 16  # passes. A binary target over this reuses ridge's Gram matrix.

Whitener = Callable[[Device, Host, bool], Device]
"""Multiplies (count, m, p + 1) arrays of some targets by U or Uᵀ, where U·Uᵀ ≈ H⁻¹."""


class Preconditioner:
    def __init__(self, ridge: RidgeFit, rows: CachedRows) -> None:
        assert ridge.inverse is not None
        self._ridge, self._rows, self._gram_factor = ridge, rows, ridge.inverse.U
        self._backend, design = ridge.context.runtime.backend, ridge.problem.design
        n, p = design.source.shape
        self._count = len(ridge.labels)
        self._sample_size = max(_MIN_ROWS, _ROWS_PER_FEATURE * p)
        cached_count = int(np.count_nonzero(rows.weights))
        cost = min(self._sample_size, cached_count) * p / (4 * cached_count)
        self._has_hessians = ridge.targets.output_count > 1 or cost <= _MAX_HESSIAN_COST
        # A dense factor would cost more than a pass over sparse X.
        is_sparse = self._backend.keeps_sparse and n * design.source.density < p
        self._is_diagonal = ridge.inverse.U.ndim == 1 or (is_sparse and not self._has_hessians)
        self._variances = np.append(design.scaled_variances, 1.0)
        self._totals, self._hessians = np.zeros(self._count), dict[int, Device]()

    def update(self, targets: Host, curvatures: Host) -> None:
        """``curvatures`` is (len(targets), scored rows)."""
        weights = self._rows.weights
        means = np.einsum("tn,n->t", curvatures, weights) / weights.sum()
        self._totals[targets] = means * (1 + _CURVATURE_FLOOR) * weights.sum()
        if self._has_hessians and not self._is_diagonal:
            for target, own, mean in zip(targets.tolist(), curvatures, means, strict=True):
                self._hessians[target] = self._sum_hessian(
                    weights * (own + _CURVATURE_FLOOR * mean)
                )

    def factorize(self, targets: Host, fraction: float, precisions: Host) -> Whitener:
        """H is ``fraction`` of ZᵀDZ, plus (len(targets), p + 1) ``precisions`` on the diagonal."""
        backend, dtype = self._backend, self._ridge.scaler.dtype
        if self._hessians:
            pairs = zip(targets.tolist(), precisions / fraction, strict=True)
            factors = [self._invert(target, shifts) * fraction**-0.5 for target, shifts in pairs]

            def whiten_each(B: Device, indices: Host, transpose: bool) -> Device:
                if len(factors) == 1:
                    U = factors[0].T if transpose else factors[0]
                    return backend.multiply(B.reshape(-1, len(U)), U).reshape(B.shape)
                own = (
                    factors[index].T if transpose else factors[index] for index in indices.tolist()
                )
                return backend.xp.stack([backend.multiply(B[i], U) for i, U in enumerate(own)])

            return whiten_each
        totals = fraction * self._totals[targets, None]
        diagonals = totals * self._variances + precisions
        if not self._is_diagonal:  # H ≈ (mean curvature)·(ZᵀZ + λI)
            diagonals[:, :-1] = totals / len(self._ridge.problem.design.distinct)
        scales = backend.to_device((diagonals**-0.5).astype(dtype)[:, None])

        def whiten_together(B: Device, indices: Host, transpose: bool) -> Device:
            B = B * scales[backend.to_device(indices)]
            if not self._is_diagonal:
                coefficients = backend.xp.ascontiguousarray(B[:, 0, :-1])
                B[:, 0, :-1] = multiply_factor(backend, coefficients, self._gram_factor, transpose)
            return B

        return whiten_together

    def _invert(self, target: int, shifts: Host) -> Device:
        """Raise the diagonal by its rounding error, and by more until the factorization works."""
        hessian, jitter = self._hessians[target], 30 * float(np.finfo(self._ridge.scaler.dtype).eps)
        diagonal = self._backend.to_host(hessian.diagonal()).astype(float)
        while (
            U := invert_with_diagonal(self._backend, hessian, shifts + jitter * diagonal)
        ) is None:
            jitter *= 10
            assert jitter < 1e3
        return U

    def _sum_hessian(self, weights: Host) -> Device:
        """Sum over a sample of the rows whose probabilities are proportional to ``weights``."""
        ridge, backend, scaler = self._ridge, self._backend, self._ridge.scaler
        problem, p, total = ridge.problem, len(scaler.center), weights.sum()
        if np.count_nonzero(weights) > self._sample_size:
            # Poisson sampling, so that rounding in one weight changes no other row's selection.
            is_shared = has_shared_folds(ridge)
            splitter = problem.unstratified_row_splitter if is_shared else problem.row_splitter
            threshold = total / self._sample_size
            is_sampled = ridge.select_scored(splitter.compute_sampling_keys()) * threshold < weights
            weights = np.where(is_sampled, np.maximum(weights, threshold), 0)
        hessian = backend.xp.zeros((p + 1, p + 1), scaler.dtype)
        length = compute_block_length(ridge.context.runtime, problem.design.source, p)
        for X, rows in self._rows.blocks:
            members = np.flatnonzero(rows.weights)
            block_weights = weights.take(ridge.find_positions(rows.index.take(members)))
            sampled = np.flatnonzero(block_weights)
            for span in split_range(len(sampled), length):
                roots = backend.to_device(np.sqrt(block_weights.take(sampled[span])))
                Z = scaler.apply(X[backend.to_device(members.take(sampled[span]))], roots)
                backend.add_gram(hessian[:p, :p], Z.T)
                hessian[:p, p] += backend.multiply(roots.astype(scaler.dtype)[None], Z)[0]
        minima = np.append(_MIN_DIAGONAL * total * self._variances[:-1], weights.sum())
        indices = backend.xp.arange(p + 1)
        hessian[indices, indices] = backend.xp.maximum(
            hessian.diagonal(), backend.to_device(minima)
        )
        return hessian
