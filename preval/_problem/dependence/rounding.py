"""Detect interpolated rows that were cast to integers, as imbalanced-learn's SMOTE does.

The cast moves a row off its segment, so distances alone cannot distinguish it from a row on a
curved manifold. But each of its values stays between those of the segment's endpoints.
"""

from collections.abc import Iterable
from operator import add
from typing import Any

import numpy as np

from preval._problem.dependence.interpolated import OBTUSE_COSINE, Triangles
from preval._sources.blocks import RowBlock, Rows, Source
from preval._utils.arrays import is_sparse
from preval._utils.types import Host
from preval.backend._devices import to_host

# The endpoints must differ in this many columns, or a row could lie between them at random.
_MIN_COLUMNS = 24
_MIN_TRIANGLES, _MAX_TRIANGLES = 3, 16


def estimate_rounding_error(
    source: Source, triangles: Triangles, rows: Host, neighbors: Host
) -> float:
    """Return the median squared distance of such rows from their segments, or 0 if none exist.

    ``rows`` and their ``neighbors`` are indices in ``source``.
    """
    cosines = triangles.cosines.reshape(len(rows), -1)
    pairs, min_cosines = cosines.argmin(axis=1), cosines.min(axis=1)
    selected = np.argsort(min_cosines)[: min((min_cosines < OBTUSE_COSINE).sum(), _MAX_TRIANGLES)]
    if source.shape[1] < _MIN_COLUMNS or len(selected) < _MIN_TRIANGLES:
        return 0.0
    first, second = np.divmod(pairs[selected], neighbors.shape[1])
    vertices = np.array([rows[selected], neighbors[selected, first], neighbors[selected, second]])
    indices = np.unique(vertices)
    values = dict(source.reduce_rows(_copy_indexed_rows, add, Rows(indices, indices), len(indices)))
    is_between = np.array(
        [_is_between(*map(values.get, triangle)) for triangle in vertices.T.tolist()]
    )
    if is_between.sum() < _MIN_TRIANGLES:
        return 0.0
    return float(np.median(triangles.compute_heights()[selected, first, second][is_between]))


def _copy_indexed_rows(blocks: Iterable[RowBlock]) -> list[tuple[int, Any]]:
    copies = [(to_host(X).copy(), rows.index.tolist()) for X, rows in blocks]  # buffers are reused
    return [(row, X[i : i + 1]) for X, indices in copies for i, row in enumerate(indices)]


def _is_between(*rows: Any) -> bool:
    row, first, second = (values.toarray() if is_sparse(values) else values for values in rows)
    is_inside = (np.minimum(first, second) <= row) & (row <= np.maximum(first, second))
    return bool(is_inside.all() and np.count_nonzero(first != second) >= _MIN_COLUMNS)
