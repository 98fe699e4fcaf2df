"""Build the part of an ONNX graph that encodes the input columns and sums their effects."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto
from skl2onnx.common import data_types as types

from preval._estimators.onnx_graph import Graph
from preval._inputs.encoding import Encoding
from preval._inputs.features import check_same_columns
from preval._inputs.tables.calendar import TemporalTerms
from preval._inputs.tables.levels import MISSING, UNSEEN, Levels
from preval._inputs.tables.text import BOOLEANS, MISSING_MARKERS, PANDAS_MARKERS
from preval._utils.types import Host

_ML_DOMAIN = {"op_domain": "ai.onnx.ml", "op_version": 2}
_MIN_REGEX_OPSET = 20


class _Segment(NamedTuple):
    """Part of an input: one categorical column, or a run of numeric values."""

    value: str
    input_type: Any
    column: int
    terms: slice


def build_logits(graph: Graph, model: Any, inputs: list[Any]) -> str:
    terms, coef = model._get_terms(), model.coef_.T
    logits = graph.add_float_constant(model.intercept_)
    encoding, imputation = terms
    missing_effects = np.zeros((encoding.get_term_starts()[-1], coef.shape[1]))
    if imputation is not None:
        missing_effects = imputation.means[:, None] * coef[: len(missing_effects)]
        missing_effects[imputation.indicator_columns] += coef[len(missing_effects) :]
    empty_columns = terms.find_empty_columns(model.feature_std_) if imputation else ()
    for segment in _split_inputs(graph, encoding, inputs):
        value, input_type, column, term_slice = segment
        if isinstance(levels := encoding.expansions.get(column), Levels):
            indices = _find_levels(graph, segment, levels, encoding.get_label(column))
            effects = _tabulate_effects(levels, coef[term_slice], encoding.allow_missing)
            flat_indices = graph.add("Reshape", indices, graph.add_constant(np.array([-1])))
            logits = graph.add(
                "Add", logits, graph.add("Gather", graph.add_float_constant(effects), flat_indices)
            )
            continue
        if isinstance(input_type, types.StringTensorType):
            is_empty = column in empty_columns and term_slice.stop - term_slice.start == 1
            value = _parse_numbers(graph, value, is_empty, encoding.get_label(column))
        value = graph.cast(value, graph.working_type)
        if imputation is not None:
            is_missing = graph.add("IsNaN", value)
            indicators = graph.cast(is_missing, graph.working_type)
            effect = graph.add(
                "MatMul", indicators, graph.add_float_constant(missing_effects[term_slice])
            )
            logits = graph.add("Add", logits, effect)
            value = graph.add("Where", is_missing, graph.add_float_constant(0), value)
        logits = graph.add(
            "Add", logits, graph.add("MatMul", value, graph.add_float_constant(coef[term_slice]))
        )
    return logits


def _split_inputs(graph: Graph, encoding: Encoding, inputs: list[Any]) -> Iterator[_Segment]:
    for index, expansion in encoding.expansions.items():
        if isinstance(expansion, TemporalTerms):
            raise ValueError(
                f"Column {encoding.get_label(index)!r} holds dates or times, which ONNX has no "
                "type for. Fit on numbers that are derived from it, such as an age in days."
            )
    starts, widths = encoding.get_term_starts(), [variable.type.shape[1] for variable in inputs]
    categorical = {index for index, e in encoding.expansions.items() if isinstance(e, Levels)}
    # A categorical column is one value in the input, but several terms.
    sizes = np.diff(starts)
    sizes[list(categorical)] = 1
    offsets = np.append(0, sizes.cumsum())
    widths = [offsets[-1]] if widths == [None] else widths
    if None in widths or sum(widths) != offsets[-1]:
        raise ValueError(
            f"The model takes {offsets[-1]} values a row, but the ONNX inputs have widths {widths}."
        )
    names = [variable.raw_name for variable in inputs]
    if encoding.columns and set(encoding.columns) == set(names):
        check_same_columns(encoding.columns, names)
    boundaries = {int(offsets[index + step]) for index in categorical for step in (0, 1)}
    input_start = 0
    for variable, width in zip(inputs, widths, strict=True):
        inner_boundaries = sorted(
            boundary for boundary in boundaries if input_start < boundary < input_start + width
        )
        for start, stop in pairwise([input_start, *inner_boundaries, input_start + width]):
            value = variable.full_name
            if inner_boundaries:
                bounds = (
                    np.array([bound], np.int64)
                    for bound in (start - input_start, stop - input_start, 1)
                )
                value = graph.add("Slice", value, *map(graph.add_constant, bounds))
            column = int(np.searchsorted(offsets, start, "right")) - 1
            term = int(starts[column] + start - offsets[column])
            term_stop = starts[column + 1] if column in categorical else term + stop - start
            yield _Segment(value, variable.type, column, slice(term, term_stop))
        input_start += width


def _parse_numbers(graph: Graph, text: str, is_empty: bool, name: Any) -> str:
    """Replace booleans and markers of missing values by text that Cast can read."""
    if graph.opset < _MIN_REGEX_OPSET:
        raise ValueError(
            f"Column {name!r} holds numbers. Give it a numeric ONNX input, or set target_opset to "
            f"{_MIN_REGEX_OPSET} or more."
        )
    markers = "|".join(re.escape(marker).replace(r"\ ", " ") for marker in sorted(MISSING_MARKERS))
    for pattern, numeral in ((".*" if is_empty else markers, "nan"), *BOOLEANS.items()):
        matches = graph.add("RegexFullMatch", text, pattern=rf"(?is)[\s\pZ]*(?:{pattern})[\s\pZ]*")
        text = graph.add("Where", matches, graph.add_constant(np.array(str(numeral), object)), text)
    return text


def _tabulate_effects(levels: Levels, coef: Host, allow_missing: bool) -> Host:
    """Return a row for each term. The negative MISSING and UNSEEN index two extra rows."""
    effects = np.vstack([coef, np.zeros((2, coef.shape[1]))])
    effects[MISSING] = effects[levels.missing_term] if allow_missing else np.nan
    effects[UNSEEN] = effects[levels.unseen_term]
    return effects


def _find_levels(graph: Graph, segment: _Segment, levels: Levels, name: Any) -> str:
    """Add nodes that implement ``Levels.find_level`` as a lookup table."""
    value, input_type = segment.value, segment.input_type
    if isinstance(input_type, types.StringTensorType):
        return _add_label_encoder(graph, value, "keys_strings", _list_spellings(levels))
    if isinstance(input_type, types.FloatTensorType):
        keys = _list_numbers(levels, np.float32, name)
        indices = _add_label_encoder(graph, value, "keys_floats", keys)
    elif isinstance(input_type, types.DoubleTensorType):  # LabelEncoder has no such keys
        keys = {np.nan: UNSEEN} | _list_numbers(levels, np.float64, name)
        matches = graph.add("Equal", value, graph.add_constant(np.array(list(keys))))
        first_match = graph.add("ArgMax", graph.cast(matches, TensorProto.FLOAT), axis=1)
        indices = graph.add(
            "Gather", graph.add_constant(np.array(list(keys.values()))), first_match
        )
    else:
        keys = _list_numbers(levels, np.int64, name)
        return _add_label_encoder(graph, graph.cast(value, TensorProto.INT64), "keys_int64s", keys)
    is_missing = graph.add("IsNaN", value)
    return graph.add("Where", is_missing, graph.add_constant(np.array(MISSING)), indices)


def _add_label_encoder(
    graph: Graph, value: str, key_attribute: str, indices: dict[Any, int]
) -> str:
    indices = indices or {0.0 if key_attribute == "keys_floats" else 0: UNSEEN}  # never empty
    table = {key_attribute: list(indices), "values_int64s": list(indices.values())}
    return graph.add("LabelEncoder", value, default_int64=UNSEEN, **table, **_ML_DOMAIN)


def _list_spellings(levels: Levels) -> dict[str, int]:
    """ONNX matches text exactly, so list the usual cases, and each with a space before or after."""
    texts = dict.fromkeys(
        padded
        for text in [*levels.spellings, "", "nan", "NaN"]
        for cased in (text, text.lower(), text.upper(), text.title(), text.capitalize())
        for padded in (cased, f" {cased}", f"{cased} ")
    )
    return {text: index for text in texts if (index := levels.find_level(text)) != UNSEEN}


def _list_numbers(levels: Levels, dtype: type, name: Any) -> dict[Any, int]:
    """Return the term index of each number of this type that is a level."""
    indices = {}
    for text in levels.spellings:
        try:
            number = int(text) if text.lstrip("-").isdecimal() else float(BOOLEANS.get(text, text))
            key = dtype(number).item()
        except (OverflowError, ValueError):
            continue
        if key == key and (index := levels.find_level(text if text in BOOLEANS else key)) >= 0:
            indices[key] = index
    for index in sorted(set(range(len(levels.names))).difference(indices.values())):
        if levels.names[index] not in PANDAS_MARKERS:
            raise ValueError(
                f"The level {levels.names[index]!r} of column {name!r} has no {dtype.__name__} "
                "value of its own, so its ONNX input must be text or a wider type."
            )
    return indices
