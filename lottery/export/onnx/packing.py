"""Size reduction of an ONNX model: sparse initializers, with standard operators only."""

from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

_UNPACKING_NODE_BYTES = 200
"""The serialized size of the nodes that unpack one tensor."""


def pack_sparse_initializers(graph: GraphProto) -> None:
    """Store sparse tensors as values and index gaps, with nodes that runtimes fold at load."""
    tensors: list[TensorProto] = []
    nodes: list[NodeProto] = []
    for tensor in graph.initializer:
        array = numpy_helper.to_array(tensor)
        is_sparse = (
            np.count_nonzero(array) * (1 + array.itemsize) + _UNPACKING_NODE_BYTES < array.nbytes
        )
        if not is_sparse:
            tensors.append(tensor)
            continue
        gaps, values = encode_gaps(array.ravel())
        parts = {"gaps": gaps[:, None], "values": values, "axis": np.array(0)}
        parts |= {"size": np.array([array.size]), "shape": np.array(array.shape)}
        tensors += [numpy_helper.from_array(v, f"{tensor.name}/{k}") for k, v in parts.items()]
        zero = numpy_helper.from_array(np.zeros(1, array.dtype))
        steps: list[tuple[str, list[str], str, dict[str, Any]]] = [
            ("Cast", ["gaps"], "/steps", {"to": TensorProto.INT64}),
            ("CumSum", ["steps", "axis"], "/indices", {}),
            ("ConstantOfShape", ["size"], "/zeros", {"value": zero}),
            ("ScatterND", ["zeros", "indices", "values"], "/flat", {}),
            ("Reshape", ["flat", "shape"], "", {}),
        ]
        for operator, inputs, output, attributes in steps:
            names = [f"{tensor.name}/{name}" for name in inputs]
            nodes.append(helper.make_node(operator, names, [tensor.name + output], **attributes))
    nodes += graph.node
    del graph.initializer[:], graph.node[:]
    graph.initializer.extend(tensors)
    graph.node.extend(nodes)


def encode_gaps(flat: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the index gaps and the values of the non-zeros in `flat`.

    Gaps are uint8 or uint16, whichever is smaller in total. Explicit zeros split a longer gap.
    """
    indices = np.flatnonzero(flat) if flat.any() else np.zeros(1, np.intp)
    gaps, encodings = np.diff(indices, prepend=0), []
    for dtype in (np.uint8, np.uint16):
        max_gap = np.iinfo(dtype).max
        filler_counts = (gaps - 1).clip(0) // max_gap
        steps = np.full(len(gaps) + filler_counts.sum(), max_gap, dtype)
        steps[np.cumsum(filler_counts + 1) - 1] = gaps - filler_counts * max_gap
        encodings.append((steps, flat[np.cumsum(steps, dtype=np.intp)]))
    return min(encodings, key=lambda encoding: encoding[0].nbytes + encoding[1].nbytes)


def strip_debug_info(model: onnx.ModelProto) -> None:
    """Remove torch's annotations, which hold local paths, and shorten all tensor names."""
    graph = model.graph
    del graph.value_info[:]
    parts: list[Any] = [model, graph, *graph.node, *graph.initializer, *graph.input, *graph.output]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    counter = count()
    names = {"": ""} | {value.name: value.name for value in (*graph.input, *graph.output)}

    def shorten_name(name: str) -> str:
        if name not in names:
            names[name] = f"t{next(counter)}"
        return names[name]

    for tensor in graph.initializer:
        tensor.name = shorten_name(tensor.name)
    for node in graph.node:
        node.ClearField("name")
        node.input[:] = map(shorten_name, node.input[:])
        node.output[:] = map(shorten_name, node.output[:])
