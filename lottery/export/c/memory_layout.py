"""Allocation of feature maps in the scratch memory. Sizes and offsets are in floats."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np

from lottery.layer_graph.allocation import Buffer, allocate_buffers
from lottery.layer_graph.layers import IntArray, Layer, MaxPool, Sum, Terms

LINE_FLOATS = 16
"""The number of floats in a cache line, and in the widest vector register."""


@dataclass(eq=False)
class FeatureMap:
    """The location of a feature map, with the fields of `struct feature_map` in `kernels.c`."""

    leading_padding: int
    channels: int
    height: int
    width: int
    row_stride: int
    plane_stride: int
    start: int = 0

    @classmethod
    def create_padded(cls, channels: int, size: tuple[int, int], padding: int) -> Self:
        """Return a map in which adjacent rows, and adjacent planes, share their padding."""
        row_stride = size[1] + padding
        leading_padding = _round_up_to_line(padding * row_stride + padding)
        plane_stride = _round_up_to_line((size[0] + padding) * row_stride)
        return cls(leading_padding, channels, *size, row_stride, plane_stride)

    @property
    def float_count(self) -> int:
        """The allocated size, with one extra line that the last vector store may overrun into."""
        plane_floats = _round_up_to_line(self.channels * self.plane_stride)
        return self.leading_padding + plane_floats + LINE_FLOATS


@dataclass(frozen=True, eq=False)
class GatherBuffer:
    """Copies of a map, in which each term of a strided convolution reads consecutive floats."""

    map: FeatureMap
    origins: IntArray
    """The offset of each copy's first float from the start of the source map."""
    offsets: IntArray
    """The offset of each term's first input from the start of `map`."""


class MemoryLayout:
    def __init__(self, live_channels: dict[Layer, IntArray]) -> None:
        self.live_channels = live_channels
        # Maps of one size have one padding, so that a sum reads them all with one row stride.
        padding: dict[tuple[int, int], int] = defaultdict(int)
        for layer in live_channels:
            for terms in layer.terms if isinstance(layer, Sum) else ():
                size = terms.source.size
                padding[size] = max(padding[size], int(terms.compute_padding(layer.size).max()))
        self.maps = {
            layer: FeatureMap.create_padded(len(channels), layer.size, padding[layer.size])
            for layer, channels in live_channels.items()
        }
        self.gather_buffers: dict[Terms, GatherBuffer] = {}
        self.pool_buffers: dict[MaxPool, FeatureMap] = {}
        usage_steps: dict[FeatureMap, list[int]] = defaultdict(list)
        for step, layer in enumerate(live_channels):
            for used in [
                *(self.maps[x] for x in (layer, *layer.sources)),
                *self._add_temporary_buffers(layer),
            ]:
                usage_steps[used].append(step)
        self.float_count = _assign_offsets(usage_steps) + self._compute_overread()

    def get_plane_indices(self, layer: Layer, channels: IntArray) -> IntArray:
        """Return the index of the plane that stores each of `channels` of `layer`."""
        indices = np.zeros(layer.shape[0], np.intp)
        indices[self.live_channels[layer]] = np.arange(len(self.live_channels[layer]))
        return indices[channels]

    def get_input_offsets(self, terms: Terms) -> IntArray:
        """Return the scratch offset that each term reads for the first output pixel."""
        if buffer := self.gather_buffers.get(terms):
            return buffer.map.start + buffer.offsets
        return self.maps[terms.source].start + self._get_source_offsets(terms)

    def _get_source_offsets(self, terms: Terms) -> IntArray:
        source = self.maps[terms.source]
        indices = self.get_plane_indices(terms.source, terms.channel)
        return indices * source.plane_stride + terms.dy * source.row_stride + terms.dx

    def _add_temporary_buffers(self, layer: Layer) -> list[FeatureMap]:
        """Register and return the buffers that `layer` needs only while it runs."""
        if isinstance(layer, MaxPool):
            height, width = layer.size[0], layer.source.size[1]
            row_stride = _round_up_to_line(width + 2 * layer.columns.size)
            self.pool_buffers[layer] = FeatureMap(
                _round_up_to_line(layer.columns.size),
                1,
                height,
                width,
                row_stride,
                height * row_stride,
            )
            return [self.pool_buffers[layer]]
        if not isinstance(layer, Sum) or layer.size == (1, 1):
            return []
        strided = [t for t in layer.terms if t.stride != (1, 1) or t.source.size != layer.size]
        self.gather_buffers |= {
            terms: self._create_gather_buffer(terms, self.maps[layer]) for terms in strided
        }
        return [self.gather_buffers[terms].map for terms in strided]

    def _create_gather_buffer(self, terms: Terms, out: FeatureMap) -> GatherBuffer:
        """Give one copy to terms that are whole strides apart, if a row of `out` is wide enough."""
        stride_y, stride_x = terms.stride
        dy = terms.dy - terms.dy.min()
        dx = terms.dx - terms.dx.min()
        keys = (
            terms.channel,
            dy % stride_y,
            dx % stride_x,
            dx // stride_x // (out.row_stride - out.width + 1),
        )
        key = np.ravel_multi_index(keys, [part.max() + 1 for part in keys])
        _, first_terms, copy_indices = np.unique(key, return_index=True, return_inverse=True)
        top, left = dy[first_terms], dx[first_terms]
        np.minimum.at(top, copy_indices, dy)
        np.minimum.at(left, copy_indices, dx)
        row_shifts = (dy - top[copy_indices]) // stride_y
        column_shifts = (dx - left[copy_indices]) // stride_x
        height = out.height + int(row_shifts.max())
        copies = FeatureMap(
            0, len(first_terms), height, out.row_stride, out.row_stride, height * out.row_stride
        )
        corner = (
            (top - dy[first_terms]) * self.maps[terms.source].row_stride + left - dx[first_terms]
        )
        offsets = copy_indices * copies.plane_stride + row_shifts * out.row_stride + column_shifts
        return GatherBuffer(copies, self._get_source_offsets(terms)[first_terms] + corner, offsets)

    def _compute_overread(self) -> int:
        """Return how many floats past a map a kernel may read, in lanes that it then discards."""
        overreads = [LINE_FLOATS * pool.columns.stride for pool in self.pool_buffers]
        for terms, buffer in self.gather_buffers.items():
            source, copies = self.maps[terms.source], buffer.map
            rows = (copies.height - 1) * terms.stride[0] * source.row_stride
            end = (
                int(buffer.origins.max())
                + rows
                + _round_up_to_line(copies.row_stride) * terms.stride[1]
            )
            overreads.append(end - source.channels * source.plane_stride)
        return max([0, *overreads])


def _assign_offsets(usage_steps: dict[FeatureMap, list[int]]) -> int:
    """Set the start of each map, by its lifetime. Return the total size."""
    buffers = {m: Buffer(m.float_count, steps[0], steps[-1]) for m, steps in usage_steps.items()}
    float_count = allocate_buffers(buffers.values())
    for feature_map, buffer in buffers.items():
        feature_map.start = buffer.offset + feature_map.leading_padding
    return float_count


def _round_up_to_line(float_count: int) -> int:
    return -(-float_count // LINE_FLOATS) * LINE_FLOATS
