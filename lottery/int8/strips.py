"""The division of a network into segments whose layers take turns to compute strips of rows.

A map that only its own segment reads stores just the rows that are still needed. No row is
computed twice, but each strip decodes the weights again and moves the rows that it keeps.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lottery.int8.feature_maps import FeatureMap
from lottery.layer_graph.layers import Average, FloatArray, IntArray, Layer, Sum

MAX_OVERHEAD = 0.1
"""The instructions that strips may add to save memory, as a fraction of those without strips."""
_STRIP_COUNTS = np.array([1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40])
_MAX_SEGMENT_LAYERS = 16

# Approximate instruction counts on a Cortex-M4.
_MAC_COST, _PIXEL_COST, _TERM_COST, _CHANNEL_COST, _MOVED_BYTE_COST = 2, 5, 10, 150, 1


@dataclass(frozen=True, eq=False)
class Strips:
    """One layer's schedule. The last axis of each array is the strip."""

    first_rows: IntArray
    end_rows: IntArray
    first_stored_rows: IntArray
    """The first row in memory once the strip is computed. Rows of top padding are negative."""
    stored_rows: IntArray
    """The number of rows in memory, with padding, or 0 if the strip is empty."""

    def select_option(self, index: int) -> Strips:
        return Strips(*(array[index] for array in vars(self).values()))


Segment = dict[Layer, Strips]


def plan_segments(maps: dict[Layer, FeatureMap]) -> list[Segment]:
    """Return the segments that need the least memory within `MAX_OVERHEAD`."""
    planner = _Planner(maps)
    max_overhead = MAX_OVERHEAD * sum(map(_estimate_instructions, maps))
    peaks = np.unique(planner.memory[np.isfinite(planner.overhead)])
    index = bisect_left(peaks, True, key=lambda peak: planner.find_path(peak)[0] <= max_overhead)
    segments = []
    for end, length, option in planner.find_path(peaks[index])[1]:
        schedule = list(planner.schedule_backwards(end))[:length]
        segments.append({layer: strips.select_option(option) for layer, strips in schedule[::-1]})
    return segments


class _Planner:
    """Holds the costs of every segment, by its end, its length less 1, and its strip count."""

    def __init__(self, maps: dict[Layer, FeatureMap]) -> None:
        self._maps, self._layers = maps, list(maps)
        self._last_uses = {s: index for index, layer in enumerate(maps) for s in layer.sources}
        self._last_uses[self._layers[-1]] = len(maps)
        shape = (len(maps) + 1, _MAX_SEGMENT_LAYERS, len(_STRIP_COUNTS))
        self.memory: IntArray = np.zeros(shape, np.intp)
        self.overhead: FloatArray = np.full(shape, np.inf)
        last_uses = np.array([self._last_uses[layer] for layer in maps])
        full_bytes = np.array([m.get_byte_count(m.padded_height) for m in maps.values()])
        for end in range(1, len(maps) + 1):
            memory, workspace, overhead = np.zeros((3, len(_STRIP_COUNTS)), np.intp)
            for index, (layer, strips) in enumerate(self.schedule_backwards(end)):
                start, feature_map = end - 1 - index, maps[layer]
                step_rows = (strips.end_rows - strips.first_rows).max(1)
                workspace = np.maximum(workspace, feature_map.get_workspace_bytes(step_rows))
                memory += feature_map.get_byte_count(strips.stored_rows.max(1))
                overhead += _estimate_overhead(feature_map, strips)
                input_bytes = full_bytes[:start][last_uses[:start] >= start].sum()
                self.memory[end, index] = input_bytes + memory + workspace
                # The 1 makes shorter paths win ties.
                self.overhead[end, index] = overhead + (index > 0)

    def schedule_backwards(self, end: int) -> Iterator[tuple[Layer, Strips]]:
        """Yield the schedules of the layers before index `end`, for each of the strip counts."""
        strip_ends, counts = np.arange(_STRIP_COUNTS[-1] + 1), _STRIP_COUNTS[:, None]
        needed_ends: dict[Layer, IntArray] = {}
        needed_starts: dict[Layer, IntArray] = {}
        for layer in self._layers[max(0, end - _MAX_SEGMENT_LAYERS) : end][::-1]:
            if isinstance(layer, Average) and layer in needed_ends:
                return  # Its readers wait for all rows, so strips across it save nothing.
            feature_map = self._maps[layer]
            row_count, top = feature_map.row_count, -feature_map.top_padding
            bounds = needed_ends.get(layer, -(-row_count * strip_ends // counts))
            bounds = np.where(strip_ends < counts, np.minimum(bounds, row_count), row_count)
            first_rows, end_rows = bounds[:, :-1], bounds[:, 1:]
            if self._last_uses[layer] >= end or isinstance(layer, Average):
                first_stored = np.full_like(first_rows, top)
                stored = np.full_like(first_rows, feature_map.padded_height)
            else:
                first_stored = np.where(first_rows, needed_starts[layer].clip(top, first_rows), top)
                stored = end_rows + (end_rows == row_count) * feature_map.bottom_padding
                stored -= first_stored
            yield (
                layer,
                Strips(first_rows, end_rows, first_stored, stored * (end_rows > first_rows)),
            )
            for window in feature_map.windows:
                ends = np.maximum((bounds - 1) * window.stride + window.bottom + 1, 1) * (
                    bounds > 0
                )
                starts, source = first_rows * window.stride + window.top, window.source
                needed_ends[source] = np.maximum(ends, needed_ends.get(source, ends))
                needed_starts[source] = np.minimum(starts, needed_starts.get(source, starts))

    def find_path(self, max_bytes: int) -> tuple[float, list[tuple[int, int, int]]]:
        """Return the least overhead within `max_bytes`, and its segments: end, length, option."""
        overheads = np.where(self.memory <= max_bytes, self.overhead, np.inf)
        options: NDArray[np.intp] = overheads.argmin(2)
        best: list[tuple[float, list[tuple[int, int, int]]]] = [(0, [])]
        for end, row in enumerate(overheads.min(2).tolist()[1:], 1):
            total, index = min((best[end - 1 - i][0] + o, i) for i, o in enumerate(row[:end]))
            path = [*best[end - 1 - index][1], (end, index + 1, int(options[end, index]))]
            best.append((total, path))
        return best[-1]


def _count_terms(layer: Layer) -> int:
    return sum(len(terms.out) for terms in layer.terms) if isinstance(layer, Sum) else 0


def _estimate_step_cost(layer: Layer) -> int:
    return _TERM_COST * _count_terms(layer) + _CHANNEL_COST * layer.shape[0]


def _estimate_instructions(layer: Layer) -> int:
    channels, height, width = layer.shape
    pixel_cost = _MAC_COST * _count_terms(layer) + _PIXEL_COST * channels
    return height * width * pixel_cost + _estimate_step_cost(layer)


def _estimate_overhead(feature_map: FeatureMap, strips: Strips) -> IntArray:
    layer, is_active = feature_map.layer, strips.end_rows > strips.first_rows
    is_moved = is_active & (strips.first_stored_rows > -feature_map.top_padding)
    moved_rows = ((strips.first_rows - strips.first_stored_rows) * is_moved).sum(1)
    move_cost = _MOVED_BYTE_COST * moved_rows * feature_map.row_stride * layer.shape[0]
    overhead: IntArray = (is_active.sum(1) - 1) * _estimate_step_cost(layer) + move_cost
    return overhead
