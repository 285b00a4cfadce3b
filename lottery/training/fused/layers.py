"""The fused layers. Each lists the kernel calls of its two passes, which take a `part_count`."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from torch import nn

from lottery.training.fused.feature_map import NO_VALUES, FeatureMap, stack_addresses
from lottery.training.fused.kernels import (
    IDENTITY,
    Indices,
    convolve,
    convolve_dense,
    propagate_gradients,
    scale_pixels,
    sum_pixels,
)
from lottery.training.fused.parameters import LayerParameters
from lottery.training.fused.vectors import LANE_COUNT

type Calls = list[Callable[[int], None]]


class Convolution:
    """A square convolution that pads by half its kernel, with its batch norm and activation."""

    parameters: LayerParameters

    def __init__(
        self, conv: nn.Conv2d, norm: nn.BatchNorm2d | None, activation: int, source: FeatureMap
    ) -> None:
        self.conv, self.norm, self.source = conv, norm, source
        self._stride, self._padding = conv.stride[0], conv.kernel_size[0] // 2
        height, width = (-(-side // self._stride) for side in (source.height, source.width))
        self.output = FeatureMap(height, width, conv.out_channels, activation, self._padding)
        source.padding = max(source.padding, self._padding)
        self.shortcut: FeatureMap | None = None
        """The map that is added before the activation."""
        self.bypass: FeatureMap | None = None
        """The output of the later layer that has `source` as its shortcut."""

    def list_forward_calls(self) -> Calls:
        source, output, parameters = self.source, self.output, self.parameters
        _, channels, ys, xs = self._compute_coordinates()
        addresses = stack_addresses(
            output.addresses,
            source.addresses[:: self._stride, :: self._stride],
            (self.shortcut or output).addresses,
        )
        row_size = source.channel_count * self.conv.kernel_size[0] ** 2
        is_dense = len(parameters.values) == output.channel_count * row_size
        kernel: Any = convolve_dense if is_dense and output.channel_count % 2 == 0 else convolve
        call = partial(
            kernel,
            *(output.values, output.saved, source.values),
            self.shortcut.values if self.shortcut else NO_VALUES,
            *(addresses, parameters.starts),
            ys * source.row_stride + xs * source.pixel_stride + channels,
            *(parameters.values, parameters.scales, parameters.biases, output.activation),
        )
        return [call]

    def list_backward_calls(self) -> Calls:
        """Return a call for each phase of the stride, whose pixels all meet the same weights."""
        source, output, parameters, stride = self.source, self.output, self.parameters, self._stride
        out_channels, channels, ys, xs = self._compute_coordinates()
        offsets = (
            out_channels - ys // stride * output.row_stride - xs // stride * output.pixel_stride
        )
        group_count = stride * stride * source.channel_count
        groups = (ys % stride * stride + xs % stride) * source.channel_count + channels
        order = groups.astype(np.min_scalar_type(group_count)).argsort(kind="stable")  # By radix.
        starts = np.append(0, np.bincount(groups, minlength=group_count).cumsum()).astype(np.int32)
        offsets, origins = offsets[order], np.stack([order, out_channels[order]], 1, dtype=np.int32)
        calls: Calls = []
        for phase, (y, x) in enumerate(product(range(stride), repeat=2)):
            grid = source.addresses[y::stride, x::stride]
            addresses = stack_addresses(
                grid,
                output.addresses[: grid.shape[0], : grid.shape[1]],
                self.bypass.addresses if self.bypass else grid,
            )
            call = partial(
                propagate_gradients,
                *(source.values, source.saved, source.bias_sums, output.values),
                self.bypass.values if self.bypass else NO_VALUES,
                *(addresses, starts[phase * source.channel_count :], offsets, origins),
                *(parameters.values, parameters.scales, parameters.correlations, source.activation),
            )
            calls.append(call)
        return calls

    def _compute_coordinates(self) -> tuple[Indices, Indices, Indices, Indices]:
        """Return each weight's output channel, input channel, and y and x from the center."""
        conv, side = self.conv, self.conv.kernel_size[0]
        group_size, counts = conv.in_channels // conv.groups, np.diff(self.parameters.starts)
        out_channels = np.repeat(np.arange(conv.out_channels, dtype=np.int32), counts)
        columns = self.parameters.indices - out_channels * (group_size * side * side)
        grid = np.indices((group_size, side, side), np.int32)
        channels, ys, xs = grid.reshape(3, -1).take(columns, axis=1)
        channels += out_channels // (conv.out_channels // conv.groups) * group_size
        return out_channels, channels, ys - self._padding, xs - self._padding


class MeanPooling:
    def __init__(self, source: FeatureMap) -> None:
        self.source, self.output = source, FeatureMap(1, 1, source.channel_count)
        self.gated, self.gates = source, np.zeros(source.pixel_stride * LANE_COUNT, np.float32)
        """The output and the factors of the `Gating` that also reads `source`, if there is one."""

    def list_forward_calls(self) -> Calls:
        output, addresses = self.output, stack_addresses(*[self.source.addresses] * 2)
        targets = output.values, output.saved, output.bias_sums
        return [partial(sum_pixels, *targets, self.source.values, NO_VALUES, addresses, IDENTITY)]

    def list_backward_calls(self) -> Calls:
        source, gated = self.source, self.gated
        call = partial(
            scale_pixels,
            *(source.values, source.saved, source.bias_sums, gated.values),
            stack_addresses(source.addresses, gated.addresses),
            *(self.gates, self.output.values, -source.activation),
        )
        return [call]


class Gating:
    """Multiplies the source of `pooling` by `gate`. `pooling` computes that source's gradient."""

    def __init__(self, pooling: MeanPooling, gate: FeatureMap) -> None:
        self._source, self._gates, self._gate = pooling.source, pooling.gates, gate
        self.output = FeatureMap(self._source.height, self._source.width, gate.channel_count)
        pooling.gated = self.output

    def list_forward_calls(self) -> Calls:
        output = self.output
        call = partial(
            scale_pixels,
            *(output.values, output.saved, output.bias_sums, self._source.values),
            stack_addresses(output.addresses, self._source.addresses),
            *(self._gate.values, np.zeros_like(self._gates), IDENTITY),
        )
        return [call]

    def list_backward_calls(self) -> Calls:
        gate, output = self._gate, self.output
        call = partial(
            sum_pixels,
            *(gate.values, gate.saved, gate.bias_sums, output.values, self._source.values),
            *(stack_addresses(output.addresses, self._source.addresses), -gate.activation),
        )
        return [lambda part_count: np.copyto(self._gates, gate.values), call]
