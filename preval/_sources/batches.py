"""A source for batches of rows, from any iterable that supports several passes."""

import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.encoding import Encoding, Partitions
from preval._inputs.features import Features, check_features, check_same_columns, read_block
from preval._inputs.label_matrix import is_label_matrix, read_label_matrix
from preval._inputs.labels import (
    EncodedLabels,
    check_index_order,
    check_labels,
    check_weights,
    encode_labels,
)
from preval._inputs.missing_values import NonFiniteValueError
from preval._inputs.row_order import align_rows
from preval._runtime.runtime import Runtime
from preval._sources.arrays import stack_rows
from preval._sources.blocks import (
    Merge,
    Result,
    RowBlock,
    Rows,
    RowTask,
    as_selector,
    reduce_blocks,
)
from preval._sources.imputed import BlockImputer
from preval._sources.matching import Fingerprints, RowMatcher
from preval._sources.sizing import compute_block_length
from preval._sources.statistics import (
    DataStatistics,
    PartialStatistics,
    merge_rows,
    summarize_block,
)
from preval._utils.arrays import compute_density, get_float_dtype, is_sparse, split_range
from preval._utils.types import Host, Matrix
from preval.backend._devices import to_host


class _Batch(NamedTuple):
    X: Any
    y: Host
    weights: Host


