"""The order of an int8 network's steps, and the location of its buffers in the scratch memory."""

from dataclasses import dataclass

from lottery.int8.feature_maps import TILE_WIDTH, create_feature_maps
from lottery.int8.strips import plan_segments
from lottery.layer_graph.allocation import Buffer, allocate_buffers
from lottery.layer_graph.layers import Layer, Sum

_ALIGNMENT = 4


@dataclass(frozen=True)
class Step:
    """One call of a layer's kernel, with the fields of `struct step` in the C code."""

    layer: Layer
    first_row: int
    end_row: int
    first_stored_row: int


class MemoryPlan:
    def __init__(self, layers: list[Layer]) -> None:
        self.maps = create_feature_maps(layers)
        self.steps: list[Step] = []
        self.stored_rows: dict[Layer, int] = {}
        buffers: dict[Layer, Buffer] = {}
        workspaces: dict[Layer, Buffer] = {}
        for time, segment in enumerate(plan_segments(self.maps)):
            workspace, steps = Buffer(0, time, time), []
            for layer, strips in segment.items():
                feature_map, step_rows = self.maps[layer], strips.end_rows - strips.first_rows
                self.stored_rows[layer] = row_count = int(strips.stored_rows.max())
                buffers[layer] = Buffer(
                    _align_size(feature_map.get_byte_count(row_count)), time, time
                )
                for source in layer.sources:
                    buffers[source].last_use = time
                workspace_bytes = _align_size(int(feature_map.get_workspace_bytes(step_rows).max()))
                workspace.size = max(workspace.size, workspace_bytes)
                workspaces[layer] = workspace
                columns = strips.first_rows, strips.end_rows, strips.first_stored_rows
                steps += [
                    (strip, Step(layer, *(int(column[strip]) for column in columns)))
                    for strip in step_rows.nonzero()[0]
                ]
            self.steps += [step for _, step in sorted(steps, key=lambda pair: pair[0])]
        size = allocate_buffers([*buffers.values(), *dict.fromkeys(workspaces.values())])
        self.map_offsets = {layer: buffer.offset for layer, buffer in buffers.items()}
        self.workspace_offsets = {layer: buffer.offset for layer, buffer in workspaces.items()}
        # The last tile of a row reads past its end, for pixels that it then discards.
        strides = [t.stride[1] for layer in layers if isinstance(layer, Sum) for t in layer.terms]
        self.scratch_bytes = size + TILE_WIDTH * max(strides, default=1) + _ALIGNMENT


def _align_size(byte_count: int) -> int:
    return byte_count + -byte_count % _ALIGNMENT
