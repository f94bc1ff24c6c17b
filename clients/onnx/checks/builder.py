"""Writes ONNX models with seeded random weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Array = NDArray[Any]
Shape = Sequence[int | str]


class Builder:
    """Each method returns the name of a value. An operand that is no name becomes a constant."""

    def __init__(self, opset: int = 17) -> None:
        self.opset = opset
        self.random = np.random.default_rng(7)
        self.nodes: list[Any] = []
        self.inputs: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> str:
        return self.several(1, operator, *operands, **attributes)[0]

    def several(self, count: int, operator: str, *operands: Any, **attributes: Any) -> list[str]:
        names = [it if isinstance(it, str) else self.constant(it) for it in operands]
        outputs = [f"{operator}{len(self.nodes)}.{index}" for index in range(count)]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def input(self, name: str, shape: Shape, ty: int = TensorProto.FLOAT) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, ty, shape))
        return name

    def constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"constant{len(self.constants)}"
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def normal(self, *shape: int, deviation: float = 1.0) -> Array:
        return self.random.standard_normal(shape, np.float32) * np.float32(deviation)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        product = self("MatMul", x, self.normal(inputs, outputs, deviation=inputs**-0.5))
        return self("Add", self.normal(outputs, deviation=0.1), product)

    def norm(self, x: str, width: int) -> str:
        gains, biases = 1 + self.normal(width, deviation=0.1), self.normal(width, deviation=0.1)
        return self("LayerNormalization", x, gains, biases, axis=-1)

    def conv(self, x: str, inputs: int, outputs: int, size: int = 1, stride: int = 1) -> str:
        filters = self.normal(outputs, inputs, size, size, deviation=(inputs * size**2) ** -0.5)
        biases = self.normal(outputs, deviation=0.1)
        return self("Conv", x, filters, biases, strides=[stride] * 2, pads=[size // 2] * 4)

    def graph(self, *outputs: str) -> Any:
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, "graph", self.inputs, results, self.constants)

    def model(self, *outputs: str) -> bytes:
        sets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(self.graph(*outputs), opset_imports=sets, ir_version=10)
        return bytes(model.SerializeToString())
