"""Translation of a convolutional network's traced graph to ONNX, in milliseconds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import fx

from lottery.models.tracing import get_arguments, get_operation_name

TRACED_BATCH_SIZE = 2
"""With a batch size of 1, the batch axis could not be told from an axis that is broadcast."""

_ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "hardswish": "HardSwish"}
_ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div"}
_RESHAPES = ("flatten", "reshape", "squeeze", "unsqueeze", "view")

type _Value = str | NDArray[Any] | None
"""The name of a computed tensor, a constant, or an optional input that is absent."""


class UnsupportedOperation(Exception):
    """The graph has an operation, or a form of one, that `translate_graph` lacks."""


def translate_graph(
    graph: fx.Graph, input_name: str, output_names: Sequence[str]
) -> onnx.GraphProto:
    """Return `graph`, traced at `TRACED_BATCH_SIZE`, as an ONNX graph for any batch size."""
    translator, (image, *nodes, output) = _Translator(), graph.nodes
    translator.values[image] = input_name
    for node in nodes:
        translator.translate_node(node)
    outputs = dict(zip(output_names, output.all_input_nodes, strict=True))
    return translator.create_graph({input_name: image}, outputs)


class _Translator:
    """The method `_translate_x` adds the operation x, and returns its output's name or None."""

    def __init__(self) -> None:
        self.values: dict[fx.Node, Any] = {}
        self._operators: dict[str, tuple[str, list[_Value], dict[str, Any]]] = {}
        """Each operator's type, inputs and attributes, by the name of its output."""

    def translate_node(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            self.values[node] = node.meta["val"].detach().numpy()
            return
        name, tensor, result = get_operation_name(node), node.meta.get("val"), None
        if tensor is not None and tensor.shape[:1] == (TRACED_BATCH_SIZE,):
            arguments = fx.map_arg(get_arguments(node), self.values.__getitem__)
            if name in _ACTIVATIONS:
                result = self._add_operator(_ACTIVATIONS[name], arguments[0])
            elif name in _ARITHMETIC:
                result = self._add_arithmetic(node, _ARITHMETIC[name], *arguments)
            elif name in _RESHAPES:
                shape = np.array([-1, *tensor.shape[1:]])
                result = self._add_operator("Reshape", arguments[0], shape)
            elif method := getattr(self, f"_translate_{name}", None):
                result = method(node, *arguments)
        if result is None:
            raise UnsupportedOperation(name)
        self.values[node] = result

    def create_graph(
        self, inputs: dict[str, fx.Node], outputs: dict[str, fx.Node]
    ) -> onnx.GraphProto:
        names = {self.values[node]: name for name, node in outputs.items()}
        nodes, initializers = [], list[TensorProto]()

        def get_name(value: _Value) -> str:
            if isinstance(value, np.ndarray):
                initializers.append(numpy_helper.from_array(value, f"c{len(initializers)}"))
                return initializers[-1].name
            return names.get(value, value or "")

        for output, (operator, values, attributes) in self._operators.items():
            input_names = [get_name(value) for value in values]
            nodes.append(helper.make_node(operator, input_names, [get_name(output)], **attributes))
        input_infos, output_infos = (
            [
                helper.make_tensor_value_info(
                    name, TensorProto.FLOAT, ["batch", *node.meta["val"].shape[1:]]
                )
                for name, node in table.items()
            ]
            for table in (inputs, outputs)
        )
        return helper.make_graph(nodes, "network", input_infos, output_infos, initializers)

    def _add_operator(self, operator: str, *inputs: _Value, **attributes: Any) -> str:
        output = f"v{len(self._operators)}"
        self._operators[output] = operator, list(inputs), attributes
        return output

    def _add_arithmetic(
        self, node: fx.Node, operator: str, x: Any, other: Any, option: Any = None
    ) -> str | None:
        """`option` is the factor `alpha` of a sum, or the rounding mode of a division."""
        operands = [v if isinstance(v, str) else np.asarray(v, np.float32) for v in (x, other)]
        has_batch_axis = (
            isinstance(v, np.ndarray) and v.ndim == node.meta["val"].ndim and len(v) > 1
            for v in operands
        )
        if option not in (None, 1) or any(has_batch_axis):
            return None
        is_scaling = operator == "Mul" and isinstance(other, float)
        if is_scaling and self._fold_affine(x, "Gemm", np.array([other], np.float32), 0):
            return str(x)
        return self._add_operator(operator, *operands)

    def _fold_affine(self, x: str, operator: str, scale: NDArray[Any], shift: Any) -> bool:
        """Scale and shift `x` by channel in the weights of the `operator` that gives it, if any.

        The quantizer would round `x` before a separate operator.
        """
        producer, inputs, _ = self._operators.get(x, ("", [], {}))
        readers = (len(node.users) for node, value in self.values.items() if value is x)
        if producer != operator or max(readers) > 1:
            return False
        _, weight, bias = inputs
        if not isinstance(weight, np.ndarray) or isinstance(bias, str):
            return False
        bias = np.zeros(len(weight), np.float32) if bias is None else bias
        inputs[1:] = weight * scale.reshape(-1, *[1] * (weight.ndim - 1)), bias * scale + shift
        return True

    def _translate_conv2d(
        self, _: fx.Node, x: str, weight: _Value, bias: _Value, *options: Any
    ) -> str | None:
        stride, padding, dilation, groups = options
        if isinstance(padding, str):
            return None
        window = _get_window_attributes(stride, padding)
        return self._add_operator(
            "Conv", x, weight, bias, dilations=_to_pair(dilation), group=groups, **window
        )

    def _translate_linear(self, node: fx.Node, x: str, weight: _Value, bias: _Value) -> str | None:
        is_matrix = node.meta["val"].ndim == 2
        return self._add_operator("Gemm", x, weight, bias, transB=1) if is_matrix else None

    def _translate_batch_norm(self, node: fx.Node, x: str, *options: Any) -> str | None:
        weight, bias, mean, variance, training, _, epsilon, _ = options
        if training:
            return None
        scale = (1 if weight is None else weight) / np.sqrt(variance + np.float32(epsilon))
        shift = (0 if bias is None else bias) - scale * mean
        if self._fold_affine(x, "Conv", scale, shift):
            return x
        shape = -1, *[1] * (node.meta["val"].ndim - 2)
        scaled = self._add_operator("Mul", x, scale.reshape(shape))
        return self._add_operator("Add", scaled, shift.reshape(shape))

    def _translate_hardsigmoid(self, _: fx.Node, x: str) -> str:
        return self._add_operator("HardSigmoid", x, alpha=1 / 6, beta=0.5)

    def _translate_silu(self, _: fx.Node, x: str) -> str:
        return self._add_operator("Mul", x, self._add_operator("Sigmoid", x))

    def _translate_hardtanh(self, _: fx.Node, x: str, low: float, high: float) -> str:
        return self._add_operator("Clip", x, np.array(low, np.float32), np.array(high, np.float32))

    def _translate_relu6(self, node: fx.Node, x: str) -> str:
        return self._translate_hardtanh(node, x, 0, 6)

    def _translate_dropout(self, _: fx.Node, x: str, rate: float, training: bool) -> str | None:
        return None if training else x

    def _translate_cat(self, _: fx.Node, tensors: list[_Value], axis: int) -> str | None:
        is_computed = all(isinstance(tensor, str) for tensor in tensors)
        return self._add_operator("Concat", *tensors, axis=axis) if is_computed else None

    def _translate_max_pool2d(self, _: fx.Node, x: str, *options: Any) -> str | None:
        size, stride, padding, dilation, ceil_mode = options
        if ceil_mode or max(dilation) > 1:
            return None
        window = _get_window_attributes(stride or size, padding)
        return self._add_operator("MaxPool", x, kernel_shape=_to_pair(size), **window)

    def _translate_adaptive_avg_pool2d(self, _: fx.Node, x: str, size: list[int]) -> str | None:
        return self._add_operator("GlobalAveragePool", x) if max(size) == 1 else None

    def _translate_mean(self, node: fx.Node, x: str, *options: Any) -> str | None:
        axes, keeps_axes, dtype = options if len(options) == 3 else (None, None, None)
        if not axes or dtype:
            return None
        if sorted(axis % 4 for axis in axes) != [2, 3] or _get_input_rank(node) != 4:
            keepdims = 1 if keeps_axes else 0
            return self._add_operator("ReduceMean", x, np.array(axes), keepdims=keepdims)
        # ONNX Runtime runs this operator in its blocked layout, and in int8.
        pooled = self._add_operator("GlobalAveragePool", x)
        return pooled if keeps_axes else self._add_operator("Flatten", pooled)


def _get_input_rank(node: fx.Node) -> int:
    return int(node.all_input_nodes[0].meta["val"].ndim)


def _get_window_attributes(stride: Sequence[int], padding: Sequence[int]) -> dict[str, Any]:
    return {"strides": _to_pair(stride), "pads": 2 * _to_pair(padding)}


def _to_pair(values: Sequence[int]) -> list[int]:
    return [values[0], values[-1]]
