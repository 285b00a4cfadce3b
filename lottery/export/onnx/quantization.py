"""Static int8 quantization of an ONNX model."""

import tempfile
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime import quantization

from lottery.export.library_errors import wrap_library_errors
from lottery.inference.forward import Batch, to_float_batch
from lottery.inference.onnx_runtime import INPUT_NAME, OUTPUT_NAME

CALIBRATION_IMAGE_COUNT = 256
_BATCH_SIZE = 8


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, pixels: NDArray[np.uint8]) -> None:
        self._batches = iter(np.split(pixels, range(_BATCH_SIZE, len(pixels), _BATCH_SIZE)))

    def get_next(self) -> dict[str, Batch] | None:
        batch = next(self._batches, None)
        return None if batch is None else {INPUT_NAME: to_float_batch(batch)}


def quantize_model(model: onnx.ModelProto, pixels: NDArray[np.uint8]) -> onnx.ModelProto:
    """Calibrate on the first of `pixels`, which must be training images not sorted by class."""
    with tempfile.TemporaryDirectory() as directory, wrap_library_errors("The quantizer failed"):
        path, model = Path(directory, "int8.onnx"), deepcopy(model)
        quantization.quantize_static(
            model,
            path,
            _CalibrationReader(pixels[:CALIBRATION_IMAGE_COUNT]),
            per_channel=True,
            # Weights of 7 bits cannot overflow on x86 without VNNI, so all processors agree.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=_name_feature_nodes(model.graph),
        )
        return onnx.load(path)


def _name_feature_nodes(graph: onnx.GraphProto) -> list[str]:
    """Name the nodes that the logits do not need. 8 bits are too coarse for the features."""
    needed, names = {OUTPUT_NAME}, list[str]()
    for node in reversed(graph.node):
        if needed.isdisjoint(node.output):
            node.name = f"feature node {len(names)}"
            names.append(node.name)
        else:
            needed.update(node.input)
    return names
