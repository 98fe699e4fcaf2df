"""Infer whether a text column is numeric or categorical. Raise ValueError if it is ambiguous."""

import re
from collections import defaultdict
from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple

from preval._inputs.tables.dates import parse_temporal
from preval._inputs.tables.numbers import DECIMAL, NUMBER
from preval._inputs.tables.text import is_missing_marker, quote_value

MAX_VERSION_COUNT = 50
"""Above this many distinct values, 3.1 and 3.10 are inconsistently formatted decimals."""

_FORMATTED_DIGITS = (
    r"\d{1,3}(?:[,.'’\s]\d{2,3})*[,.'’\s]\d{3}(?:[.,]\d+)?|\d+(?:[.,]\d*)?(?:e[+-]?\d+)?|[.,]\d+"
)
_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF)"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},?\s)?"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s?[ap]m)?(?:\s?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?))?"
_ORDINAL = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_DAY = (
    r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/.]\d{1,2}[-/.](?:\d\d){1,2}|(?:19|20)\d\d[-/][01]\d"
    rf"|{_ORDINAL}[-/\s]?{_MONTH},?[-/\s]?(?:\d\d){{1,2}}|{_MONTH}[-\s](?:{_ORDINAL},?\s)?\d{{4}}"
)
_PATTERNS = {
    "number": NUMBER,
    "boolean": "true|false",
    "date": rf"{_WEEKDAY}(?:{_DAY})(?:,?[t\s]{_TIME})?|{_TIME}",
    # 1,5 or 1 200 or $12 or (3.5) or 40%
    "formatted": (
        rf"['(]?[+−–-]?(?:{_CURRENCY}\s?)?-?(?:{_FORMATTED_DIGITS})(?:\s?(?:%|{_CURRENCY}))?[)-]?"
    ),
    # <0.01 or 70 kg, but also intervals and names, such as <30 or 36 months
    "qualified": rf"[<>≤≥~]=?\s?-?(?:{DECIMAL})|-?(?:(?:{DECIMAL})\s|\d+\.\d+)[^\s\d]{{1,8}}",
}
_FORMAT = re.compile("|".join(f"(?P<{k}>{v})" for k, v in _PATTERNS.items()), re.IGNORECASE)
_VERSION = re.compile(r"\d+(?:\.\d+)*")
_DOTTED_DATE = re.compile(r"\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d|\d{4}\.\d\d?\.\d\d?")
_THOUSANDS = re.compile(r"\d{1,3}(?:\.\d{3})*")
_WITH_UNIT = re.compile(r"\d+[a-z+]{1,4}")

# Under this fraction, of the values and of the rows, a format is a coincidence, as in hex keys.
_MIN_FORMAT_FRACTION = 1 / 3
_MAX_INTERVAL_COUNT = 20
_MIN_ROWS_PER_CODE = 10  # above this, one-hot encoding costs little even for quantities
_MAX_CODE_DENSITY = 0.1  # of the integers in their range: years and heights are denser


class ColumnType(NamedTuple):
    is_categorical: bool
    warning: str | None = None


def infer_column_type(row_counts: Mapping[str, int], has_missing: bool, name: Any) -> ColumnType:
    """``row_counts`` counts each normalized value that is not missing."""
    counts = {text: count for text, count in row_counts.items() if not is_missing_marker(text)}
    if not counts:  # markers alone are categories if the column is not constant
        return ColumnType(len(row_counts) + has_missing > 1)
    if _are_versions(counts):
        return ColumnType(True)
    by_format: dict[str | None, list[str]] = defaultdict(list)
    for text in counts:
        match = _FORMAT.fullmatch(text)
        by_format[match and match.lastgroup].append(text)
    formats, are_padded = set(by_format), _are_zero_padded(by_format["number"])
    if formats <= {"number", "boolean"}:
        if are_padded or not _resemble_codes(counts):
            return ColumnType(are_padded)
        return _resolve_codes(counts, len(counts) < len(row_counts), name)

    def are_frequent(*formats: str) -> bool:
        texts = [text for format_name in formats for text in by_format[format_name]]
        row_fraction = sum(map(counts.__getitem__, texts)) / sum(counts.values())
        return max(len(texts) / len(counts), row_fraction) >= _MIN_FORMAT_FRACTION

    if are_frequent("date"):
        invalid = next((text for text in counts if not parse_temporal(text)), next(iter(counts)))
        raise ValueError(describe_invalid_date(name, invalid))
    looks_numeric = (
        (by_format["number"] and not are_padded and not _are_identifiers(by_format, counts))
        or are_frequent("formatted")
        or len(by_format["qualified"]) > _MAX_INTERVAL_COUNT
    )
    if looks_numeric and are_frequent("number", "formatted", "qualified"):
        numbers = set(by_format["number"])
        invalid = next(text for text in counts if text not in numbers)
        raise ValueError(
            f"Column {name!r} of X looks numeric, but contains {quote_value(invalid)}, which is "
            "not a plain number. Convert such values to plain numbers or missing values, or give "
            "the column a categorical type if its values are categories."
        )
    return ColumnType(True)


