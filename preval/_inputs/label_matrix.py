"""Read a 0/1 matrix of labels, and pack each row into one key."""

from typing import Any, NamedTuple

import numpy as np

from preval._inputs.encoding import Encoding
from preval._inputs.features import check_features, read_block
from preval._utils.arrays import is_sparse, split_range
from preval._utils.indicators import from_keys, unpack_indicators, view_as_keys
from preval._utils.types import Host
from preval.backend._devices import to_host

_CHUNK_ENTRIES = 1 << 19


class LabelMatrix(NamedTuple):
    keys: Host
    """For each row, its bit-packed labels, then its missing-value mask if y has missing values."""
    names: Host
    """A frame's column labels, or else the column indices."""


def is_label_matrix(y: Any) -> bool:
    shape = getattr(y, "shape", None)
    if (
        shape is None
        and isinstance(y, list | tuple)
        and len(y)
        and isinstance(y[0], list | tuple | np.ndarray)
    ):
        shape = len(y), len(y[0]) if np.ndim(y[0]) else 0
    return shape is not None and len(shape) == 2 and shape[1] > 1


def read_label_matrix(y: Any) -> LabelMatrix:
    try:
        features = check_features(y)
        Y = Encoding(features.values.shape[1], features.columns, {}, True).build_matrix(features)
    except (TypeError, ValueError) as error:
        reason = str(error).replace("X", "y")
        raise ValueError(f"A multilabel y must be a matrix of 0 and 1. {reason}") from None
    (n, k), positive_blocks, missing_blocks = Y.shape, [], []
    names = np.arange(k) if features.columns is None else np.fromiter(features.columns, object, k)
    Y = Y.tocsr() if is_sparse(Y) else Y
    for rows in split_range(n, _CHUNK_ENTRIES // k):
        block = to_host(read_block(Y, rows))
        block = block.toarray() if is_sparse(block) else block
        is_positive, is_missing = block == 1, block != block
        if not (is_valid := is_positive | is_missing | (block == 0)).all():
            row, column = np.argwhere(~is_valid)[0]
            raise ValueError(
                f"Multilabel y must contain 0, 1 or missing values; got {block[row, column]} at "
                f"row {rows.start + row}, column {names.tolist()[column]!r}. For several targets "
                "with other classes, use preval.fit_many."
            )
        positive_blocks.append(np.packbits(is_positive, axis=1))
        missing_blocks.append(np.packbits(is_missing, axis=1))
    has_missing = any(block.any() for block in missing_blocks)
    parts = [positive_blocks, missing_blocks] if has_missing else [positive_blocks]
    return LabelMatrix(view_as_keys(np.hstack([*map(np.concatenate, parts)])), names)


def split_label_keys(keys: Host, k: int) -> tuple[Host, Host | None]:
    """Return the bit-packed labels, and the bit-packed missing-value mask or None."""
    byte_count = -(-k // 8)
    if keys.itemsize <= byte_count:
        return from_keys(keys, byte_count), None
    packed = from_keys(keys, 2 * byte_count)
    return packed[:, :byte_count], packed[:, byte_count:]


def unpack_label_matrix(matrix: LabelMatrix) -> Host:
    """Return (n, k) zeros and ones, and −1 where a label is missing."""
    k = len(matrix.names)
    indicators, missing = split_label_keys(matrix.keys, k)
    labels = unpack_indicators(indicators, k).view(np.int8)
    return (labels if missing is None else labels - unpack_indicators(missing, k).view(np.int8)).T


def check_same_labels(matrix: LabelMatrix, shape: tuple[int, ...], names: Host) -> None:
    keys, actual_names = matrix
    if (len(keys), len(actual_names)) != shape:
        raise ValueError(
            f"y has shape {len(keys), len(actual_names)}, but the predictions have shape {shape}."
        )
    if actual_names.dtype == names.dtype and not np.array_equal(actual_names, names):
        raise ValueError("y's column labels must equal classes_, in the same order.")


def compute_exact_matches(y: Any, predicted: Host, names: Host) -> Host:
    """Return a mask of the rows whose non-missing labels all equal ``predicted``."""
    matrix = read_label_matrix(y)
    check_same_labels(matrix, predicted.shape, names)
    indicators, missing = split_label_keys(matrix.keys, len(names))
    errors = indicators ^ np.packbits(predicted > 0, axis=1)
    return np.asarray(~(errors if missing is None else errors & ~missing).any(axis=1))
