"""Choose the levels of a categorical column, and match values to them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from preval._inputs.missing_values import MIN_MISSING_COUNT
from preval._inputs.tables.table import CodedColumn
from preval._inputs.tables.text import PANDAS_MARKERS, fold_spelling, normalize_value
from preval._utils.types import Host

UNSEEN, MISSING = -1, -2
"""Lookup results that are not term indices."""

_MIN_SINGLETON_COUNT = 5  # the minimum for estimating the effect of an unseen level
_MIN_WEIGHT_FRACTION = 0.05  # in a table of counts, one row can be a frequent level


@dataclass(frozen=True)
class Levels:
    """The terms of a categorical column: one for each name, then the rare and the missing term."""

    names: list[str]
    aliases: dict[str, int]
    """Other spellings, with their term index or MISSING."""
    has_rare_term: bool
    has_missing_term: bool
    had_missing: bool
    unseen_term: int
    """The term of every other value, or −1."""
    singleton_fraction: float
    """The fraction of non-missing training rows whose level occurred once."""

    @property
    def term_count(self) -> int:
        return len(self.names) + self.has_rare_term + self.has_missing_term

    @property
    def missing_term(self) -> int:
        """The term of a missing value, or −1."""
        return self.term_count - 1 if self.has_missing_term else self.aliases.get("", -1)

    @cached_property
    def spellings(self) -> dict[str, int]:
        return self.aliases | {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _folded_spellings(self) -> dict[str, int]:
        return {fold_spelling(text): index for text, index in self.spellings.items() if text}

    def get_term_names(self, name: str) -> list[str]:
        return (
            [f"{name}={level}" for level in self.names]
            + [f"{name} is rare"] * self.has_rare_term
            + [f"{name} is missing"] * self.has_missing_term
        )

    def find_level(self, value: Any) -> int:
        """Return the value's term index, UNSEEN or MISSING."""
        if (text := normalize_value(value)) is None:
            return MISSING
        if (index := self.spellings.get(text)) is not None:
            return index
        return self._folded_spellings.get(fold_spelling(text), UNSEEN) if self.spellings else UNSEEN

    def find_levels(self, column: CodedColumn) -> Host:
        """Return ``find_level`` of each row."""
        indices = np.full(len(column.values), MISSING, np.int32)
        used_codes = column.list_used_codes()
        indices[used_codes] = [self.find_level(column.values[code]) for code in used_codes]
        return column.expand(indices, MISSING)


def choose_levels(
    row_counts: Counter[str],
    weights: Counter[str],
    raw_spellings: Mapping[str, str | None],
    missing_count: int,
    merge_spellings: bool,
) -> Levels:
    """Give each repeated level a term. Singletons may be personal data, and are not stored.

    ``raw_spellings`` maps the strings that normalization changed to their result.
    """
    texts, total_row_count = list(row_counts), row_counts.total()
    if merge_spellings:
        row_counts, weights = _merge_spellings(row_counts, weights)
    # With few rows, even an identifier has a large fraction of the weight.
    fraction = max(_MIN_WEIGHT_FRACTION, 1.5 / (total_row_count + missing_count or 1))
    min_weight = max(fraction * weights.total(), 2)
    names = sorted(
        text
        for text, count in row_counts.items()
        if count > 1 or (weights[text] >= min_weight and weights[text] % 1 == 0)
    )
    singleton_count = len(row_counts) - len(names)
    has_rare_term = singleton_count >= _MIN_SINGLETON_COUNT or not names
    names, aliases = _add_float_spellings(names)
    if missing_count:
        aliases |= dict.fromkeys(PANDAS_MARKERS, MISSING)
    elif markers := set(PANDAS_MARKERS).intersection(names):
        aliases[""] = names.index(min(markers))
    levels = Levels(
        names,
        aliases,
        has_rare_term,
        missing_count >= MIN_MISSING_COUNT,
        missing_count > 0,
        len(names) if has_rare_term else -1,
        singleton_count / (total_row_count or 1),
    )
    # ONNX matches text exactly, so it needs every training spelling of the levels.
    variants = [*raw_spellings, *(text for text in texts if text not in levels.spellings)]
    variant_indices = {text: levels.find_level(text) for text in variants if text}
    aliases = aliases | {text: index for text, index in variant_indices.items() if index != UNSEEN}
    return replace(levels, aliases=aliases)


def _merge_spellings(
    row_counts: Counter[str], weights: Counter[str]
) -> tuple[Counter[str], Counter[str]]:
    """Count "male" and "MALE." as "Male", if that is the most frequent of them."""
    keys = {text: fold_spelling(text) for text in row_counts if not text.isdigit()}
    if len(set(keys.values())) == len(keys):
        return row_counts, weights
    row_counts, weights, representatives = row_counts.copy(), weights.copy(), dict[str, str]()
    for text in sorted(keys, key=lambda text: (-row_counts[text], text)):
        if (representative := representatives.setdefault(keys[text], text)) != text:
            row_counts[representative] += row_counts.pop(text)
            weights[representative] += weights.pop(text)
    return row_counts, weights


def _add_float_spellings(names: list[str]) -> tuple[list[str], dict[str, int]]:
    """Return the names, and aliases that match each fraction in both float32 and float64."""
    names, aliases, existing_names = list(names), dict[str, int](), set(names)
    for index, name in enumerate(names):
        try:
            number = float(name) if "." in name or "e-" in name else 0.0
        except ValueError:
            continue
        if not abs(number) < 2**23 or number.is_integer():
            continue
        rounded = np.float32(number)
        if float(rounded) == number and name == repr(number):  # 0.10000000149011612 is 0.1
            shortest = repr(float(str(rounded)))
            names[index] = name if shortest in existing_names else shortest
        for text in (name, repr(number), repr(float(rounded)), str(rounded)):
            if text != names[index]:
                aliases.setdefault(text, index)
    return names, aliases
