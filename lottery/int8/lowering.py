"""Lowering of a model to the layers that the int8 kernels implement, without its dead channels."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from lottery.errors import InputError
from lottery.layer_graph.conversion import convert_graph
from lottery.layer_graph.dead_channels import eliminate_dead_channels
from lottery.layer_graph.layers import (
    Average,
    Channelwise,
    Image,
    IntArray,
    Layer,
    Product,
    Shape,
    Sum,
    Terms,
    sort_layers,
)
from lottery.models.tracing import trace_model

MAX_TAPS = 256
"""The maximum number of distinct (dy, dx) offsets in one `Terms`, whose index is one byte."""
_MAX_CHANNELS = 2**16 - 1
_MAX_COLUMN_PHASES = 4


@dataclass(frozen=True)
class Int8Graph:
    """Layers in execution order. The last is a linear `Sum` of one pixel: the logits.

    All terms of a `Sum` have one stride, and are sorted by output channel and then by source
    channel. Every `Average` is global.
    """

    layers: list[Layer]
    source_channels: dict[Layer, list[IntArray]]
    """For each source of a `Channelwise` layer, the channel that each output channel reads."""
    column_phases: int
    """Each image row is split into this many rows, of every n-th pixel, so that a strided first
    convolution reads consecutive bytes."""


def lower_model(model: nn.Module, size: tuple[int, int]) -> Int8Graph:
    """Raise InputError if `model`, which is in eval mode, has an operation without a kernel."""
    device = next(model.parameters()).device
    output = convert_graph(trace_model(model, torch.zeros(1, 3, *size, device=device)))
    if output.size != (1, 1):
        raise _create_error("logits that are a flattened map")
    if not isinstance(output, Sum) or output.activation != "linear":
        output = Sum(output.shape, [Terms.create_identity(output)], np.zeros(output.shape[0]))
    live_channels = {
        layer: np.arange(3) if isinstance(layer, Image) else np.sort(channels)
        for layer, channels in eliminate_dead_channels(output).items()
    }
    lowering = _Lowering(live_channels, _count_column_phases(list(live_channels)))
    for layer in live_channels:
        lowering.add_layer(layer)
    return Int8Graph(
        sort_layers(lowering.lowered[output]), lowering.source_channels, lowering.column_phases
    )


def find_taps(terms: Terms) -> tuple[IntArray, IntArray, IntArray]:
    """Return the distinct `dy` and `dx` pairs of `terms`, and the index of each term's pair."""
    top, left = terms.dy.min(), terms.dx.min()
    width = terms.dx.max() - left + 1
    if width == 1 and terms.dy.max() == top:
        return terms.dy[:1], terms.dx[:1], np.zeros(len(terms.dy), np.intp)
    positions = (terms.dy - top) * width + terms.dx - left
    is_used = np.bincount(positions) > 0
    rows, columns = np.divmod(np.flatnonzero(is_used), width)
    return rows + top, columns + left, (np.cumsum(is_used) - 1)[positions]


