"""Normalize table values, so that they match across libraries and common spellings."""

import re
import unicodedata
from typing import Any

from preval._utils.arrays import is_missing

PANDAS_MARKERS = "NA", "N/A", "n/a", "NULL", "null", "None", "#N/A", "<NA>"
"""Common strings that ``pandas.read_csv`` reads as missing and polars reads as text."""

MISSING_MARKERS = frozenset(
    [marker.lower() for marker in PANDAS_MARKERS]
    + ["", "nan", "-nan", "nat", "n.a.", "n.a", "#na", "#n/a n/a", "#null!", "(null)", "nil", r"\n"]
    + ["?", ".", "-", "--", "–", "—", "missing", "unknown", "1.#ind", "-1.#ind", "1.#qnan"]
    + ["-1.#qnan", "0000-00-00", "0000-00-00 00:00:00"]
)
"""In lower case. They are missing values among numbers or dates, and levels among categories."""

BOOLEANS = {"True": 1.0, "False": 0.0}

_INTEGRAL_FLOAT = re.compile(r"-?\d+\.0")
_WORD = re.compile(r"[^\W_]+")
_CANONICAL = {
    **dict.fromkeys(["", "nan", "NaN"]),
    **dict.fromkeys(["true", "TRUE"], "True"),
    **dict.fromkeys(["false", "FALSE"], "False"),
}
_MAX_QUOTED_LENGTH = 60


def normalize_value(value: Any) -> str | None:
    """Return the text by which a value is matched, or None if it is missing."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value).strip()
    elif is_missing(value):
        return None
    else:
        text = str(value)
    if text.endswith(".0") and _INTEGRAL_FLOAT.fullmatch(text):  # NaN turns integers into floats
        return text[:-2]
    return _CANONICAL.get(text, text)


def fold_spelling(text: str) -> str:
    """Return a key that is equal for the common spellings of a word or a code."""
    if text.isdigit():  # a code that is read as a number loses its leading zeros
        return text.lstrip("0")
    key = " ".join(unicodedata.normalize("NFKC", text).removesuffix(".").split())
    # Case distinguishes short codes and genotypes, as in "mM" or "AaBb".
    is_word = len(key) > 2 or key.lower() == "no"
    is_usual_case = (
        key.isupper()
        or key.islower()
        or all(word[1:] == word[1:].lower() for word in _WORD.findall(key))
    )
    return key.casefold() if is_word and is_usual_case else key


def is_missing_marker(text: str | None) -> bool:
    return text is None or text.lower() in MISSING_MARKERS


def quote_value(value: Any) -> str:
    text = str(value)
    return repr(text if len(text) <= _MAX_QUOTED_LENGTH else text[:_MAX_QUOTED_LENGTH] + "…")