def describe_invalid_date(name: Any, value: Any) -> str:
    return (
        f"Column {name!r} of X contains dates or times, but {quote_value(value)} is not an "
        "ISO 8601 value of the same kind as the others. Give the column a date type, as "
        "with pandas.to_datetime(column, format=...), or write it as 2020-04-03 or 14:30."
    )


def _are_zero_padded(numbers: list[str]) -> bool:
    """Postcodes and keys keep leading zeros, and quantities do not."""
    is_padded = any(len(text) > 1 and text.startswith("0") for text in numbers)
    return is_padded and all(text.isdigit() and len(text) == len(numbers[0]) for text in numbers)


def _resemble_codes(counts: Mapping[str, int]) -> bool:
    """Return whether the values are recurring integers of one length that are not round."""
    length = len(next(iter(counts)))
    if length < 3 or not all(text.isdecimal() and len(text) == length for text in counts):
        return False
    if 2 * sum(count == 1 for count in counts.values()) >= sum(counts.values()):
        return False
    if len(counts) == 1 or all(text.endswith(("0", "5")) for text in counts):
        return False
    return length > 4 or len(counts) < _MAX_CODE_DENSITY * (int(max(counts)) - int(min(counts)))


def _resolve_codes(counts: Mapping[str, int], has_markers: bool, name: Any) -> ColumnType:
    """A marker such as NA explains why numbers were read as text, so they stay numbers."""
    if not has_markers and sum(counts.values()) >= _MIN_ROWS_PER_CODE * len(counts):
        return ColumnType(True)
    return ColumnType(
        not has_markers,
        f"Column {name!r} of X contains text such as {quote_value(next(iter(counts)))}, which may "
        f"be codes or quantities. It was read as {'quantities' if has_markers else 'codes'}. Give "
        "it a categorical or a numeric type.",
    )


def _are_versions(counts: Mapping[str, int]) -> bool:
    if not all(map(_VERSION.fullmatch, counts)):
        return False
    if any(text.count(".") > 1 for text in counts):
        return not any(
            all(map(pattern.fullmatch, counts)) for pattern in (_DOTTED_DATE, _THOUSANDS)
        )
    # Decimals are printed with a fixed number of digits, or without trailing zeros.
    minors = [text.partition(".")[2] for text in counts if "." in text]
    return (
        len(counts) <= MAX_VERSION_COUNT
        and any(len(minor) == 1 for minor in minors)
        and any(len(minor) > 1 and minor.endswith("0") for minor in minors)
        and not any(len(minor) > 1 and minor.startswith("0") for minor in minors)
    )


def _are_identifiers(by_format: Mapping[str | None, list[str]], counts: Mapping[str, int]) -> bool:
    """Return whether digits among other text are serial numbers, as in 40712 and KX 40713."""
    numbers = by_format["number"]
    serial_numbers = [
        text
        for text in by_format[None]
        if any(map(str.isdigit, text)) and not _WITH_UNIT.fullmatch(text)
    ]
    if not all(map(str.isdigit, numbers)) or 2 * len(serial_numbers) <= len(counts) - len(numbers):
        return False
    are_unique = len(numbers) > 0.9 * sum(map(counts.__getitem__, numbers))
    return are_unique or (len(serial_numbers) > 1 and median(map(len, numbers)) >= 4)
