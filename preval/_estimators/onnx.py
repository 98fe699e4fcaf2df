"""Convert a fitted model to ONNX, when skl2onnx finds it alone, in a pipeline or in a wrapper."""

from typing import Any

import numpy as np
from onnx import TensorProto
from skl2onnx import update_registered_converter
from skl2onnx.common import data_types as types

from preval._estimators.onnx_graph import Graph
from preval._estimators.onnx_logits import build_logits
from preval._utils.types import Host

_ALIAS = "PrevalLinearClassifier"
_MIN_OPSET = 11


def register_converter(estimator_class: type) -> None:
    """skl2onnx's wrappers and its checks of options look only at registered converters."""
    options = {"zipmap": [True, False], "raw_scores": [True, False]}
    update_registered_converter(
        estimator_class, _ALIAS, set_label_type, convert, parser=_parse, options=options
    )


def declare_outputs(model: Any, scope: Any, inputs: list[Any]) -> list[Any]:
    """Declare outputs with the same names and types as scikit-learn's own classifiers."""
    model._check_fitted()
    class_count, is_multilabel = len(model.classes_), model._is_multilabel
    is_double = any(isinstance(variable.type, types.DoubleTensorType) for variable in inputs)
    label = types.Int64TensorType  # until ``set_label_type``, as skl2onnx's wrappers assume
    proba = types.DoubleTensorType if is_double else types.FloatTensorType
    declare = scope.declare_local_variable
    if is_multilabel or not scope.get_options(model, {"zipmap": True})["zipmap"]:
        shape = [None, class_count] if is_multilabel else [None]
        return [
            declare("label", label(shape)),
            declare("probabilities", proba([None, class_count])),
        ]
    label = _get_label_type(model)
    zipmap_type = types.SequenceType(types.DictionaryType(label([None]), types.FloatTensorType()))
    return [declare("output_label", label([None])), declare("output_probability", zipmap_type)]


def set_label_type(operator: Any) -> None:
    model = operator.raw_operator
    if not model._is_multilabel:
        operator.outputs[0].type = _get_label_type(model)([None])


def convert(scope: Any, operator: Any, container: Any) -> None:
    if container.target_opset < _MIN_OPSET:
        raise ValueError(
            f"target_opset must be {_MIN_OPSET} or more, not {container.target_opset}."
        )
    model, (label, proba) = operator.raw_operator, operator.outputs
    is_double = isinstance(proba.type, types.DoubleTensorType)
    graph = Graph(scope, container, is_double or not model._float32_is_safe)
    logits = build_logits(graph, model, operator.inputs)
    zero_or_nan = graph.add("Sub", logits, logits)  # clipping and Sigmoid would hide infinity
    if model._clip is not None:  # a binary model's one logit is the difference of two
        max_logit = model._clip * (2 if len(model.coef_) == 1 else 1)
        for comparison, bound in (
            ("Greater", graph.add_float_constant(max_logit)),
            ("Less", graph.add_float_constant(-max_logit)),
        ):
            logits = graph.add("Where", graph.add(comparison, logits, bound), bound, logits)
    raw_scores = container.get_options(model, {"raw_scores": False})["raw_scores"]
    # CalibratedClassifierCV needs logits, but its converter does not request them of a search.
    raw_scores |= proba.raw_name.startswith("uncal_probability")
    if model._is_multilabel:
        scores = logits if raw_scores else graph.add("Sigmoid", logits)
        predictions = graph.cast(
            graph.add("Greater", logits, graph.add_float_constant(0)), TensorProto.INT64
        )
    else:
        if len(model.coef_) == 1:
            factor = 1 if raw_scores else 0.5
            logits = graph.add("Mul", logits, graph.add_float_constant([-factor, factor]))
        scores = logits if raw_scores else graph.add("Softmax", logits)
        class_indices = graph.add("ArgMax", logits, axis=1, keepdims=0)
        predictions = graph.add("Gather", graph.add_constant(_convert_labels(model)), class_indices)
    scores = graph.add("Add", scores, zero_or_nan)
    scores = graph.cast(scores, TensorProto.DOUBLE if is_double else TensorProto.FLOAT)
    if isinstance(proba.type, types.SequenceType):
        _add_zipmap(container, scores, proba.full_name, _convert_labels(model))
    else:
        container.add_node("Identity", scores, proba.full_name)
    container.add_node("Identity", predictions, label.full_name)


def _parse(scope: Any, model: Any, inputs: list[Any], custom_parsers: Any = None) -> Any:
    operator = scope.declare_local_operator(_ALIAS, model)
    operator.inputs = inputs
    operator.outputs.extend(declare_outputs(model, scope, inputs))
    return operator.outputs


def _get_label_type(model: Any) -> Any:
    is_text = _convert_labels(model).dtype == object
    return types.StringTensorType if is_text else types.Int64TensorType


def _add_zipmap(container: Any, scores: str, output: str, labels: Host) -> None:
    key = "classlabels_strings" if labels.dtype == object else "classlabels_int64s"
    container.add_node("ZipMap", scores, output, op_domain="ai.onnx.ml", **{key: labels.tolist()})
    zipmap = container.nodes[-1]
    # GridSearchCV's converter copies each output by Identity, which takes no sequence of maps.
    for node in container.nodes:
        if node.op_type == "Identity" and node.input[0] == output:
            node.op_type, node.domain, node.input[0] = zipmap.op_type, zipmap.domain, scores
            node.attribute.extend(zipmap.attribute)


def _convert_labels(model: Any) -> Host:
    """Convert ``classes_`` to int64 or strings, the label types that ONNX supports."""
    values = model.classes_.tolist()
    if model.classes_.dtype.kind not in "mM" and all(isinstance(v, int | float) for v in values):
        return np.array(values, np.int64)
    return np.array(
        [v.decode() if isinstance(v, bytes) else str(v) for v in model.classes_], object
    )
