"""The bytes that each layer stores in flash, in the formats that the kernels document."""

import struct

import numpy as np

from lottery.int8.activations import has_parameters
from lottery.int8.feature_maps import FeatureMap
from lottery.int8.network import Int8Layer, Int8MaxPool, Int8Rescaling, Int8Sum
from lottery.layer_graph.layers import IntArray


def encode_records(layer: Int8Layer, feature_map: FeatureMap) -> bytes:
    match layer:
        case Int8Sum():
            return _encode_sum(layer, feature_map)
        case Int8MaxPool():
            windows = [*vars(layer.layer.rows).values(), *vars(layer.layer.columns).values()]
            return np.hstack([windows, layer.channels]).astype("<u2").tobytes()
        case Int8Rescaling():
            pairs = zip(layer.inputs, layer.channels, strict=True)
            zero_points = [source.zero_points[channels] for source, channels in pairs]
            code = "H" * (len(layer.channels) + 1) + "B" * (len(zero_points) + 1)
            columns = [*layer.channels, layer.gains, *zero_points, layer.output.zero_points]
            return b"".join(_pack_rows(code, columns))
    return b""


def _encode_sum(layer: Int8Sum, feature_map: FeatureMap) -> bytes:
    parts = [_pack_rows("i", [layer.stored_biases])]
    if has_parameters(layer.layer.activation):
        parts.append(_pack_rows("HB", [layer.parameters, layer.output.zero_points]))
    for index, table in enumerate(feature_map.term_tables):
        if index:
            parts.append(_pack_rows("B", [layer.multipliers[index]]))
        parts.append(table.encode_records(layer.weights[index]))
    return b"".join(b"".join(record) for record in zip(*parts, strict=True))


def _pack_rows(code: str, columns: list[IntArray]) -> list[bytes]:
    return [struct.pack(f"<{code}", *row) for row in np.column_stack(columns).tolist()]
