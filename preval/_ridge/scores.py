"""Compute scores block by block, and put them in order."""

from collections.abc import Iterable
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np

from preval._problem.scaling import Scaler
from preval._runtime.runtime import Runtime
from preval._sources.blocks import RowBlock, Rows, Source
from preval._sources.sizing import compute_block_length
from preval._utils.types import Device, Host
from preval.backend import Backend


class Scores(NamedTuple):
    row_indices: Host
    values: Device
    """(responses, len(row_indices))."""

    def select_rows(self, backend: Backend, row_indices: Host) -> Device:
        """Return the values for a subset of its rows, in the order of ``row_indices``."""
        if np.array_equal(self.row_indices, row_indices):
            return self.values
        positions = np.zeros(self.row_indices.max() + 1, np.intp)
        positions[self.row_indices] = np.arange(len(self.row_indices))
        return self.values.take(backend.to_device(positions.take(row_indices)), axis=1)


def concatenate_scores(backend: Backend, parts: list[Scores]) -> Scores:
    if len(parts) == 1:
        return parts[0]
    row_indices, values = zip(*parts, strict=True)
    return Scores(np.concatenate(row_indices), backend.xp.concatenate(values, axis=1))


def score_blocks(scaler: Scaler, coefficients: Device, blocks: Iterable[RowBlock]) -> list[Scores]:
    multiply = scaler.backend.multiply
    return [Scores(rows.index, multiply(coefficients, scaler.apply(X).T)) for X, rows in blocks]


def score_rows(
    source: Source, rows: Rows, scaler: Scaler, coefficients: Device, runtime: Runtime
) -> Device:
    """Return ``coefficients`` times the scaled ``rows``, as (responses, rows). This reads X."""
    length = compute_block_length(runtime, source, source.shape[1], len(coefficients))
    parts = source.reduce_rows(partial(score_blocks, scaler, coefficients), add, rows, length)
    return concatenate_scores(runtime.backend, parts).select_rows(runtime.backend, rows.index)
