"""Read a column that has a vector in each row, such as an embedding."""

from typing import Any, NamedTuple

import numpy as np

from preval._inputs.tables.table import CodedColumn
from preval._inputs.tables.text import normalize_value, quote_value
from preval._utils.arrays import get_float_dtype
from preval._utils.types import Host
from preval.backend._devices import to_host


class Vectors(NamedTuple):
    term_count: int

    def get_term_names(self, name: str) -> list[str]:
        return [f"{name}[{index}]" for index in range(self.term_count)]


def find_vector_length(column: CodedColumn) -> int | None:
    """Return the length of the column's first value, or None if that is not a vector."""
    first = next((value for value in column.values if _is_present(value)), None)
    return len(first) if first is not None and _is_vector(first) else None


def read_vectors(column: CodedColumn, length: int, name: Any) -> Host:
    """Return (rows, length) numbers. A row without a vector is all NaN."""
    values: Any = column.values
    is_matrix = getattr(values, "shape", None) == (len(column.codes), length)
    if is_matrix and values.dtype.kind in "biuf":
        return np.asarray(values)
    missing, vectors = np.full(length, np.nan, np.float32), []
    for value in values:
        vector = np.asarray(to_host(value)) if _is_present(value) else missing
        if vector.shape != (length,) or not (vector.dtype == object or np.can_cast(vector, "g")):
            raise ValueError(
                f"Column {name!r} of X must contain numeric vectors, all of one length; got "
                f"{quote_value(value)}, expected length {length}."
            )
        vectors.append(vector)
    vectors.append(missing)  # for the code −1
    dtype = np.result_type(*{get_float_dtype(vector.dtype) for vector in vectors})
    try:
        return np.array([vectors[code] for code in column.codes.tolist()], dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Column {name!r} of X must contain numeric vectors: {error}") from None


def _is_present(value: Any) -> bool:
    return bool(len(value) if _is_vector(value) else normalize_value(value))


def _is_vector(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
