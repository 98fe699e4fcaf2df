"""Impute and report missing numeric values, which are represented as NaN."""

import warnings
from typing import Any, NoReturn

import numpy as np

from preval._utils.arrays import get_float_dtype, is_sparse
from preval._utils.types import Host
from preval.backend._devices import to_host

MIN_MISSING_COUNT = 5
"""The minimum number of missing values from which an indicator's effect is estimated."""

MIN_WARNING_ROWS = 20  # in fewer rows, all values may be missing by chance


class NonFiniteValueError(ValueError):
    """A missing or infinite value. ``args`` is (is_missing, row, column[, column name])."""

    def __str__(self) -> str:
        is_missing, row, column, *name = self.args
        location = f"at row {row}, column {column}" + (f" ({name[0]!r})" if name else "")
        if not is_missing:
            return f"X contains infinity {location}. Replace it with a finite number or NaN."
        return (
            f"X contains NaN or a missing value {location}. Impute or drop such values first, or "
            "fit a PreVal with missing='impute'."
        )

    @property
    def is_missing(self) -> bool:
        return bool(self.args[0])


def raise_non_finite_error(block: Any, rows: Host, first_column: int = 0) -> NoReturn:
    """Raise for the first non-finite entry of ``block``, or for overflow if there is none."""
    if is_sparse(block):
        entries = block.tocoo()
        is_non_finite = ~np.isfinite(entries.data)
        values = entries.data[is_non_finite]
        row_indices, column_indices = (entries.row[is_non_finite], entries.col[is_non_finite])
    else:
        block = to_host(block)
        row_indices, column_indices = np.nonzero(~np.isfinite(block))
        values = block[row_indices, column_indices]
    if not len(values):
        raise ValueError("X contains values so large that they overflow float64. Rescale it.")
    row, column = int(rows[row_indices[0]]), first_column + int(column_indices[0])
    raise NonFiniteValueError(bool(np.isnan(values[0])), row, column)


def impute_sparse(block: Any, fill_values: Host, indicator_columns: Host) -> Any:
    """Return an imputed copy of a CSR or CSC block, with missing-value indicators appended."""
    from scipy import sparse

    imputed = block.astype(get_float_dtype(block.dtype))
    indicators = imputed[:, indicator_columns]
    missing_indices = np.flatnonzero(np.isnan(imputed.data))
    if imputed.format == "csr":
        columns = imputed.indices[missing_indices]
    else:
        columns = imputed.indptr.searchsorted(missing_indices, "right") - 1
    imputed.data[missing_indices] = fill_values[columns]
    indicators.data = np.isnan(indicators.data).astype(imputed.dtype)
    indicators.eliminate_zeros()
    return (
        sparse.hstack([imputed, indicators], imputed.format) if len(indicator_columns) else imputed
    )


def warn_if_all_missing(names: list[Any], row_count: int) -> None:
    """Warn about columns that were complete in training and are missing from every row."""
    if names and row_count >= MIN_WARNING_ROWS:
        warnings.warn(
            f"Columns {names[:5]} of X had no missing values in training, but are missing from all "
            f"{row_count:,} rows. They are imputed with their training means. Check how X was "
            "loaded or joined.",
            stacklevel=2,
        )
