"""The geometry of each layer's output in the scratch memory, and the rows that its readers need."""

from dataclasses import dataclass

import numpy as np

from lottery.int8.term_tables import TermTable
from lottery.layer_graph.layers import Average, IntArray, Layer, MaxPool, Sum

TILE_WIDTH = 4
"""The number of adjacent pixels that the `Sum` kernel computes at once."""


@dataclass(frozen=True)
class RowWindow:
    """Row y of a layer reads the rows y × `stride` + `top` to `bottom`, inclusive, of `source`."""

    source: Layer
    stride: int
    top: int
    bottom: int


@dataclass(eq=False)
class FeatureMap:
    """A layer's output: a plane of bytes for each channel, with all of its rows or a few.

    The padding after one row also serves as the padding before the next.
    """

    layer: Layer
    width: int
    """The bytes in a row, without padding."""
    row_count: int
    """The rows that steps iterate over. For an `Average`, they are those of its source."""
    windows: list[RowWindow]
    term_tables: list[TermTable]
    column_padding: int = 0
    top_padding: int = 0
    bottom_padding: int = 0

    @property
    def row_stride(self) -> int:
        return self.width + self.column_padding

    @property
    def padded_height(self) -> int:
        return self.top_padding + self.layer.size[0] + self.bottom_padding

    @property
    def is_padded(self) -> bool:
        return bool(self.column_padding or self.top_padding or self.bottom_padding)

    @property
    def term_capacity(self) -> int:
        """The maximum number of entries in an output channel, rounded up to whole pairs."""
        count = int(np.max(sum(table.entry_counts for table in self.term_tables), initial=1))
        return count + count % 2

    def get_plane_stride[T: (int, IntArray)](self, stored_rows: T) -> T:
        return self.column_padding + stored_rows * self.row_stride

    def get_byte_count[T: (int, IntArray)](self, stored_rows: T) -> T:
        """Return the size of the planes. An `Average` has a 32-bit sum after each pixel."""
        sum_bytes = 4 * isinstance(self.layer, Average)
        return self.layer.shape[0] * (self.get_plane_stride(stored_rows) + sum_bytes)

    def get_workspace_bytes(self, step_rows: IntArray) -> IntArray:
        """Return the temporary memory for a step that computes `step_rows` rows."""
        if isinstance(self.layer, MaxPool):
            return (
                0 * step_rows + self.layer.source.size[1] + 2 * self.layer.columns.size + TILE_WIDTH
            )
        if not isinstance(self.layer, Sum):
            return 0 * step_rows
        overhang = -self.width % TILE_WIDTH
        return 6 * self.term_capacity + step_rows * (self.width + overhang if overhang else 0)


def create_feature_maps(layers: list[Layer]) -> dict[Layer, FeatureMap]:
    maps: dict[Layer, FeatureMap] = {}
    for layer in layers:
        all_terms = layer.terms if isinstance(layer, Sum) else []
        tables = [TermTable.from_terms(terms, layer.shape[0]) for terms in all_terms]
        maps[layer] = FeatureMap(
            layer,
            4 if layer is layers[-1] else layer.size[1],  # A logit is a 32-bit accumulator.
            layer.source.size[0] if isinstance(layer, Average) else layer.size[0],
            _list_row_windows(layer, tables, maps),
            tables,
        )
        for terms, table in zip(all_terms, tables, strict=True):
            source, (height, width) = maps[terms.source], terms.source.size
            last_row, last_column = (np.array(layer.size) - 1) * terms.stride
            source.top_padding = max(source.top_padding, -int(table.tap_dy.min()))
            bottom = last_row + table.tap_dy.max() - (height - 1)
            source.bottom_padding = int(max(source.bottom_padding, bottom))
            right = last_column + table.tap_dx.max() - (width - 1)
            source.column_padding = max(source.column_padding, -int(table.tap_dx.min()), int(right))
    _equalize_row_strides(maps)
    return maps


def _list_row_windows(
    layer: Layer, tables: list[TermTable], maps: dict[Layer, FeatureMap]
) -> list[RowWindow]:
    if isinstance(layer, Sum):
        windows = [
            RowWindow(terms.source, terms.stride[0], int(table.tap_dy[0]), int(table.tap_dy[-1]))
            for terms, table in zip(layer.terms, tables, strict=True)
        ]
    elif isinstance(layer, MaxPool):
        top = -layer.rows.padding
        windows = [RowWindow(layer.source, layer.rows.stride, top, top + layer.rows.size - 1)]
    else:
        windows = [RowWindow(source, int(source.size[0] > 1), 0, 0) for source in layer.sources]
    return [
        RowWindow(window.source, 0, 0, maps[window.source].row_count - 1)
        if isinstance(window.source, Average)
        else window
        for window in windows
    ]


def _equalize_row_strides(maps: dict[Layer, FeatureMap]) -> None:
    """Pad the sources of each `Sum` to one row stride, so that one offset moves all its terms."""
    groups = [
        [maps[source] for source in layer.sources]
        for layer in maps
        if isinstance(layer, Sum) and layer.size[0] > 1
    ]
    while unequal := [group for group in groups if len({m.row_stride for m in group}) > 1]:
        for group in unequal:
            row_stride = max(feature_map.row_stride for feature_map in group)
            for feature_map in group:
                feature_map.column_padding = row_stride - feature_map.width
