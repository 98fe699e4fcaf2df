"""One n × n Gram matrix, from which fits to subsets of the rows extract theirs."""

from typing import NamedTuple

from preval._problem.scaling import Scaling
from preval._sources.blocks import Rows
from preval._utils.types import Device, Host
from preval.backend import Backend


class SharedGram(NamedTuple):
    """Each fit that shares it recenters the columns, but keeps their scale."""

    scaling: Scaling
    gram_indices: Host
    """Each row's index in the matrices."""
    products: tuple[Device, Device]
    """The unweighted inner products, and the correction for ``penalty_factors`` or None."""
    Z: Device
    """The scaled rows, or None if they are too large to cache."""
    root_weights: Host
    """The square roots of the weights, by which the rows of Z were multiplied."""

    def adapt_scaling(self, fit_scaling: Scaling) -> Scaling:
        return self.scaling._replace(
            center=fit_scaling.center, scale=self.scaling.scale * (fit_scaling.scale > 0)
        )

    def compute_coefficients(self, backend: Backend, rows: Rows, dual: Device) -> Device:
        """Return the primal coefficients. ``dual`` sums to 0, so Z needs no recentering."""
        indices = self.gram_indices.take(rows.index)
        factors = backend.to_device(rows.weights**0.5 / self.root_weights[indices])
        padded = backend.xp.zeros((len(dual), len(self.root_weights)), dual.dtype)
        padded[:, backend.to_device(indices)] = dual * factors
        return backend.multiply(padded, self.Z)

    def extract_matrices(self, backend: Backend, rows: Rows) -> tuple[Device, Device]:
        """Return the upper triangles of the centered, weighted Gram matrices of ``rows``."""
        xp, dtype = backend.xp, self.products[0].dtype
        indices = backend.to_device(self.gram_indices.take(rows.index))
        normalized_weights = backend.to_device((rows.weights / rows.weights.sum()).astype(dtype))
        root_weights = backend.to_device((rows.weights**0.5).astype(dtype))

        def extract_submatrix(products: Device) -> Device:
            matrix = products.take(indices, axis=0).take(indices, axis=1)
            means = backend.multiply(normalized_weights[None], matrix)[0]
            means -= (means * normalized_weights).sum() / 2
            matrix -= means
            matrix -= means[:, None]
            matrix *= root_weights
            matrix *= root_weights[:, None]
            return xp.triu(matrix)

        base_products, penalty_correction = self.products
        return extract_submatrix(
            base_products
        ), None if penalty_correction is None else extract_submatrix(penalty_correction)
