"""The memory of one layer's output, for a batch of up to `LANE_COUNT` images."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lottery.training.fused.kernels import IDENTITY, RELU, Floats, Indices
from lottery.training.fused.vectors import LANE_COUNT, PARTIAL_COUNT

NO_VALUES = np.empty(0, np.float32)


@dataclass(eq=False)
class FeatureMap:
    """Its layout is height × width × channels × images, with a border of `padding` zeros."""

    height: int
    width: int
    channel_count: int
    activation: int = IDENTITY
    padding: int = 0
    """Layers may increase it until `allocate_maps` is called."""
    values: Floats = field(init=False)
    saved: Floats = field(init=False)
    """The values before the activation, if its derivative needs them."""
    bias_sums: Floats = field(init=False)

    @property
    def pixel_stride(self) -> int:
        """It is odd, so that the pixels of a channel do not share one cache set."""
        return self.channel_count | 1

    @property
    def row_stride(self) -> int:
        return (self.width + 2 * self.padding) * self.pixel_stride

    @cached_property
    def addresses(self) -> Indices:
        """The address of each pixel, as height × width."""
        ys, xs = (np.arange(n, dtype=np.int32) + self.padding for n in (self.height, self.width))
        return ys[:, None] * self.row_stride + xs * self.pixel_stride

    @cached_property
    def tensor(self) -> Tensor:
        """A view of `values` as images × channels × height × width."""
        return torch.from_numpy(self.values).as_strided(
            (LANE_COUNT, self.channel_count, self.height, self.width),
            (1, LANE_COUNT, self.row_stride * LANE_COUNT, self.pixel_stride * LANE_COUNT),
            int(self.addresses[0, 0]) * LANE_COUNT,
        )


def allocate_maps(maps: Sequence[FeatureMap]) -> Floats:
    """Allocate the arrays of `maps`, and return their concatenated `bias_sums`."""
    shapes = [
        (
            1 if each.activation in (IDENTITY, RELU) else 2,
            (each.height + 2 * each.padding) * each.row_stride * LANE_COUNT,
        )
        for each in maps
    ]
    # NumPy requests huge pages for one large array, but does not align it to a cache line.
    memory = np.zeros(sum(count * size for count, size in shapes) + LANE_COUNT, np.float32)
    start, first_channel = -(memory.ctypes.data // memory.itemsize) % LANE_COUNT, 0
    bias_sums = np.zeros((sum(each.channel_count for each in maps), PARTIAL_COUNT), np.float32)
    for each, (count, size) in zip(maps, shapes, strict=True):
        arrays = memory[start : start + count * size].reshape(count, size)
        each.values, each.saved = arrays[0], arrays[-1]
        each.bias_sums = bias_sums[first_channel : first_channel + each.channel_count]
        start, first_channel = start + count * size, first_channel + each.channel_count
    return bias_sums


def stack_addresses(*grids: Indices) -> Indices:
    """Return a row for each pixel, with its address in each of `grids`."""
    return np.stack([grid.ravel() for grid in grids], axis=1)
