"""Conversion of a PyTorch module to an ONNX model."""

from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn

from lottery.data.pixels import Size
from lottery.export.library_errors import wrap_library_errors
from lottery.export.onnx.translation import TRACED_BATCH_SIZE, UnsupportedOperation, translate_graph
from lottery.inference.onnx_runtime import INPUT_NAME, OUTPUT_NAME
from lottery.models.graph.capture import export_program
from lottery.models.tracing import trace_model

OPSET = 18
IR_VERSION = 8
"""The IR version that was released with `OPSET`. Older runtimes reject a later one."""


def convert_to_onnx(
    model: nn.Module, size: Size, output_names: Sequence[str] = (OUTPUT_NAME,)
) -> onnx.ModelProto:
    """Convert `model` for any batch size. It must return a tensor for each of `output_names`."""
    example = torch.zeros(TRACED_BATCH_SIZE, 3, *size)
    with wrap_library_errors("The network could not be converted to ONNX"):
        try:
            graph = translate_graph(trace_model(model, example), INPUT_NAME, output_names)
        except UnsupportedOperation:
            graph = _convert_with_pytorch(model, example, output_names)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def _convert_with_pytorch(
    model: nn.Module, example: Tensor, output_names: Sequence[str]
) -> onnx.GraphProto:
    """Use PyTorch's exporter, which covers every operation and takes several seconds."""
    program = export_program(model, example)
    names = {"input_names": [INPUT_NAME], "output_names": output_names}
    exported = torch.onnx.export(program, opset_version=OPSET, verbose=False, **names)  # type: ignore[arg-type]
    assert exported is not None
    graph: onnx.GraphProto = exported.model_proto.graph
    for value in (*graph.input, *graph.output):
        if (batch_dimension := value.type.tensor_type.shape.dim[0]).dim_param:
            batch_dimension.dim_param = "batch"
    del graph.value_info[:]
    return graph
