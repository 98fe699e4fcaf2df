"""Drop the empty columns of sparse X. Feature hashing can produce a million of them."""

import numpy as np

from preval._utils.arrays import is_sparse
from preval._utils.types import Host, Matrix

# Above this fraction of non-empty columns, copying the indices costs more than it saves.
_MAX_USED_FRACTION = 0.75


def drop_empty_columns(X: Matrix) -> tuple[Matrix, Host | None]:
    """Return the reduced matrix and the mask of retained columns, or X and None."""
    if not (is_sparse(X) and X.nnz):
        return X, None
    is_used = np.zeros(X.shape[1], bool)
    is_used[X.indices if X.format == "csr" else np.diff(X.indptr) > 0] = True
    # The error for a non-finite value must report its original column index.
    if is_used.mean() > _MAX_USED_FRACTION or not np.isfinite(X.data).all():
        return X, None
    if X.format == "csc":
        return X[:, is_used], is_used
    new_indices = is_used.cumsum(dtype=X.indices.dtype) - 1
    return type(X)(
        (X.data, new_indices.take(X.indices), X.indptr), (X.shape[0], is_used.sum())
    ), is_used
