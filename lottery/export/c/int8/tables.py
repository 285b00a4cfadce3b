"""Generation of the code of an int8 network: the kernels, and the tables that they run."""

from pathlib import Path
from string import Template

from lottery.export.c.int8.records import encode_records
from lottery.export.c.requirements import get_symbol_prefix
from lottery.export.c.source import (
    Source,
    assemble_source,
    format_array,
    format_floats,
    read_template,
)
from lottery.int8.activations import SIGMOID_TABLE, has_parameters
from lottery.int8.footprint import count_max_sources, list_sum_kernels
from lottery.int8.memory_plan import MemoryPlan
from lottery.int8.network import Int8Network
from lottery.layer_graph.layers import Average, Image, Layer, MaxPool, Product, Sum
from lottery.tickets.card import Card

_KERNEL_NAMES = {
    Image: "image",
    Sum: "sum",
    MaxPool: "max_pool",
    Average: "average",
    Product: "product",
}


def generate_int8_source(
    network: Int8Network, plan: MemoryPlan, card: Card, output_path: Path
) -> Source:
    layers, prefix = network.graph.layers, get_symbol_prefix(output_path)
    constants = (
        f"enum {{ LAYER_COUNT = {len(layers)}, MAX_SOURCE_COUNT = {count_max_sources(layers)}, "
        f"COLUMN_PHASES = {network.graph.column_phases} }};"
    )
    kernels = "\n\n".join(
        read_template(f"int8/{name}.c", prefix)
        for name in ("structures", "tiles", *_KERNEL_NAMES.values())
    )
    kernels = Template(kernels).substitute(sigmoid_table=", ".join(map(str, SIGMOID_TABLE)))
    writer = _TableWriter(network, plan)
    descriptions = [writer.describe_layer(layer) for layer in layers]
    steps = [
        f"{{{writer.indices[s.layer]},{s.first_row},{s.end_row},{s.first_stored_row}}}"
        for s in plan.steps
    ]
    parts = [
        constants,
        kernels,
        *writer.definitions.values(),
        "static const struct layer layers[] = {\n" + ",\n".join(descriptions) + "};",
        format_array("struct step", "steps", steps),
        format_array("float", "logit_scales", format_floats(network.logit_scales)),
        read_template("int8/predict.c", prefix),
    ]
    return assemble_source("\n\n".join(parts), plan.scratch_bytes, card, output_path)


class _TableWriter:
    def __init__(self, network: Int8Network, plan: MemoryPlan) -> None:
        self._network, self._plan = network, plan
        self._sum_kernels = list_sum_kernels(network.graph.layers)
        self.indices = {layer: index for index, layer in enumerate(network.graph.layers)}
        self.definitions: dict[str, str] = {}
        """The arrays and functions that the layers' descriptions refer to, by name."""

    def describe_layer(self, layer: Layer) -> str:
        """Return the initializer of the `struct layer`."""
        plan, quantized = self._plan, self._network.layers[layer]
        feature_map, zero_points = plan.maps[layer], quantized.output.zero_points
        is_filled = feature_map.is_padded and zero_points.any()
        fields = {
            "run": f"run_{_KERNEL_NAMES[type(layer)]}",
            "records": self._add_array("uint8_t", [*encode_records(quantized, feature_map)]),
            "zero_points": self._add_array("uint8_t", zero_points.tolist() if is_filled else []),
            "sources": self._add_array("struct source", self._describe_sources(layer)),
            "start": plan.map_offsets[layer] + feature_map.column_padding,
            "plane_stride": feature_map.get_plane_stride(plan.stored_rows[layer]),
            "workspace": plan.workspace_offsets[layer],
            "channels": layer.shape[0],
            "height": layer.size[0],
            "width": feature_map.width,
            "row_stride": feature_map.row_stride,
            "top_padding": feature_map.top_padding,
            "bottom_padding": feature_map.bottom_padding,
        }
        if isinstance(layer, Sum):
            row_step, column_step = layer.terms[0].stride if layer.terms else (1, 1)
            fields |= {
                "compute_tiles": self._add_kernel(*self._sum_kernels[layer]),
                "term_capacity": feature_map.term_capacity,
                "source_count": len(layer.terms),
                "row_step": row_step,
                "column_step": column_step,
                "has_parameters": int(has_parameters(layer.activation)),
            }
        return "    {" + ", ".join(f".{name} = {value}" for name, value in fields.items()) + "}"

    def _describe_sources(self, layer: Layer) -> list[str]:
        if not isinstance(layer, Sum):
            return [f"{{.layer = {self.indices[source]}}}" for source in layer.sources]
        descriptions = []
        for source, table in zip(layer.sources, self._plan.maps[layer].term_tables, strict=True):
            offsets = (table.tap_dy * self._plan.maps[source].row_stride + table.tap_dx).tolist()
            taps = self._add_array("int32_t", offsets if table.tap_bits else [])
            offset = 0 if table.tap_bits else offsets[0]
            fields = taps, offset, self.indices[source], int(table.keeps_cursor), table.tap_bits
            descriptions.append("{" + ", ".join(map(str, fields)) + "}")
        return descriptions

    def _add_kernel(self, activation: str, column_step: int) -> str:
        name = f"compute_{activation}_tiles_{column_step}"
        self.definitions[name] = (
            f"KERNEL void {name}(const struct tile_job *job) {{\n"
            f"    compute_tiles(job, {activation.upper()}, {column_step});\n}}"
        )
        return name

    def _add_array(self, c_type: str, items: list[int] | list[str]) -> str:
        if not items:
            return "NULL"
        name = f"t{len(self.definitions)}"
        self.definitions[name] = format_array(c_type, name, list(map(str, items)))
        return name
