"""The primal solver's pass over X. It gathers all that is needed at once, as reads can be slow."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from preval._problem.scaling import Scaler
from preval._ridge.responses import sum_by_response
from preval._ridge.sketches import Sketch, sketch_block
from preval._sources.blocks import RowBlock
from preval._utils.types import Device

ALL_ROWS = -1
"""The key of the sums that belong to no particular group."""


class RowSums(NamedTuple):
    gram: Device
    """None if it was not requested."""
    response_sums: Device
    """(responses + 1, p): Σw·y·z for each response and then Σw·z, in float64."""
    sampled_blocks: list[RowBlock]
    """The rows of the search sample."""
    sketches: list[Sketch]


def center_products(response_sums: Device, means: Device) -> Device:
    """Return ỸᵀZ: the centered responses times the scaled features."""
    return response_sums[:-1] - means[:, None] * response_sums[-1]


def sum_parts(
    scaler: Scaler, response_count: int, needs_gram: bool, blocks: Iterable[RowBlock]
) -> dict[int, RowSums]:
    """Sum each of the rows' ``parts`` separately."""
    sums: dict[int, RowSums] = {}
    for part, run in groupby(blocks, _get_part):
        merge_parts(sums, {part: _sum_blocks(scaler, response_count, needs_gram, run)})
    return sums


def merge_parts(total: dict[int, RowSums], other: dict[int, RowSums]) -> dict[int, RowSums]:
    """Add ``other`` to ``total`` in place."""
    for part, sums in other.items():
        if part not in total:
            total[part] = sums
            continue
        accumulator: Any
        for accumulator, value in zip(total[part], sums, strict=True):
            if accumulator is not None:
                accumulator += value
    return total


def _get_part(block: RowBlock) -> int:
    return ALL_ROWS if block.rows.parts is None else int(block.rows.parts[0])


def _sum_blocks(scaler: Scaler, k: int, needs_gram: bool, blocks: Iterable[RowBlock]) -> RowSums:
    backend, xp, p = scaler.backend, scaler.backend.xp, len(scaler.center)
    gram = xp.zeros((p, p), scaler.dtype) if needs_gram else None
    response_sums, sampled_blocks, sketches = xp.zeros((k + 1, p)), [], []
    for X, rows in blocks:
        assert rows.labels is not None
        root_weights = backend.to_device(np.sqrt(rows.weights))
        Z = scaler.apply(X, root_weights)
        if needs_gram:
            backend.add_gram(gram, Z.T)
        response_sums += sum_by_response(backend, Z, rows.labels, root_weights, k)
        if rows.sampled is not None and len(indices := np.flatnonzero(rows.sampled)):
            sampled_blocks.append(RowBlock(X[indices], rows[indices]))
        if rows.sketched is not None and len(indices := np.flatnonzero(rows.sketched)):
            sketched = X if len(indices) == len(rows) else X[indices]
            sketches.append(sketch_block(scaler, sketched, rows.index[indices]))
    return RowSums(gram, response_sums, sampled_blocks, sketches)