class _Lowering:
    def __init__(self, live_channels: dict[Layer, IntArray], column_phases: int) -> None:
        self._live_channels = live_channels
        self.column_phases = column_phases
        self.lowered: dict[Layer, Layer] = {}
        self.source_channels: dict[Layer, list[IntArray]] = {}

    def add_layer(self, layer: Layer) -> None:
        channels = self._live_channels[layer]
        shape = (len(channels), *layer.size)
        if len(channels) > _MAX_CHANNELS:
            raise _create_error(f"a layer of more than {_MAX_CHANNELS:,} channels")
        if isinstance(layer, Sum):
            terms = [self._lower_terms(layer, terms) for terms in layer.terms]
            self.lowered[layer] = _create_sum(
                Sum(shape, terms, layer.bias[channels], layer.activation)
            )
        elif isinstance(layer, Channelwise):
            self.lowered[layer] = self._lower_channelwise(layer, shape)
        else:
            phases = self.column_phases
            self.lowered[layer] = replace(layer, shape=(3, shape[1] * phases, shape[2] // phases))

    def _get_live_indices(self, layer: Layer, channels: IntArray) -> IntArray:
        if len(self._live_channels[layer]) == layer.shape[0]:
            return channels
        indices = np.zeros(layer.shape[0], np.intp)
        indices[self._live_channels[layer]] = np.arange(len(self._live_channels[layer]))
        return indices[channels]

    def _lower_terms(self, layer: Sum, terms: Terms) -> Terms:
        if isinstance(terms.source, Image):
            phases = self.column_phases
            stride = terms.stride[0] * phases, terms.stride[1] // phases
            dy, dx = terms.dy * phases + terms.dx % phases, terms.dx // phases
            terms = replace(terms, stride=stride, dy=dy, dx=dx)
        return replace(
            terms,
            source=self.lowered[terms.source],
            out=self._get_live_indices(layer, terms.out),
            channel=self._get_live_indices(terms.source, terms.channel),
        )

    def _lower_channelwise(self, layer: Channelwise, shape: Shape) -> Layer:
        channels = [
            self._get_live_indices(source, self._live_channels[layer]) for source in layer.sources
        ]
        lowered = replace(layer, shape=shape, source=self.lowered[layer.source])
        if isinstance(lowered, Product):
            lowered.gate = self.lowered[lowered.gate]
        if isinstance(lowered, Average):
            height, width = lowered.source.size
            if (lowered.rows, lowered.columns) != ([(0, height)], [(0, width)]):
                return _create_sum(_convert_average(lowered, channels[0]))
        self.source_channels[lowered] = channels
        return lowered


def _count_column_phases(layers: list[Layer]) -> int:
    strides = set[int]()
    for layer in layers:
        if isinstance(layer, Sum):
            strides |= {t.stride[1] for t in layer.terms if isinstance(t.source, Image)}
        elif any(isinstance(source, Image) for source in layer.sources):
            return 1
    if len(strides) != 1 or (stride := strides.pop()) > _MAX_COLUMN_PHASES:
        return 1
    image = next(layer for layer in layers if isinstance(layer, Image))
    return 1 if image.size[1] % stride else stride


def _convert_average(layer: Average, source_channels: IntArray) -> Sum:
    """Return the depthwise convolution that equals a pooling with evenly spaced windows."""
    strides, sides = [], []
    for bounds in (np.array(layer.rows), np.array(layer.columns)):
        stride = int(bounds[1, 0]) if len(bounds) > 1 else 1
        if not stride or (bounds != [0, bounds[0, 1]] + stride * np.c_[: len(bounds)]).any():
            raise _create_error("average pooling with uneven windows")
        strides.append(stride)
        sides.append(bounds[0, 1])
    out, dy, dx = np.indices((layer.shape[0], *sides)).reshape(3, -1)
    weight = np.full(len(out), 1 / (sides[0] * sides[1]))
    terms = Terms(layer.source, (strides[0], strides[1]), out, source_channels[out], dy, dx, weight)
    return Sum(layer.shape, [terms], np.zeros(layer.shape[0]))


def _create_sum(layer: Sum) -> Sum:
    """Return `layer` with one stride. Terms of another, as in a shortcut, get their own layer."""
    terms_by_stride: dict[tuple[int, int], list[Terms]] = defaultdict(list)
    for terms in layer.terms:
        if isinstance(terms.source, Average) and layer.size != (1, 1):
            raise _create_error("a padded convolution of a global average")
        if layer.size == (1, 1):
            terms = replace(terms, stride=(1, 1))
        if (np.ptp(terms.dy) + 1) * (np.ptp(terms.dx) + 1) <= MAX_TAPS:
            terms_by_stride[terms.stride].append(terms)
        else:
            chunks = find_taps(terms)[2] // MAX_TAPS
            terms_by_stride[terms.stride] += [
                terms.select_terms(chunks == chunk) for chunk in np.unique(chunks)
            ]
    if len(terms_by_stride) <= 1:
        return replace(layer, terms=next(iter(terms_by_stride.values()), []))
    fused_terms = terms_by_stride.pop((1, 1), [])
    for group in terms_by_stride.values():
        channels = np.unique(np.hstack([terms.out for terms in group]))
        branch = Sum(
            (len(channels), *layer.size),
            [replace(terms, out=np.searchsorted(channels, terms.out)) for terms in group],
            np.zeros(len(channels)),
        )
        fused_terms.append(replace(Terms.create_identity(branch), out=channels))
    return replace(layer, terms=fused_terms)


def _create_error(feature: str) -> InputError:
    return InputError(f"The int8 C export does not support {feature}. Omit --int8.")
