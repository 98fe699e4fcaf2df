"""Sketches of tall data's rows. Its Gram matrix does not hold the distances between them."""

from collections.abc import Iterable
from functools import lru_cache, partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from preval._problem.dependence.points import Points, SketchPoints
from preval._problem.design import Design
from preval._problem.problem import Problem
from preval._problem.scaling import Scaler
from preval._runtime.runtime import Runtime
from preval._sources.blocks import RowBlock
from preval._sources.sizing import compute_block_length
from preval._utils.arrays import is_sparse, split_range
from preval._utils.types import Device, Host
from preval.backend import Backend

# With this many rows for each feature, a sample shows any dependence that is common enough to leak.
_ROWS_PER_FEATURE = 16
_MIN_ROWS, _MAX_ROWS = 256, 4000  # more would slow a fit on clean data
_WIDTH = 64  # keeps squared distances to within about a fifth
_PANEL_ROWS = (
    32  # a taller factor would wake BLAS, whose threads then spin against the Gram matrix's
)


class Sketch(NamedTuple):
    row_indices: Host
    coordinates: Device


def choose_sketched_rows(problem: Problem) -> tuple[Host, Host | None]:
    """Return each class's sampling probability, and a mask of the sampled rows.

    The sample follows the rows' hashes. A systematic one would separate near-duplicates.
    """
    design, labels = problem.design, problem.distinct_labels
    if design.grouping != "none" or problem.is_exact:
        return np.zeros(problem.k), None
    size = min(max(_ROWS_PER_FEATURE * design.source.shape[1], _MIN_ROWS), _MAX_ROWS)
    counts = np.bincount(labels)
    probabilities = np.minimum(size / np.minimum(len(labels), len(counts) * counts), 1)
    limits = (probabilities * (2.0**64 - 2**11)).astype(np.uint64)
    hashes = design.statistics.hashes[design.duplicates.first_indices]
    indices = np.flatnonzero(hashes <= limits.max())
    indices = indices[hashes.take(indices) <= limits.take(labels.take(indices))]
    is_sketched = np.zeros(len(design.rows), bool)
    is_sketched[design.distinct.index.take(indices if len(indices) else [0])] = True
    return probabilities, is_sketched


def sketch_block(scaler: Scaler, X: Any, row_indices: Host) -> Sketch:
    backend, Z = scaler.backend, scaler._replace(dtype=np.dtype(np.float32)).apply(X)
    if X.shape[1] <= _WIDTH and not is_sparse(X):
        return Sketch(row_indices, Z)
    matrix = backend.to_device(_make_projection(X.shape[1]))
    parts = [
        backend.multiply(matrix[span], Z.T) for span in split_range(matrix.shape[0], _PANEL_ROWS)
    ]
    return Sketch(row_indices, backend.xp.concatenate(parts).T)


def sketch_all_rows(design: Design, runtime: Runtime, scaler: Scaler) -> Points:
    source = design.source
    runtime.progress.set_stage("near-duplicates")
    length = compute_block_length(runtime, source, source.shape[1], is_for_gram=False)
    parts = source.reduce_rows(partial(_sketch_blocks, scaler), add, design.distinct, length)
    row_indices, coordinates = concatenate_sketches(scaler.backend, parts)
    order = scaler.backend.to_device(np.argsort(row_indices))  # batches may come in any order
    return SketchPoints(scaler.backend, coordinates.take(order, axis=0))


def concatenate_sketches(backend: Backend, parts: list[Sketch]) -> Sketch:
    row_indices, coordinates = zip(*parts, strict=True)
    joined = backend.xp.ascontiguousarray(backend.xp.concatenate(coordinates))
    return Sketch(np.concatenate(row_indices), joined)


@lru_cache(maxsize=1)
def _make_projection(features: int) -> Host:
    """Return a map to a few coordinates that roughly keeps the ratios of distances."""
    if features <= _WIDTH:
        return np.eye(features, dtype=np.float32)
    return np.random.default_rng(0).standard_normal((_WIDTH, features), np.float32)


def _sketch_blocks(scaler: Scaler, blocks: Iterable[RowBlock]) -> list[Sketch]:
    return [sketch_block(scaler, X, rows.index) for X, rows in blocks]
