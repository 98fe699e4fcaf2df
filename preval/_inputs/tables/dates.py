"""Read dates, times of day and durations as seconds."""

import datetime
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.tables.table import Table
from preval._inputs.tables.text import is_missing_marker, normalize_value
from preval._utils.types import Host

_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.UTC)
# The year comes first, so the order of month and day is unambiguous.
_DATE = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)(?:[T ]\s*(\d\d?):(.+))?", re.IGNORECASE)
_MONTH = re.compile(r"((?:19|20)\d\d)[-/](\d\d)")
_BASIC_DATE = re.compile(r"(?:19|20)\d{6}(?:T\d{4}.*)?|\d{4}-W\d\d(?:-\d)?")
_TIME = re.compile(r"(\d\d?):(\d\d.*)")
_ZONE = re.compile(r"\s*(?:UTC|z)$|\s+([+-]\d\d:?\d\d)$")


class Seconds(NamedTuple):
    kind: str | None
    """"date", "time" or "duration", or None if every value is missing."""
    values: Host
    """For each row, seconds since 1970 in UTC, since midnight, or elapsed. NaN if missing."""


def read_seconds(table: Table, index: int) -> Seconds | None:
    """Return None unless the column's values are missing or all of one temporal kind."""
    if (values := table.read_temporal(index)) is not None:
        return Seconds(*_convert_numpy(values))
    if (key := ("seconds", index)) not in table.parsed:
        table.parsed[key] = _parse_column(table, index)
    seconds: Seconds | None = table.parsed[key]
    return seconds


def parse_temporal(value: Any) -> tuple[str | None, float] | None:
    """Return the kind and the seconds of one value, or None if it is not temporal or missing."""
    if isinstance(value, str) and value[4:5] == value[7:8] == "-" and value[10:11] in "T ":
        with suppress(ValueError):  # strict ISO 8601 needs no normalization
            return "date", _convert_datetime(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        kind, seconds = _convert_numpy(np.array(value))
        return None if np.isnan(seconds) else kind, float(seconds)
    if getattr(value, "ndim", 0):
        return None
    text = normalize_value(value)
    if text is None or is_missing_marker(text):
        return None, np.nan
    if isinstance(value, datetime.timedelta):
        return "duration", value.total_seconds()
    text = _ZONE.sub(lambda zone: zone[1] or "Z", text)
    try:
        if isinstance(value, datetime.time) or _TIME.fullmatch(text):
            padded = "0" * (text[1] == ":") + text
            return "time", _convert_datetime(f"1970-01-01T{padded}") % 86400
        return "date", _convert_datetime(_standardize_date(text))
    except ValueError:
        return None


def _parse_column(table: Table, index: int) -> Seconds | None:
    column, kinds = table.read_coded(index), set()
    seconds = np.full(len(column.values), np.nan)
    for code in column.list_used_codes():
        if (parsed := parse_temporal(column.values[code])) is None:
            return None
        kind, seconds[code] = parsed
        kinds.add(kind)
    kinds.discard(None)
    if len(kinds) > 1:
        return None
    return Seconds(kinds.pop() if kinds else None, column.expand(seconds, np.nan))


def _convert_numpy(values: Host) -> tuple[str, Host]:
    is_date = values.dtype.kind == "M"
    elapsed = values.astype("M8[us]") - np.datetime64(0, "us") if is_date else values
    return "date" if is_date else "duration", elapsed / np.timedelta64(1, "s")


def _standardize_date(text: str) -> str:
    """Return text that ``fromisoformat`` reads, or raise ValueError."""
    if match := _DATE.fullmatch(text):
        year, _, month, day, hour, rest = match.groups()
        return f"{year}-{month:0>2}-{day:0>2}" + (f"T{hour:0>2}:{rest}" if hour else "")
    if match := _MONTH.fullmatch(text):
        return f"{match[1]}-{match[2]}-01"
    if _BASIC_DATE.fullmatch(text):
        return text
    raise ValueError(text)


def _convert_datetime(text: str) -> float:
    timestamp = datetime.datetime.fromisoformat(text)
    return (timestamp - (_EPOCH if timestamp.tzinfo is None else _UTC_EPOCH)).total_seconds()
