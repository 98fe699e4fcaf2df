"""Validate the per-row vectors: labels, weights and groups."""

import sys
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from preval._utils.arrays import is_instance, is_missing, is_sparse
from preval._utils.types import Host
from preval.backend._devices import to_host


class EncodedLabels(NamedTuple):
    values: Host
    """The distinct values, sorted."""
    codes: Host
    """Each row's index into ``values``, as int32."""


def check_labels(y: Any, row_count: int) -> Host:
    if y is None:
        raise ValueError("This classifier requires y to be passed, but the target y is None.")
    labels = _check_vector(y, "y", row_count)
    if labels.dtype.kind in "fc":
        _check_no_missing(~np.isfinite(labels), "y")
        _check_discrete(labels)
    return labels


def encode_labels(labels: Host) -> EncodedLabels:
    encoded = _encode_vector(labels, "y")
    if labels.dtype.kind == "O":
        _check_discrete(np.array([v for v in encoded.values if isinstance(v, float)]))
    return encoded


def encode_groups(groups: Any, row_count: int) -> Host | None:
    if groups is None:
        return None
    return _encode_vector(_check_vector(groups, "groups", row_count), "groups").codes


def check_weights(sample_weight: Any, row_count: int) -> Host:
    if sample_weight is None or isinstance(sample_weight, Real):
        weights = np.full(row_count, 1.0 if sample_weight is None else float(sample_weight))
    else:
        vector = _check_vector(sample_weight, "sample_weight", row_count)
        try:
            weights = vector.astype(
                np.float64, casting="unsafe" if vector.dtype == "O" else "same_kind"
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"sample_weight must contain real numbers: {error}") from None
    if sample_weight is not None and not (is_valid := np.isfinite(weights) & (weights >= 0)).all():
        row = int(is_valid.argmin())
        raise ValueError(
            f"sample_weight must be finite and not negative or NaN; row {row} has {weights[row]}."
        )
    return weights


def check_index_order(index: Any, **vectors: Any) -> None:
    """Raise ValueError if a pandas vector's index is a permutation of X's, which is ambiguous."""
    if index is None:
        return
    for name, vector in vectors.items():
        vector_index = get_pandas_index(vector)
        if (
            vector_index is None
            or (len(vector_index), vector_index.nlevels) != (len(index), index.nlevels)
            or vector_index.equals(index)
        ):
            continue
        if vector_index.isin(index).all() and index.isin(vector_index).all():
            pairs = enumerate(zip(vector_index, index, strict=True))
            row, (vector_label, x_label) = next(
                (row, pair) for row, pair in pairs if len({*pair}) > 1
            )
            raise ValueError(
                f"{name} has X's index in another order: its row {row} is {vector_label!r}, but "
                f"X's is {x_label!r}. To match rows by label, pass {name}.loc[X.index]. To match "
                f"them by position, pass {name}.to_numpy()."
            )


def get_pandas_index(value: Any) -> Any:
    has_index = is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame")
    is_dask_table = is_instance(value, "preval._inputs.tables.dask", "DaskTable")
    return value.index if has_index or is_dask_table else None


def compute_class_weights(class_weight: Any, classes: Host, class_totals: Host) -> Host:
    """Return each class's weight. ``class_totals`` is the total sample weight by class."""
    if not isinstance(class_weight, Mapping):  # "balanced"
        mean_total = class_totals.sum() / np.count_nonzero(class_totals)
        return np.asarray(mean_total / np.where(class_totals > 0, class_totals, mean_total))
    names = classes.tolist()
    unknown = [key for key in class_weight if key not in names]
    # A fold may lack a class, so an unknown key is an error only if some class has no key.
    if unknown and any(name not in class_weight for name in names):
        raise ValueError(f"class_weight has keys {unknown[:5]} that are not classes of y.")
    return np.array([class_weight.get(name, 1.0) for name in names], np.float64)


