"""Conversion of a traced graph to layers, with consecutive linear operations fused."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, fx

from lottery.errors import InputError
from lottery.layer_graph.layers import (
    ACTIVATIONS,
    Average,
    FloatArray,
    Image,
    Layer,
    MaxPool,
    Product,
    Shape,
    Sum,
    Terms,
    Window,
)
from lottery.models.tracing import get_arguments, get_operation_name

_RESHAPE_OPERATIONS = ("clone", "contiguous", "dropout", "flatten", "reshape", "squeeze", "view")


@dataclass(frozen=True)
class _Padded:
    """An explicit zero padding, which is fused into the convolution that follows it."""

    source: Layer
    top: int
    left: int


def convert_graph(graph: fx.Graph) -> Layer:
    """Return the output layer of `graph`, which `trace_model` gave for a batch size of 1."""
    converter = _GraphConverter()
    image, *nodes, output = graph.nodes
    converter.record_value(image, Image(_get_shape(image), np.ones(3), np.zeros(3)))
    for node in nodes:
        if node.op == "get_attr":
            converter.values[node] = node.meta["val"]
        else:
            converter.convert_node(node)
    output_layer: Layer = converter.values[output.all_input_nodes[0]]
    return output_layer


class _GraphConverter:
    """The method `_convert_x` converts the operation x, or returns None if it is unsupported."""

    def __init__(self) -> None:
        self.values: dict[fx.Node, Any] = {}
        self.shared_layers: set[Layer] = set()
        """The layers with several consumers, into which no consumer may be fused."""

    def record_value(self, node: fx.Node, value: Any) -> None:
        self.values[node] = value
        if isinstance(value, Layer) and len(node.users) > 1:
            self.shared_layers.add(value)

    def convert_node(self, node: fx.Node) -> None:
        inputs = [self.values[source] for source in node.all_input_nodes]
        name = get_operation_name(node)
        method = getattr(
            self, f"_convert_{'reshape' if name in _RESHAPE_OPERATIONS else name}", None
        )
        result = None
        if name == "conv2d" or not any(isinstance(value, _Padded) for value in inputs):
            if method:
                arguments = fx.map_arg(get_arguments(node), self.values.__getitem__)
                result = method(_get_shape(node), *arguments)
            elif _is_final_log_softmax(node):
                result = inputs[0]
            elif name in ACTIVATIONS:
                result = self.apply_activation(inputs[0], name)
        if result is None:
            module = node.meta["module"]
            raise InputError(
                f'C export lacks the operation "{name}"{" in this form" if method else ""}'
                f"{f', which {module} uses' if module else ''}. Export to .onnx instead."
            )
        self.record_value(node, result)

    def to_sum(self, layer: Layer) -> Sum:
        if (
            isinstance(layer, Sum)
            and layer.activation == "linear"
            and layer not in self.shared_layers
        ):
            return layer
        return Sum(layer.shape, [Terms.create_identity(layer)], np.zeros(layer.shape[0]))

    def apply_activation(self, layer: Layer, name: str) -> Layer:
        return replace(self.to_sum(layer), activation=name)

    def apply_affine(self, layer: Any, scale: Any = 1.0, shift: Any = 0.0) -> Layer | None:
        """Return `layer` × `scale` + `shift`, where each is a scalar or a per-channel tensor."""
        if not isinstance(layer, Layer) or isinstance(scale, Layer) or isinstance(shift, Layer):
            return None
        channels, scale, shift = layer.shape[0], _to_float_array(scale), _to_float_array(shift)
        if any(v.size != 1 and v.shape[-3:] != (channels, 1, 1) for v in (scale, shift)):
            return None
        scale, shift = (np.broadcast_to(v.ravel(), channels) for v in (scale, shift))
        if isinstance(layer, Image) and layer not in self.shared_layers:
            return Image(layer.shape, layer.scale * scale, layer.shift * scale + shift)
        total = self.to_sum(layer)
        terms = [replace(terms, weight=terms.weight * scale[terms.out]) for terms in total.terms]
        return Sum(total.shape, terms, total.bias * scale + shift)

    def _convert_conv2d(
        self, shape: Shape, x: Any, weight: Tensor, bias: Any, *options: Any
    ) -> Layer | None:
        stride, padding, dilation, groups = options
        if isinstance(padding, str):
            return None
        x = x if isinstance(x, _Padded) else _Padded(x, 0, 0)
        values = weight.detach().cpu().numpy()
        # Looking up each weight's position in its filter is faster than dividing its index.
        is_nonzero = values.reshape(len(values), -1) != 0
        channel, row, column = np.indices(values.shape[1:]).reshape(3, -1)
        positions = np.broadcast_to(np.arange(len(channel)), is_nonzero.shape)[is_nonzero]
        out = np.repeat(np.arange(len(values)), np.count_nonzero(is_nonzero, 1))
        group_starts = out // (shape[0] // groups) * values.shape[1] if groups > 1 else 0
        terms = Terms(
            x.source,
            (stride[0], stride[-1]),
            out,
            channel[positions] + group_starts,
            (row * dilation[0] - padding[0] - x.top)[positions],
            (column * dilation[-1] - padding[-1] - x.left)[positions],
            _to_float_array(values.reshape(is_nonzero.shape)[is_nonzero]),
        )
        return Sum(shape, [terms], np.zeros(shape[0]) if bias is None else _to_float_array(bias))

    def _convert_linear(self, shape: Shape, x: Layer, weight: Tensor, bias: Any) -> Layer | None:
        if shape[1:] != (1, 1) or weight.shape[1] != math.prod(x.shape):
            return None
        return self._convert_conv2d(shape, x, weight.reshape(-1, *x.shape), bias, [1], [0], [1], 1)

    def _convert_pad(
        self, _: Shape, x: Layer, pad: list[int], mode: str, value: Any
    ) -> _Padded | None:
        is_zero_padding = len(pad) == 4 and min(pad) >= 0 and mode == "constant" and not value
        self.shared_layers.add(x)
        return _Padded(x, pad[2], pad[0]) if is_zero_padding else None

    def _convert_batch_norm(self, _: Shape, x: Layer, *options: Any) -> Layer | None:
        weight, bias, mean, variance, training, _, epsilon, _ = options
        if training:
            return None
        scale = (1 if weight is None else _to_float_array(weight)) / np.sqrt(
            _to_float_array(variance) + epsilon
        )
        shift = (0 if bias is None else _to_float_array(bias)) - scale * _to_float_array(mean)
        return self.apply_affine(x, scale.reshape(-1, 1, 1), shift.reshape(-1, 1, 1))

    def _convert_add(self, _: Shape, x: Any, other: Any, alpha: float = 1) -> Layer | None:
        if alpha != 1:
            return None
        if not (isinstance(x, Layer) and isinstance(other, Layer) and x.shape == other.shape):
            return self.apply_affine(x, shift=other)
        first, second = self.to_sum(x), self.to_sum(other)
        return Sum(x.shape, first.terms + second.terms, first.bias + second.bias)

    def _convert_sub(self, _: Shape, x: Any, other: Any, alpha: float = 1) -> Layer | None:
        return None if isinstance(other, Layer) else self.apply_affine(x, shift=-alpha * other)

    def _convert_div(
        self, _: Shape, x: Any, other: Any, rounding: str | None = None
    ) -> Layer | None:
        return (
            None
            if isinstance(other, Layer) or rounding
            else self.apply_affine(x, 1 / _to_float_array(other))
        )

    def _convert_mul(self, shape: Shape, x: Any, other: Any) -> Layer | None:
        if not (isinstance(x, Layer) and isinstance(other, Layer)):
            return self.apply_affine(x, other)
        x, gate = (x, other) if x.shape == shape else (other, x)
        is_supported = x.shape == shape and gate.shape in (shape, (shape[0], 1, 1))
        return Product(shape, x, gate) if is_supported else None

    def _convert_hardtanh(self, _: Shape, x: Layer, low: float, high: float) -> Layer | None:
        return self.apply_activation(x, "relu6") if (low, high) == (0, 6) else None

    def _convert_reshape(self, shape: Shape, x: Layer, *_: Any) -> Layer | None:
        """Keep a flattened map's shape, as the linear layer after it becomes a convolution."""
        return x if shape in (x.shape, (math.prod(x.shape), 1, 1)) else None

    def _convert_max_pool2d(self, shape: Shape, x: Layer, *options: Any) -> Layer | None:
        size, stride, padding, dilation, _ = options
        return (
            MaxPool(shape, x, *_create_windows(size, stride, padding))
            if max(dilation) == 1
            else None
        )

    def _convert_avg_pool2d(self, shape: Shape, x: Layer, *options: Any) -> Layer | None:
        size, stride, padding, _, counts_padding, divisor = options
        if divisor or (counts_padding and any(padding)):
            return None
        bounds = []
        for window, count, side in zip(
            _create_windows(size, stride, padding), shape[1:], x.size, strict=True
        ):
            starts = (index * window.stride - window.padding for index in range(count))
            bounds.append([(max(start, 0), min(start + window.size, side)) for start in starts])
        return Average(shape, x, *bounds)

    def _convert_adaptive_avg_pool2d(self, shape: Shape, x: Layer, *_: Any) -> Layer:
        bounds = (
            [(index * side // count, -(-(index + 1) * side // count)) for index in range(count)]
            for count, side in zip(shape[1:], x.size, strict=True)
        )
        return x if shape == x.shape else Average(shape, x, *bounds)

    def _convert_mean(self, shape: Shape, x: Layer, axes: Any, *_: Any) -> Layer | None:
        is_global = axes and sorted(axis % 4 for axis in axes) == [2, 3]
        return self._convert_adaptive_avg_pool2d(shape, x) if is_global else None


def omits_logit_offset(graph: fx.Graph) -> bool:
    """Return whether the layers of `graph` give its outputs only up to a constant per image."""
    return any(map(_is_final_log_softmax, graph.nodes))


def _is_final_log_softmax(node: fx.Node) -> bool:
    """Such a node changes no probability. Only the scaling by the temperature may follow it."""
    if node.op != "call_function" or get_operation_name(node) != "log_softmax":
        return False
    if node.meta["val"].ndim != 2 or node.args[1] not in (1, -1):
        return False
    while len(node.users) == 1:
        (node,) = node.users
        if node.op == "output":
            return True
        if get_operation_name(node) != "mul" or not isinstance(node.args[1], int | float):
            break
    return False


def _get_shape(node: fx.Node) -> Shape:
    sides = [*node.meta["val"].shape, 1, 1, 1, 1]
    return sides[1], sides[2], sides[3]


def _create_windows(size: list[int], stride: list[int], padding: list[int]) -> list[Window]:
    return [Window(size[axis], (stride or size)[axis], padding[axis]) for axis in (0, -1)]


def _to_float_array(value: Any) -> FloatArray:
    return np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value).astype(
        np.float64
    )
