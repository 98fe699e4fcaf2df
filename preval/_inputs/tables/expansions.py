"""Choose and serialize the expansions of categorical, temporal and vector columns into terms."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from preval._inputs.tables.calendar import TemporalTerms
from preval._inputs.tables.inference import infer_column_type
from preval._inputs.tables.levels import Levels, choose_levels
from preval._inputs.tables.statistics import ColumnStatistics, TableStatistics
from preval._inputs.tables.text import is_missing_marker
from preval._inputs.tables.vectors import Vectors
from preval._utils.types import Host

Expansion = Levels | TemporalTerms | Vectors
Expansions = dict[int, Expansion]
"""By column index."""

_TYPES: dict[str, Any] = {"levels": Levels, "temporal": TemporalTerms, "vectors": Vectors}
_MIN_IGNORED_FRACTION = 0.9  # of the rows, in levels that occur once
_PRINTED_VECTOR = re.compile(r"(?:array\()?[\[(][-+.,\deEnaif\s]*\d[-+.,\deEnaif\s]*[\])].*", re.S)


class Diagnostics(NamedTuple):
    ignored_columns: dict[int, str]
    """By column index, the reason."""
    warnings: list[str]


def choose_expansions(
    summarize: Callable[[frozenset[int]], TableStatistics],
) -> tuple[Expansions, Diagnostics]:
    """``summarize`` reads all the table's partitions, and counts the given columns' values."""
    statistics = summarize(frozenset())
    if recounted_columns := frozenset(
        index for index, column in statistics.items() if column.needs_recount
    ):
        statistics = summarize(recounted_columns)
    expansions: Expansions = {}
    diagnostics = Diagnostics({}, [])
    for index, column in sorted(statistics.items()):
        if column.vector_length is not None:
            expansions[index] = Vectors(column.vector_length)
        elif column.temporal is not None:
            expansions[index] = TemporalTerms.from_statistics(column.temporal)
        elif column.is_complete and (levels := _infer_levels(column, diagnostics.warnings)):
            expansions[index] = levels
            if levels.singleton_fraction >= _MIN_IGNORED_FRACTION:
                diagnostics.ignored_columns[index] = _describe_ignored_column(column, levels)
        elif column.is_complete and all(map(is_missing_marker, column.row_counts)):
            diagnostics.ignored_columns[index] = "every value is missing"
    return expansions, diagnostics


def compute_term_starts(expansions: Expansions, column_count: int) -> Host:
    """Return each column's first term, and then the number of terms."""
    term_counts = np.ones(column_count + 1, np.intp)
    for index, expansion in expansions.items():
        term_counts[index] = expansion.term_count
    return np.asarray(term_counts.cumsum() - term_counts)


def serialize_expansions(expansions: Expansions) -> dict[int, tuple[Any, ...]]:
    """Return plain values, so that a stored model names no private class."""
    tags = {kind: tag for tag, kind in _TYPES.items()}
    return {index: (tags[type(e)], *_list_fields(e)) for index, e in expansions.items()}


def deserialize_expansions(stored: Mapping[int, tuple[Any, ...]]) -> Expansions:
    return {index: _TYPES[tag](*values) for index, (tag, *values) in stored.items()}


def _list_fields(expansion: Expansion) -> list[Any]:
    if isinstance(expansion, Levels):
        return [getattr(expansion, field.name) for field in fields(Levels)]
    return list(expansion)


def _infer_levels(column: ColumnStatistics, warnings: list[str]) -> Levels | None:
    """Return None for numbers that are stored as text."""
    missing_count = column.row_counts.pop(None, 0)
    if not column.is_categorical:
        column_type = infer_column_type(column.row_counts, missing_count > 0, column.name)
        if column_type.warning:
            warnings.append(column_type.warning)
        if not column_type.is_categorical:
            return None
    return choose_levels(
        column.row_counts,
        column.weights,
        column.raw_spellings,
        missing_count,
        merge_spellings=not column.is_categorical,
    )


def _describe_ignored_column(column: ColumnStatistics, levels: Levels) -> str:
    """The reason is saved with the model, so it quotes no value."""
    if all(map(_PRINTED_VECTOR.fullmatch, islice(column.row_counts, 20))):
        return (
            "vectors stored as text; with Dask, set dataframe.convert-string to False, or pass "
            "one column for each element"
        )
    return (
        f"identifiers or free text: {levels.singleton_fraction:.0%} of rows hold a value that "
        "occurs once"
    )