def _check_vector(values: Any, name: str, row_count: int) -> Host:
    if is_sparse(values):
        raise ValueError(f"{name} must be a dense vector, not a sparse matrix.")
    if is_instance(values, "numpy.ma", "MaskedArray"):
        _check_no_missing(np.ma.getmaskarray(values), name)
    if type(values).__module__.startswith("pyarrow"):
        values = _convert_arrow(values, name)
    try:
        vector = np.asarray(to_host(values))
    except ValueError:
        raise ValueError(
            f"{name} must have one value for each row, not multilabel lists."
        ) from None
    is_text = vector.dtype.kind == "U" and isinstance(values, list | tuple)
    if is_text and set(map(type, values)) - {str, np.str_}:  # NumPy cast 1 or NaN to str
        vector = np.array(values, object)
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
        if name == "y":
            _warn_column_vector()
    if vector.ndim != 1:
        raise ValueError(
            f"{name} should be a 1d array with one value for each row, but has shape "
            f"{vector.shape}."
        )
    if len(vector) != row_count:
        raise ValueError(
            f"Inconsistent lengths: X has {row_count} rows but {name} has {len(vector)}."
        )
    return vector


def _convert_arrow(values: Any, name: str) -> Any:
    """Check for nulls first, since NumPy converts a dictionary array's null to a value."""
    columns = values.columns if hasattr(values, "columns") else [values]
    for column in columns:
        if column.null_count:
            _check_no_missing(np.asarray(column.is_null()), name)
    return np.asarray(columns[0] if len(columns) == 1 else values)


def _warn_column_vector() -> None:
    """scikit-learn's estimator checks require this warning, in these words."""
    if exceptions := sys.modules.get("sklearn.exceptions"):
        message = "A column-vector y was passed when a 1d array was expected."
        warnings.warn(message, exceptions.DataConversionWarning, stacklevel=2)


def _encode_vector(vector: Host, name: str) -> EncodedLabels:
    if vector.dtype.kind == "O":
        return _encode_objects(vector, name)
    if vector.dtype.kind in "iu" and 0 <= vector.min() <= vector.max() <= len(vector):
        is_present = np.bincount(vector.astype(np.intp, copy=False)) > 0  # 10× faster than sorting
        codes = (is_present.cumsum(dtype=np.int32) - 1).take(vector)
        return EncodedLabels(
            np.flatnonzero(is_present).astype(vector.dtype.newbyteorder("=")), codes
        )
    _check_no_missing(vector != vector, name)
    values = np.unique(vector)
    return EncodedLabels(values, np.searchsorted(values, vector).astype(np.int32))


def _encode_objects(vector: Host, name: str) -> EncodedLabels:
    items = vector.tolist()
    try:
        distinct = set(items)
    except TypeError:
        raise ValueError(
            f"{name} must have one value for each row, not multilabel lists."
        ) from None
    if any(map(is_missing, distinct)):
        _check_no_missing(np.array([*map(is_missing, items)]), name)
    try:
        values = sorted(distinct)
    except TypeError:
        type_names = " and ".join(sorted({type(value).__name__ for value in distinct}))
        raise TypeError(f"{name} mixes values of type {type_names}. Use one type.") from None
    codes_by_value = {value: code for code, value in enumerate(values)}
    codes = np.fromiter(map(codes_by_value.__getitem__, items), np.int32, len(items))
    return EncodedLabels(np.fromiter(values, object, len(values)), codes)


def _check_no_missing(missing_mask: Host, name: str) -> None:
    if missing_mask.any():
        raise ValueError(
            f"{name} contains NaN, infinity or a missing value at row {missing_mask.argmax()}."
        )


def _check_discrete(values: Host) -> None:
    if values.dtype.kind == "c" or (values != np.round(values)).any():
        raise ValueError(
            "Unknown label type: y is continuous, but a classifier needs discrete class labels."
        )
