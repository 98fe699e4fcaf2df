"""Validate training data from arrays or batches, compute its statistics, and impute it."""

from dataclasses import replace
from typing import Any

import numpy as np

from preval._inputs.features import read_block
from preval._inputs.label_matrix import split_label_keys
from preval._inputs.labels import (
    EncodedLabels,
    check_labels,
    check_weights,
    encode_groups,
    encode_labels,
)
from preval._inputs.missing_values import NonFiniteValueError
from preval._inputs.options import Options
from preval._inputs.stores import SparseStore
from preval._problem.dataset import Dataset, apply_class_weights, check_total_weight
from preval._problem.strata import stratify_by_rarest_label
from preval._runtime.runtime import Runtime
from preval._sources.arrays import ArraySource, split_read_chunks
from preval._sources.batches import BatchSource
from preval._sources.blocks import Rows, Source
from preval._sources.columns import drop_empty_columns
from preval._sources.imputed import Imputation
from preval._sources.missing_values import fit_imputation, impute_with_statistics
from preval._sources.sizing import is_wide
from preval._sources.statistics import DataStatistics, compute_statistics
from preval._utils.arrays import compute_density, is_dask, is_on_gpu, is_sparse
from preval._utils.types import Host, Matrix

_ENTRY_BYTES = 24  # a sparse entry and its index, twice while the parts are joined
_PROBE_SIZE = 32  # rows and columns: finding a missing value there saves a wasted pass


def from_arrays(
    X: Matrix, y: Any, sample_weight: Any, groups: Any, options: Options, runtime: Runtime
) -> Dataset:
    if isinstance(X, SparseStore) and runtime.memory.can_allocate(_ENTRY_BYTES * X.nnz):
        X = X[:, :]
    X, nonempty_columns = drop_empty_columns(X)
    n, p = X.shape
    runtime.memory.require_minimum(n, p, compute_density(X))  # before reading anything
    y, given = encode_labels(check_labels(y, n)), check_weights(sample_weight, n)
    classes, labels, weights, indicators = _encode_classes(y, given, options)
    groups = encode_groups(groups, n)
    if groups is not None and np.ptp(groups[weights > 0]) == 0:
        raise ValueError("groups holds a single group. Leaving one out needs at least 2.")
    source, imputation = _open_source(X, runtime), None
    statistics = _compute_statistics_if_complete(
        X, source, weights, options.allows_missing, runtime
    )
    if statistics is None:
        source, statistics, imputation = _impute(source, labels, weights, len(classes), runtime)
    return Dataset(
        runtime.backend,
        source,
        statistics,
        y,
        classes,
        labels,
        weights,
        weights,
        given,
        groups,
        nonempty_columns=nonempty_columns,
        imputation=imputation,
        indicators=indicators,
        indicator_count=options.indicator_count,
    )


def from_batches(batches: BatchSource, options: Options, runtime: Runtime) -> Dataset:
    y, given, statistics = batches.read_first_pass(runtime)
    classes, labels, weights, indicators = _encode_classes(y, given, options)
    data = Dataset(
        runtime.backend,
        batches,
        statistics,
        y,
        classes,
        labels,
        weights,
        weights,
        given,
        indicators=indicators,
        indicator_count=options.indicator_count,
    )
    if batches.has_missing_values and not is_wide(*batches.shape):
        source, (columns, hashes, sums), imputation = _impute(
            batches, labels, weights, len(classes), runtime
        )
        order = np.argsort(batches.last_order)
        data = replace(
            data,
            source=source,
            statistics=DataStatistics(columns, hashes[order], sums[order]),
            imputation=imputation,
        )
    if is_wide(*data.source.shape):  # products of rows from different batches need whole columns
        return _read_spooled(data, options, runtime)
    # The class weights were unknown in the first pass, so its moments lack them.
    return data if weights is given or data.imputation else data.reweight(weights, runtime)


def _read_spooled(data: Dataset, options: Options, runtime: Runtime) -> Dataset:
    """Copy batches to an array, whose rows can be read in any order."""
    assert isinstance(data.given_source, BatchSource)
    X, row_indices = data.given_source.spool()
    y = data.y.values[data.y.codes[row_indices]]
    return from_arrays(X, y, data.sample_weights[row_indices], None, options, runtime)


def _encode_classes(
    y: EncodedLabels, weights: Host, options: Options
) -> tuple[Host, Host, Host, Host | None]:
    """Return what ``apply_class_weights`` does, and any packed indicators."""
    if not options.indicator_count:
        return *apply_class_weights(y, weights, options.class_weight), None
    check_total_weight(weights.sum())
    indicators = split_label_keys(y.values, options.indicator_count)[0][y.codes]
    labels = stratify_by_rarest_label(indicators, options.indicator_count, weights)
    return np.arange(labels.max() + 1), labels, weights, indicators


def _compute_statistics_if_complete(
    X: Matrix, source: Source, weights: Host, allows_missing: bool, runtime: Runtime
) -> DataStatistics | None:
    """Return None if X has missing values. Complete data needs no separate pass for that."""
    if allows_missing and type(X) is np.ndarray and np.isnan(X[:_PROBE_SIZE, :_PROBE_SIZE]).any():
        return None
    try:
        return compute_statistics(source, weights, runtime)
    except NonFiniteValueError as error:
        if allows_missing and error.is_missing:
            return None
        raise


def _impute(
    given: Source, labels: Host, weights: Host, k: int, runtime: Runtime
) -> tuple[Source, DataStatistics, Imputation]:
    imputation = fit_imputation(given, Rows(np.arange(len(labels)), weights, labels), k, runtime)
    return *impute_with_statistics(imputation, weights, runtime), imputation


def _open_source(X: Matrix, runtime: Runtime) -> Source:
    if is_dask(X):
        from preval._sources.dask import DaskSource

        return DaskSource(X, runtime)
    if not (is_sparse(X) or isinstance(X, SparseStore) or is_on_gpu(X)):
        X = _upload(X, runtime)
    return ArraySource(X, runtime)


def _upload(X: Matrix, runtime: Runtime) -> Matrix:
    """Copy dense X to a device that has enough memory, so that no later pass uploads it."""
    (n, p), (backend, memory, progress) = X.shape, runtime
    if not memory.reserve_device_bytes(n * p * X.dtype.itemsize, min(n, p)):
        return X
    if isinstance(X, np.ndarray):
        return backend.to_device(X)
    progress.set_stage("upload")
    uploaded, axis = None, int(n < p)
    for chunk in progress.track(split_read_chunks(X, axis, memory.read_chunk_bytes)):
        key = (slice(None), chunk) if axis else (chunk, slice(None))
        part = backend.to_device(read_block(X, *key))
        uploaded = backend.xp.empty((n, p), part.dtype) if uploaded is None else uploaded
        uploaded[key] = part
    return uploaded
