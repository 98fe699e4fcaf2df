"""Read numbers from a column of text or Python objects."""

import re
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from preval._inputs.tables.table import Table
from preval._inputs.tables.text import (
    BOOLEANS,
    PANDAS_MARKERS,
    is_missing_marker,
    normalize_value,
    quote_value,
)
from preval._utils.types import Host

DECIMAL = r"\d+(?:\.\d*)?|\.\d+"
NUMBER = rf"[+-]?(?:(?:{DECIMAL})(?:[eE][+-]?\d+)?|(?-i:inf|Inf|Infinity))"

_NUMBER = re.compile(NUMBER)
_NUMERALS = re.compile(r"[-+.0-9eEnNa \n]+")  # float() alone also takes "1_000" and "INF"
_AS_NAN = dict.fromkeys([None, "", "?", *PANDAS_MARKERS], "nan")


def parse_numerals(table: Table, index: int) -> Host | None:
    """Convert a column's distinct values in one call, or return None unless all are numerals."""
    if (key := ("numerals", index)) not in table.parsed:
        table.parsed[key] = None
        try:
            values = table.read_coded(index).values
            if _NUMERALS.fullmatch(_AS_NAN.get(values[0], values[0])):
                texts: list[Any] = [*map(_AS_NAN.get, values, values)]
                if _NUMERALS.fullmatch("\n".join(texts)):
                    table.parsed[key] = np.array(texts, np.float64)
        except (IndexError, TypeError, ValueError):
            pass
    numbers: Host | None = table.parsed[key]
    return numbers


def parse_numbers(table: Table, index: int) -> Host:
    """Return a number for each row, with NaN for missing values and their markers."""
    column = table.read_coded(index)
    if (numbers := parse_numerals(table, index)) is not None:
        return column.expand(numbers, np.nan)
    numbers = np.full(len(column.values), np.nan)
    for code in column.list_used_codes():
        value = column.values[code]
        text = (
            str(value) if isinstance(value, np.ndarray) and value.ndim else normalize_value(value)
        )
        if text is None or is_missing_marker(text):
            continue
        if isinstance(value, Real | Decimal) and not isinstance(value, np.timedelta64):
            numbers[code] = value
        elif (boolean := BOOLEANS.get(text.title())) is not None:
            numbers[code] = boolean
        elif _NUMBER.fullmatch(text):
            numbers[code] = float(text)
        else:
            raise ValueError(
                f"Column {table.get_name(index)!r} of X contains {quote_value(text)}, of type "
                f"{type(value).__name__}, but was numeric before. Convert such values to plain "
                "numbers or missing values."
            )
    return column.expand(numbers, np.nan)
