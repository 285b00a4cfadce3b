"""Generation of the float C code: a function for each layer, with its tables and kernel calls."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from string import Template
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import fx

from lottery.export.c.memory_layout import LINE_FLOATS, FeatureMap, MemoryLayout
from lottery.export.c.requirements import get_symbol_prefix
from lottery.export.c.source import (
    Source,
    assemble_source,
    format_array,
    format_floats,
    read_template,
)
from lottery.layer_graph.conversion import convert_graph
from lottery.layer_graph.dead_channels import eliminate_dead_channels
from lottery.layer_graph.layers import Average, Image, Layer, MaxPool, Product, Sum, Window
from lottery.tickets.card import Card

_INDEX_TYPES = {"narrow": "uint16_t", "wide": "uint32_t"}
_IMAGE_PARAMETERS = {"image": "const float *", "rgb": "const unsigned char *"}
_STRUCT_NAMES = {FeatureMap: "feature_map", Window: "window"}


def generate_float_source(graph: fx.Graph, card: Card, output_path: Path) -> Source:
    layout = MemoryLayout(eliminate_dead_channels(convert_graph(graph)))
    sum_names: dict[_SumVariant, str] = {}
    definitions, calls = zip(*_generate_functions(layout, sum_names), strict=True)
    sums = [variant.format_function(name) for variant, name in sum_names.items()]
    prefix = get_symbol_prefix(output_path)
    predict = Template(read_template("predict.c", prefix)).substitute(calls="\n".join(calls))
    code = "\n\n".join([read_template("kernels.c", prefix), *sums, *definitions, predict])
    scratch_bytes = 4 * (layout.float_count + LINE_FLOATS)  # The extra line allows for alignment.
    return assemble_source(code, scratch_bytes, card, output_path)


def _generate_functions(
    layout: MemoryLayout, sum_names: dict[_SumVariant, str]
) -> Iterator[tuple[str, str]]:
    """Yield a function definition and a call of it for each layer, and then for the logits."""
    output_layer = list(layout.live_channels)[-1]
    for index, layer in enumerate(layout.live_channels):
        builder = _FunctionBuilder(layout, sum_names)
        builder.add_layer(layer)
        yield builder.format_function(
            f"run_layer_{index}", _IMAGE_PARAMETERS if isinstance(layer, Image) else {}
        )
    builder = _FunctionBuilder(layout, sum_names)
    planes = builder.add_index_table(
        layout.get_plane_indices(output_layer, np.arange(output_layer.shape[0]))
    )
    builder.add_call("copy_logits", "logits", layout.maps[output_layer], planes)
    yield builder.format_function("write_logits", {"logits": "float *"})


class _SumVariant(NamedTuple):
    """The constants of `sum_terms`. Layers that agree in them share one copy of its code.

    A copy for each layer is no faster, and takes twice as long to compile.
    """

    height: int
    width: int
    row_stride: int
    plane_stride: int
    count_field: str
    offset_field: str
    activation: str

    def format_function(self, name: str) -> str:
        count_type, offset_type = _INDEX_TYPES[self.count_field], _INDEX_TYPES[self.offset_field]
        return f"""\