class BatchSource:
    """The first pass assigns row indices. Later passes are matched to it, in any row order."""

    in_memory = has_columns = has_missing_values = False
    format = None
    last_order: Host
    """The row indices, in the order of the last pass."""

    def __init__(self, batches: Iterable[Any], allow_missing: bool) -> None:
        if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
            raise TypeError(f"batches must be iterable, but is {type(batches).__name__}.")
        iterator = iter(batches)
        if iterator is batches:
            raise TypeError(
                "batches is a one-shot iterator, such as a generator, but the fit iterates more "
                "than once. Pass a list, or an object whose __iter__ restarts."
            )
        self._batches = batches
        nonempty = (batch for batch in map(_unpack_batch, iterator) if batch is not None)
        first_batch = next(nonempty, None)
        if first_batch is None:
            raise ValueError("batches is empty: there are no rows to fit.")
        self._open_iterator: Iterator[Any] | None = chain([first_batch], nonempty)
        features = check_features(first_batch[0])
        self._feature_count, self._columns = features.values.shape[1], features.columns
        self.label_names = (
            read_label_matrix(first_batch[1]).names if is_label_matrix(first_batch[1]) else None
        )
        self.encoding = Encoding.from_partitions(features, self._iterate_partitions, allow_missing)
        self.first_batch = self.encoding.build_matrix(features)
        self.shape, self.dtype = self.first_batch.shape, self.first_batch.dtype
        self.density = compute_density(self.first_batch)

    def read_first_pass(self, runtime: Runtime) -> tuple[EncodedLabels, Host, DataStatistics]:
        """Return the labels, the sample weights and the statistics of X."""
        self._runtime, n, p = runtime, 0, self.shape[1]
        labels, weights, total = [], [], None
        runtime.progress.set_stage("moments")
        for X, y, block_weights in self._iterate_batches(compute_block_length(runtime, self, p)):
            block_statistics = self._summarize_block(X, block_weights, n)
            total = block_statistics if total is None else merge_rows(total, block_statistics)
            labels.append(encode_labels(y))
            weights.append(block_weights)
            n += len(y)
            runtime.memory.require_minimum(n, p, self.density)
        assert total is not None
        self.shape = n, p
        self._classes = encode_labels(
            _concatenate_labels([encoded.values for encoded in labels])
        ).values
        codes = np.concatenate([*map(self._recode_labels, labels)])
        all_weights = np.concatenate(weights)
        columns, hashes, sums = statistics = total.finalize()
        self._matcher = RowMatcher(
            Fingerprints(codes, all_weights, hashes, sums),
            typical_norm=float(np.sqrt((columns.variance + columns.mean**2).sum())),
        )
        return EncodedLabels(self._classes, codes), all_weights, statistics

    def reduce_rows(
        self, task: RowTask[Result], merge: Merge[Result], rows: Rows, length: int
    ) -> Result:
        return reduce_blocks(task, merge, self._iterate_row_blocks(rows, length))

    def reduce_columns(self, task: Any, merge: Any, index: Host, length: int) -> Any:
        raise TypeError("BatchSource cannot be read by columns; call spool() first.")

    def spool(self) -> tuple[Matrix, Host]:
        """Return all of X, in an anonymous temporary file if dense, and each row's index."""
        self._runtime.progress.set_stage("spooling")
        blocks = self._iterate_matched_blocks(
            compute_block_length(self._runtime, self, self.shape[1], is_for_gram=False)
        )
        if is_sparse(self.first_batch):
            parts, row_indices = zip(*((X.copy(), indices) for X, indices in blocks), strict=True)
            return stack_rows(list(parts)), np.concatenate(row_indices)
        return self._write_temporary_file(X for X, _ in blocks), self.last_order

    @cached_property
    def random_access_copy(self) -> Matrix:
        """All of X in the order of the first pass, which the row indices refer to."""
        X, row_indices = self.spool()
        order = np.argsort(row_indices)
        if isinstance(as_selector(order), slice):
            return X
        if is_sparse(X):
            return X[order]
        length = compute_block_length(self._runtime, self, self.shape[1], is_for_gram=False)
        return self._write_temporary_file(
            X[order[block]] for block in split_range(len(order), length)
        )

    def _write_temporary_file(self, blocks: Iterable[Any]) -> Host:
        dtype = get_float_dtype(self.dtype)
        with tempfile.TemporaryFile() as file:
            for X in blocks:
                dense = X.toarray() if is_sparse(X) else to_host(X)
                file.write(np.ascontiguousarray(dense, dtype).data)
            file.flush()
            return np.asarray(np.memmap(file, dtype, "r", shape=self.shape))

    def _iterate_row_blocks(self, rows: Rows, length: int) -> Iterator[RowBlock]:
        positions = np.full(self.shape[0], -1)
        positions[rows.index] = np.arange(len(rows))
        for X, row_indices in self._iterate_matched_blocks(length):
            requested = np.flatnonzero(positions[row_indices] >= 0)
            if len(requested):
                yield RowBlock(
                    X[requested] if len(requested) < len(row_indices) else X,
                    rows[positions[row_indices[requested]]],
                )

    def _iterate_matched_blocks(self, length: int) -> Iterator[tuple[Any, Host]]:
        row_count, n = 0, self.shape[0]
        self._matcher.restart()
        order = []
        for X, y, weights in self._iterate_batches(length):
            if row_count + len(y) > n:
                raise ValueError(_format_row_count_error(n, "more"))
            block_statistics = self._summarize_block(X, weights, row_count)
            codes = self._recode_labels(encode_labels(y))
            fingerprints = Fingerprints(
                codes, weights, *block_statistics.hashes, *block_statistics.sums
            )
            order.append(self._matcher.match(fingerprints, row_count))
            yield X, order[-1]
            row_count += len(y)
        if row_count != n:
            raise ValueError(_format_row_count_error(n, f"{row_count:,}"))
        self.last_order = np.concatenate(order)

    def _iterate_batches(self, length: int) -> Iterator[_Batch]:
        """Split large batches and concatenate small ones, to about ``length`` rows."""
        pending: list[_Batch] = []
        pending_row_count = 0
        for item in self._runtime.progress.track(self._start_pass()):
            if (batch := _unpack_batch(item)) is None:
                continue
            X, y, weights = self._check_batch(*batch)
            is_small = 2 * len(y) < length
            if is_small:
                block = read_block(X, slice(None))
                if not isinstance(self._batches, list | tuple):  # buffers may be reused
                    block, y = block.copy(), y.copy()
                pending.append(_Batch(block, y, weights))
                pending_row_count += len(y)
            if pending and (not is_small or 4 * pending_row_count >= 3 * length):
                yield _concatenate_batches(pending)
                pending, pending_row_count = [], 0
            if not is_small:
                for block_slice in split_range(len(y), length):
                    yield _Batch(read_block(X, block_slice), y[block_slice], weights[block_slice])
        if pending:
            yield _concatenate_batches(pending)

    def _start_pass(self) -> Iterator[Any]:
        batches, self._open_iterator = self._open_iterator or iter(self._batches), None
        return batches

    def _iterate_partitions(self) -> Partitions:
        for X, _, *weights in filter(None, map(_unpack_batch, self._start_pass())):
            yield self._check_features(X), weights[0] if weights else None

    def _check_features(self, X: Any) -> Features:
        features = check_features(X)
        if (feature_count := features.values.shape[1]) != self._feature_count:
            raise ValueError(
                f"A batch has {feature_count} features, but the first has {self._feature_count}."
            )
        if features.columns and self._columns:
            check_same_columns(self._columns, features.columns)
        return features

    def _check_batch(self, X: Any, y: Any, weights: Any = None) -> _Batch:
        features = self._check_features(X)
        check_index_order(features.index, y=y, sample_weight=weights)
        X = self.encoding.build_matrix(features)
        if self.label_names is not None:
            y, names = read_label_matrix(y)
            if not np.array_equal(names, self.label_names):
                raise ValueError("A batch's y has different columns from the first batch's y.")
        self.dtype = np.promote_types(self.dtype, X.dtype)
        n = X.shape[0]
        return _Batch(
            X.tocsr() if is_sparse(X) else X, check_labels(y, n), check_weights(weights, n)
        )

    def _summarize_block(self, X: Any, weights: Host, start: int) -> PartialStatistics:
        """Missing values are imputed with 0, which suffices for matching rows between passes."""
        backend, index = self._runtime.backend, start + np.arange(len(weights))
        if not self.has_missing_values:
            try:
                return summarize_block(backend, X, weights, index)
            except NonFiniteValueError as error:
                if not (error.is_missing and self.encoding.allow_missing):
                    raise
                self.has_missing_values = True
        X = BlockImputer.from_runtime(self._runtime).impute(
            X, np.zeros(X.shape[1]), np.zeros(0, np.intp)
        )
        return summarize_block(backend, X, weights, index)

    def _recode_labels(self, labels: EncodedLabels) -> Host:
        """Encode ``labels`` by the classes of all batches. An unknown label gets −1."""
        class_indices = np.searchsorted(self._classes, labels.values).clip(
            max=len(self._classes) - 1
        )
        return np.where(self._classes[class_indices] == labels.values, class_indices, -1).astype(
            np.int32
        )[labels.codes]


def _unpack_batch(batch: Any) -> Any:
    """Return the batch, or None if it has no rows."""
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise TypeError(
            f"Each batch must be (X, y) or (X, y, weights), not {type(batch).__name__}."
        )
    batch = align_rows(batch[0], **dict(zip(("y", "sample_weight"), batch[1:], strict=False)))
    is_empty = all(getattr(part, "shape", (1,))[:1] == (0,) for part in batch[:2])
    return None if is_empty else batch


def _concatenate_batches(batches: list[_Batch]) -> _Batch:
    X, y, weights = map(list, zip(*batches, strict=True))
    return _Batch(stack_rows(X), _concatenate_labels(y), np.concatenate(weights))


def _concatenate_labels(parts: list[Host]) -> Host:
    """Use object dtype for numbers mixed with text, which NumPy would silently cast to text."""
    is_mixed = len({part.dtype.kind in "biuf" for part in parts}) > 1
    return np.concatenate(parts, dtype=object if is_mixed else None)


def _format_row_count_error(expected: int, actual: str) -> str:
    return (
        f"batches yielded {expected:,} rows on the first pass but {actual} on a later one. Every "
        "pass must yield the same rows: do not use a one-shot generator, or drop or resample rows."
    )
