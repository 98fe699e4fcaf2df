"""Find how closely the best single column follows each simulated response."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial, reduce
from operator import add

import numpy as np

from preval._problem.design import Design
from preval._problem.scaling import Scaler
from preval._ridge.responses import Responses
from preval._runtime.runtime import Runtime
from preval._sources.blocks import ColumnBlock, RowBlock
from preval._sources.sizing import compute_block_length, is_wide
from preval._utils.types import Device, Host
from preval.backend import Backend


def correlate_best_column(design: Design, responses: Responses, runtime: Runtime) -> Host:
    """Return the largest squared correlation of a column with each target of ``responses``."""
    backend = runtime.backend
    source = design.source
    rows = design.distinct
    m = responses.output_count
    values, count = responses.values[design.duplicates.first_indices], len(responses.means)
    deviations = np.sqrt(design.statistics.columns.variance).clip(1e-300)
    scaling = design.scaling._replace(scale=(design.scaling.scale > 0) / deviations)
    scaler = Scaler.from_scaling(scaling, backend, values.dtype)
    weighted = values * (rows.weights * design.inverse_weight).astype(values.dtype)[:, None]
    variances = np.einsum("nk,nk->k", weighted, values).reshape(-1, m).sum(axis=1)
    if is_wide(*source.shape):
        task = partial(_reduce_column_blocks, scaler, backend.to_device(weighted.T), m)
        length = compute_block_length(runtime, source, len(rows), count, is_for_gram=False)
        best = source.reduce_columns(task, _merge_maxima, rows.index, length)
    else:
        length = compute_block_length(runtime, source, source.shape[1], count)
        rows = replace(rows, labels=weighted)
        covariances = source.reduce_rows(partial(_sum_row_blocks, scaler), add, rows, length)
        best = _find_max_squares(backend, covariances, m)
    return np.asarray(best / np.maximum(variances, np.finfo(values.dtype).tiny))


def _reduce_column_blocks(
    scaler: Scaler, weighted: Device, m: int, blocks: Iterable[ColumnBlock]
) -> Host:
    backend = scaler.backend
    parts = (backend.multiply(weighted, scaler.apply(X, None, columns)) for X, columns in blocks)
    return reduce(_merge_maxima, (_find_max_squares(backend, part, m) for part in parts))


def _merge_maxima(a: Host, b: Host) -> Host:
    return np.asarray(np.maximum(a, b))


def _sum_row_blocks(scaler: Scaler, blocks: Iterable[RowBlock]) -> Device:
    multiply, upload = scaler.backend.multiply, scaler.backend.to_device
    return sum(multiply(upload(rows.labels).T, scaler.apply(X)) for X, rows in blocks)


def _find_max_squares(backend: Backend, covariances: Device, m: int) -> Host:
    covariances *= covariances
    squares = (
        covariances if m == 1 else covariances.reshape(-1, m, covariances.shape[1]).sum(axis=1)
    )
    return backend.to_host(squares.max(axis=1))