__attribute__((nonnull)) LAYER void {name}(
        float *scratch, int start, int leading_padding, int channels, const float *in,
        const {count_type} *counts, const {offset_type} *offsets, const float *weights,
        const float *biases) {{
    const struct feature_map out = {{
        start, leading_padding, channels, {", ".join(map(str, self[:4]))}}};
    sum_terms(scratch, out, in, (struct index_table){{.{self.count_field} = counts}},
        (struct index_table){{.{self.offset_field} = offsets}}, weights, biases, {self.activation});
}}"""


class _FunctionBuilder:
    def __init__(self, layout: MemoryLayout, sum_names: dict[_SumVariant, str]) -> None:
        """`sum_names` receives the name of each variant that the layer calls."""
        self._layout, self._sum_names = layout, sum_names
        self._tables: list[str] = []
        self._calls: list[str] = []

    def add_layer(self, layer: Layer) -> None:
        layout = self._layout
        out, live_channels = layout.maps[layer], layout.live_channels[layer]

        def get_source_arguments(source: Layer) -> tuple[FeatureMap, str]:
            return layout.maps[source], self.add_index_table(
                layout.get_plane_indices(source, live_channels)
            )

        match layer:
            case Image():
                constants = (
                    self.add_float_table(layer.scale[live_channels]),
                    self.add_float_table(layer.shift[live_channels]),
                )
                self.add_call(
                    "normalize_image",
                    out,
                    *_IMAGE_PARAMETERS,
                    self.add_index_table(live_channels),
                    *constants,
                )
            case Sum():
                self._add_sum(layer)
            case MaxPool():
                windows = layer.rows, layer.columns
                self.add_call(
                    "max_pool",
                    out,
                    *get_source_arguments(layer.source),
                    *windows,
                    layout.pool_buffers[layer],
                )
            case Average():
                bounds = self.add_index_table(layer.rows), self.add_index_table(layer.columns)
                self.add_call("average_pool", out, *get_source_arguments(layer.source), *bounds)
            case Product():
                self.add_call(
                    "multiply_maps",
                    out,
                    *get_source_arguments(layer.source),
                    *get_source_arguments(layer.gate),
                )

    def _add_sum(self, layer: Sum) -> None:
        layout, live_channels = self._layout, self._layout.live_channels[layer]
        planes, input_offsets, weights = [live_channels[:0]], [live_channels[:0]], [layer.bias[:0]]
        for terms in layer.terms:
            if buffer := layout.gather_buffers.get(terms):
                source, (stride_y, stride_x) = layout.maps[terms.source], terms.stride
                origins = self.add_offset_table(source.start + buffer.origins)
                self.add_call(
                    "gather_strided", buffer.map, *origins, stride_y * source.row_stride, stride_x
                )
            planes.append(layout.get_plane_indices(layer, terms.out))
            input_offsets.append(layout.get_input_offsets(terms))
            weights.append(terms.weight)
        plane_index = np.hstack(planes)
        offset = np.hstack(input_offsets)
        weight = np.hstack(weights)
        order = np.lexsort((offset, plane_index))
        min_offset = offset.min() if len(offset) else 0
        offset_field, offsets = self._add_index_array(offset[order] - min_offset)
        count_field, counts = self._add_index_array(
            np.bincount(plane_index, minlength=len(live_channels))
        )
        constants = (
            self.add_float_table(weight[order]),
            self.add_float_table(layer.bias[live_channels]),
        )
        out = layout.maps[layer]
        geometry = out.height, out.width, out.row_stride, out.plane_stride
        variant = _SumVariant(*geometry, count_field, offset_field, layer.activation.upper())
        name = self._sum_names.setdefault(variant, f"sum_{len(self._sum_names)}")
        location = out.start, out.leading_padding, out.channels, f"scratch + {min_offset}"
        self.add_call(name, *map(str, location), counts, offsets, *constants)

    def add_offset_table(self, input_offsets: ArrayLike) -> tuple[str, str]:
        """Return a base pointer and a table of offsets from it, which mostly fit in 16 bits."""
        input_offsets = np.asarray(input_offsets)
        min_offset = input_offsets.min() if len(input_offsets) else 0
        return f"scratch + {min_offset}", self.add_index_table(input_offsets - min_offset)

    def add_index_table(self, values: ArrayLike) -> str:
        field, name = self._add_index_array(values)
        return f"(struct index_table){{.{field} = {name}}}"

    def _add_index_array(self, values: ArrayLike) -> tuple[str, str]:
        """Return the field of `struct index_table` that fits `values`, and their array's name."""
        flat = np.ravel(values)
        field = "narrow" if flat.max(initial=0) < 2**16 else "wide"
        return field, self._add_array(_INDEX_TYPES[field], list(map(str, flat.tolist())))

    def add_float_table(self, values: ArrayLike) -> str:
        return self._add_array("float", format_floats(values))

    def add_call(self, kernel: str, *arguments: str | int | FeatureMap | Window) -> None:
        argument_list = ",\n        ".join(["scratch", *map(_format_literal, arguments)])
        self._calls.append(f"    {kernel}({argument_list});")

    def format_function(self, name: str, extra_parameters: dict[str, str]) -> tuple[str, str]:
        """Return the definition and a call. `extra_parameters` has the C type of each name."""
        parameters = {"scratch": "float *"} | extra_parameters
        declarations = ", ".join(c_type + parameter for parameter, c_type in parameters.items())
        lines = [f"LAYER void {name}({declarations}) {{", *self._tables, *self._calls, "}"]
        return "\n".join(lines), f"    {name}({', '.join(parameters)});"

    def _add_array(self, c_type: str, items: list[str]) -> str:
        name = f"t{len(self._tables)}"
        self._tables.append(f"    {format_array(c_type, name, items)}")
        return name


def _format_literal(value: str | int | FeatureMap | Window) -> str:
    if isinstance(value, str | int):
        return str(value)
    fields = ", ".join(f".{name} = {field}" for name, field in asdict(value).items())
    return f"(struct {_STRUCT_NAMES[type(value)]}){{{fields}}}"
