"""Approximate the rows' Gram matrix K = ZZᵀ by UUᵀ plus a diagonal, without forming it.

U holds the few dominant directions, such as a dense column or a batch effect. The diagonal holds
the rows' uneven lengths. Those are what would make conjugate gradients slow.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import eigh

from preval._ridge.cg.products import Products
from preval._utils.types import Device, Host
from preval.backend import Backend

_MIN_FRACTION = 1e-7  # of K's trace: float32 resolves nothing beneath that


class LowRankGram(NamedTuple):
    U: Device
    """(n, rank), with centered columns."""
    residual_diagonal: Host
    """The diagonal of K − UUᵀ."""
    residual_fraction: float
    """Its fraction of K's trace."""


def sketch_rows(
    products: Products, backend: Backend, p: int, width: int, dtype: np.dtype[Any]
) -> Device:
    """Project the rows on random signs, which roughly keeps their distances. Centre the result."""
    bits = np.unpackbits(
        np.random.default_rng(0).integers(256, size=p * width // 8, dtype=np.uint8)
    )
    signs = backend.to_device(bits.reshape(p, width)).astype(dtype)
    signs -= 0.5
    return _center_columns(products.multiply(signs))


def approximate_gram(
    products: Products, backend: Backend, sketch: Device, rank: int, scales: Host
) -> LowRankGram:
    """Project Z on one power step from the sketch. ``scales`` multiply its columns."""
    on_device = backend.to_device(scales.astype(sketch.dtype))[:, None]
    directions = products.multiply_transposed(
        _center_columns(_compute_leading_basis(backend, sketch, rank))
    )
    directions *= on_device
    directions = _compute_leading_basis(backend, directions, rank)
    directions *= on_device
    U, norms = _center_columns(products.multiply(directions)), products.squared_norms(scales)
    residual_diagonal = np.maximum(
        norms - backend.to_host(backend.squared_norms(U)), _MIN_FRACTION * norms
    )
    return LowRankGram(
        U, residual_diagonal, float(residual_diagonal.sum() / norms.sum()) if norms.any() else 1.0
    )


def _center_columns(A: Device) -> Device:
    A -= A.mean(axis=0, dtype=np.float64).astype(A.dtype)
    return A


def _compute_leading_basis(backend: Backend, A: Device, rank: int) -> Device:
    """Return orthonormal columns that span A's ``rank`` leading directions, or zeros."""
    gram = backend.xp.zeros((A.shape[1],) * 2, A.dtype)
    backend.add_gram(gram, A.T)
    values, vectors = eigh(backend.to_host(gram).astype(float), lower=False)
    values, vectors = values[-rank:], vectors[:, -rank:]
    is_significant = values > 100 * np.finfo(A.dtype).eps * values[-1]
    vectors = vectors * is_significant / np.sqrt(np.where(is_significant, values, 1))
    return backend.multiply(A, backend.to_device(vectors.astype(A.dtype)))
