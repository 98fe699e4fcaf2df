"""Add nodes and constants to an ONNX graph."""

from typing import Any

import numpy as np
from onnx import helper

from preval._utils.types import Host


class Graph:
    """Each method adds a node with one output, and returns that output's name."""

    def __init__(self, scope: Any, container: Any, is_double: bool) -> None:
        self._scope, self._container, self.opset = scope, container, container.target_opset
        self._dtype = np.dtype(np.float64 if is_double else np.float32)
        self.working_type = helper.np_dtype_to_tensor_dtype(self._dtype)

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = str(self._scope.get_unique_variable_name(operator.lower()))
        name = self._scope.get_unique_operator_name(operator)
        self._container.add_node(operator, list(inputs), output, name=name, **attributes)
        return output

    def cast(self, value: str, to: int) -> str:
        return self.add("Cast", value, to=to)

    def add_float_constant(self, values: Any) -> str:
        return self.add_constant(np.asarray(values, self._dtype))

    def add_constant(self, values: Host) -> str:
        name = str(self._scope.get_unique_variable_name("constant"))
        tensor_type = helper.np_dtype_to_tensor_dtype(values.dtype)
        self._container.add_initializer(
            name, tensor_type, list(values.shape), values.ravel().tolist()
        )
        return name
