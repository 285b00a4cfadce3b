"""The quantized network. Its outputs in PyTorch equal those of the C kernels, bit for bit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from lottery.int8.activations import apply_activation
from lottery.int8.convolution import Convolution, select_channels
from lottery.int8.lowering import Int8Graph
from lottery.layer_graph.layers import Average, FloatArray, IntArray, Layer, MaxPool, Sum

Pixels = NDArray[np.uint8]
"""Images of shape count × height × width × 3."""

RESCALING_BITS = 16
MEAN_BITS = 8
_BATCH_PIXELS = 2**17
_MAX_EXACT_FLOAT32 = 2**24


@dataclass(frozen=True, eq=False)
class Quantization:
    """A map's real values are (byte - `zero`) × `scale`, with both chosen for each channel."""

    scale: FloatArray
    zero: FloatArray
    """It is a whole number, except in the image."""

    @cached_property
    def zero_points(self) -> IntArray:
        """The bytes nearest to a real zero, which fill the padding."""
        return self.zero.round().clip(0, 255).astype(np.intp)

    def center_bytes(self, values: Tensor) -> Tensor:
        floats = values.float()
        if self.zero_points.any():
            floats -= to_channel_tensor(self.zero_points, torch.float32)
        return floats


@dataclass(frozen=True, eq=False, kw_only=True)
class Int8Layer:
    """The base class. An instance of it is the image."""

    output: Quantization

    def compute_output(self, inputs: Sequence[Tensor]) -> Tensor:
        """Map the sources' uint8 maps, count × channels × height × width, to this layer's."""
        return inputs[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Int8Sum(Int8Layer):
    """An accumulator is its bias plus the sum of multiplier × weight × (byte - zero point)."""

    layer: Sum
    inputs: list[Quantization]
    weights: list[IntArray]
    """The int8 weights of each of `layer.terms`."""
    multipliers: IntArray
    """A row for each of `layer.terms`, and a column for each output channel."""
    biases: IntArray
    parameters: IntArray
    """The parameters of `apply_activation`."""

    def compute_output(self, inputs: Sequence[Tensor]) -> Tensor:
        parameters, zero_points = map(to_channel_tensor, (self.parameters, self.output.zero_points))
        accumulators = self.compute_accumulators(inputs)
        return apply_activation(self.layer.activation, accumulators, parameters, zero_points)

    def compute_accumulators(self, inputs: Sequence[Tensor]) -> Tensor:
        """A layer without sources takes any map of the batch as its input."""
        total = biases = to_channel_tensor(self.rounded_biases)
        for index, (convolution, kernel) in enumerate(self._kernels):
            values = self.inputs[index].center_bytes(inputs[index]).to(kernel.dtype)
            sums = convolution.convolve(values, kernel).round_().int()
            total = torch.addcmul(total, sums, to_channel_tensor(self.multipliers[index]), out=sums)
        return total if self._kernels else biases.repeat(len(inputs[0]), 1, *self.layer.size)

    @cached_property
    def stored_biases(self) -> IntArray:
        """The biases for kernels that subtract no zero point, with the first multipliers."""
        low_bytes: IntArray = self.multipliers[:1].sum(0)
        high_bytes: IntArray = (self.biases - self._zero_point_sums - low_bytes + 128) // 256
        return high_bytes * 256 + low_bytes

    @cached_property
    def rounded_biases(self) -> IntArray:
        """`biases`, changed by at most 1/32 of an output step to agree with `stored_biases`."""
        return self.stored_biases + self._zero_point_sums

    @cached_property
    def _zero_point_sums(self) -> IntArray:
        products = [
            self.weights[i] * self.multipliers[i, t.out] * self.inputs[i].zero_points[t.channel]
            for i, t in enumerate(self.layer.terms)
        ]
        return sum_by_channel(self.layer, products).astype(np.intp)

    @cached_property
    def _kernels(self) -> list[tuple[Convolution, Tensor]]:
        """Floats represent the integer sums exactly, and have the fastest convolutions."""
        max_sum = 255 * sum_by_channel(self.layer, [abs(w) for w in self.weights]).max()
        dtype = torch.float32 if max_sum < _MAX_EXACT_FLOAT32 else torch.float64
        convolutions = [Convolution(terms, self.layer.shape) for terms in self.layer.terms]
        return [
            (convolution, convolution.create_kernel(torch.tensor(weights, dtype=dtype)))
            for convolution, weights in zip(convolutions, self.weights, strict=True)
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class Int8MaxPool(Int8Layer):
    layer: MaxPool
    channels: IntArray

    def compute_output(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.pool_values(inputs[0].float()).byte()

    def pool_values(self, values: Tensor) -> Tensor:
        rows, columns = self.layer.rows, self.layer.columns
        size, stride = (rows.size, columns.size), (rows.stride, columns.stride)
        padding = rows.padding, columns.padding
        pooled = functional.max_pool2d(values, size, stride, padding, ceil_mode=True)
        return select_channels(
            pooled[..., : self.layer.size[0], : self.layer.size[1]], self.channels
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Int8Rescaling(Int8Layer):
    """A global `Average` or a `Product`, whose integer result is scaled to a byte by `gains`."""

    layer: Layer
    inputs: list[Quantization]
    channels: list[IntArray]
    gains: IntArray

    def compute_output(self, inputs: Sequence[Tensor]) -> Tensor:
        offsets = (2 * self.output.zero_points + 1) << (RESCALING_BITS - 1)
        values = self.compute_unscaled(inputs).int().mul_(to_channel_tensor(self.gains))
        values = values.add_(to_channel_tensor(offsets)).bitwise_right_shift_(RESCALING_BITS)
        return values.clamp_(0, 255).byte()

    def compute_unscaled(self, inputs: Sequence[Tensor]) -> Tensor:
        if isinstance(self.layer, Average):
            sums = inputs[0].sum((2, 3), keepdim=True, dtype=torch.int32).long()
            means = (sums << MEAN_BITS) // inputs[0][0, 0].numel()
            means -= to_channel_tensor(self.inputs[0].zero_points << MEAN_BITS)
            return means[:, self.channels[0]]
        values, gates = (
            select_channels(source.center_bytes(values), channels)
            for source, values, channels in zip(self.inputs, inputs, self.channels, strict=True)
        )
        return values * gates


@dataclass(frozen=True, eq=False)
class Int8Network:
    graph: Int8Graph
    layers: dict[Layer, Int8Layer]
    logit_scales: NDArray[np.float32]
    """The real value of one unit of each logit's accumulator."""

    def compute_logits(self, images: Pixels) -> NDArray[np.float32]:
        *hidden_layers, last_layer = self.graph.layers
        head = self.layers[last_layer]
        assert isinstance(head, Int8Sum)
        batches = []
        for batch in split_batches(images, self.graph):
            maps = MapCache(self.graph, batch)
            for layer in hidden_layers:
                maps.store_output(layer, self.layers[layer].compute_output(maps.get_inputs(layer)))
            batches.append(head.compute_accumulators(maps.get_inputs(last_layer)).flatten(1))
        logits: NDArray[np.float32] = torch.cat(batches).float().numpy() * self.logit_scales
        return logits


class MapCache:
    """The maps of one batch that later layers still read."""

    def __init__(self, graph: Int8Graph, images: Tensor) -> None:
        self._last_readers = {source: layer for layer in graph.layers for source in layer.sources}
        self._images = images
        self._maps: dict[Layer, Tensor] = {}

    def get_inputs(self, layer: Layer) -> list[Tensor]:
        """Return the maps of the sources of `layer`, or the images if it has none."""
        return [self._maps[source] for source in layer.sources] or [self._images]

    def store_output(self, layer: Layer, output: Tensor) -> None:
        self._maps = {s: m for s, m in self._maps.items() if self._last_readers[s] is not layer}
        self._maps[layer] = output


def split_batches(images: Pixels, graph: Int8Graph) -> Iterator[Tensor]:
    """Yield batches that fit in the processor's cache."""
    batch_size = max(1, _BATCH_PIXELS // (images.shape[1] * images.shape[2]))
    for start in range(0, len(images), batch_size):
        yield to_image_map(images[start : start + batch_size], graph)


def to_image_map(images: Pixels, graph: Int8Graph) -> Tensor:
    count, height, width, _ = images.shape
    phases = graph.column_phases
    rows = torch.tensor(images).reshape(count, height, width // phases, phases, 3).transpose(2, 3)
    return rows.reshape(count, height * phases, width // phases, 3).permute(0, 3, 1, 2)


def to_channel_tensor(values: IntArray | FloatArray, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.from_numpy(values[:, None, None]).to(dtype)


def sum_by_channel(layer: Sum, values: Sequence[IntArray | FloatArray]) -> FloatArray:
    """Return each output channel's sum of `values`, which has an array for each `Terms`."""
    total = np.zeros(layer.shape[0])
    for terms, addends in zip(layer.terms, values, strict=True):
        total += np.bincount(terms.out, addends, len(total))
    return total
