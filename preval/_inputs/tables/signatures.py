"""Compute a checksum of each row, to detect a change of row order between two computations."""

import zlib
from typing import Any

import numpy as np

from preval._inputs.tables.readers import ArrayTable, open_column, open_table
from preval._utils.arrays import is_sparse
from preval._utils.types import Host
from preval.backend._devices import to_host

_TOLERANCE = 0.02  # of the signatures' standard deviation: above rounding, below a permutation


@np.errstate(all="ignore")
def compute_row_signatures(partition: Any) -> Host:
    """Return each row's sum of numbers and of hashes of other values."""
    table = open_table(partition) or open_column(partition)
    if table is None:
        values = partition.sum(axis=1) if is_sparse(partition) else to_host(partition)
        values = np.asarray(values.todense() if hasattr(values, "todense") else values)
        table = ArrayTable(values[:, None] if values.ndim == 1 else values)
    numeric_columns = sorted(set(range(table.shape[1])).difference(table.coded_columns))
    signatures = np.zeros(table.shape[0])
    if numeric_columns and table.shape[0]:
        numbers = table.read_numbers(slice(None), numeric_columns, np.dtype(np.float64))
        signatures += np.nan_to_num(numbers, posinf=0, neginf=0).sum(axis=1)
    for index in table.coded_columns:
        column = table.read_coded(index)
        hashes = [zlib.crc32(ascii(value).encode()) / 2**32 for value in column.values]
        signatures += column.expand(np.array(hashes), 0)
    return signatures


@np.errstate(all="ignore")
def have_same_signatures(expected: Host, actual: Host) -> bool:
    if expected.shape != actual.shape:
        return False
    return not len(actual) or np.allclose(actual, expected, 1e-12, _TOLERANCE * expected.std())
