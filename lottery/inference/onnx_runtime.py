"""Validation and execution of ONNX exports in ONNX Runtime."""

import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.external_data_helper import uses_external_data

from lottery.errors import InputError
from lottery.inference.forward import Batch, FeatureForward, Forward
from lottery.storage.checksums import verify_checksum
from lottery.tickets.card import Card, parse_card

INPUT_NAME, OUTPUT_NAME = "image", "logits"
FEATURES_NAME = "features"
"""The internal tensor that the out-of-distribution test reads."""

_MAX_WEIGHT_COPIES = 8
"""An upper bound on the intermediate tensors that unpack and dequantise one weight."""


def create_session(content: bytes, thread_count: int = 0) -> Forward:
    """Load the ONNX model in `content`. A `thread_count` of 0 uses one thread per core."""
    return create_forwards(content, thread_count)[0]


def create_forwards(content: bytes, thread_count: int = 0) -> tuple[Forward, FeatureForward | None]:
    """As `create_session`, with a second function if the model also outputs its features."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def compute_features(images: Batch) -> tuple[Batch, Batch]:
        logits, features = session.run([OUTPUT_NAME, FEATURES_NAME], {INPUT_NAME: images})
        return logits, features

    has_features = any(output.name == FEATURES_NAME for output in session.get_outputs())
    return (
        lambda images: session.run([OUTPUT_NAME], {INPUT_NAME: images})[0],
        compute_features if has_features else None,
    )


def expose_features(content: bytes) -> bytes:
    """Add the internal tensor `FEATURES_NAME` to the outputs. Protobuf merges appended fields."""
    graph = onnx.GraphProto(output=[onnx.ValueInfoProto(name=FEATURES_NAME)])
    return content + bytes(onnx.ModelProto(graph=graph).SerializeToString())


def read_onnx(path: Path) -> tuple[Card, Forward, FeatureForward | None]:
    content = path.read_bytes()
    verify_checksum(content, path)
    try:
        model = onnx.load_from_string(content)
    except Exception as error:  # ONNX does not re-export Protobuf's DecodeError.
        raise InputError(
            f"{path} is truncated, damaged or not from `lottery export`: it has no readable graph "
            "or checksum. Copy or export it again."
        ) from error
    try:
        card = parse_card({entry.key: entry.value for entry in model.metadata_props}, path)
        _validate_graph(model, card)
        # A tool that has edited the graph may have removed the features as unused.
        has_features = any(FEATURES_NAME in node.output for node in model.graph.node)
        forward, feature_forward = create_forwards(
            expose_features(content) if has_features else content
        )
        image = np.zeros((1, 3, *card.size), np.float32)
        if feature_forward and card.distribution_test:
            card.distribution_test.compute_distances(feature_forward(image)[1])
        logits = forward(image)
        if logits.shape != (1, len(card.classes)) or not np.isfinite(logits).all():
            raise ValueError("it gives no finite logit for each class")
    except InputError:
        raise
    except Exception as error:  # ONNX and its runtime share no narrower base class.
        raise InputError(
            f"{path} is truncated, damaged or not from `lottery export`: "
            f"{str(error).strip().partition(chr(10))[0]}"
        ) from error
    return card, forward, feature_forward


def _validate_graph(model: onnx.ModelProto, card: Card) -> None:
    """Raise ValueError if `model` reads external files or unpacks to an excessive size."""
    if any(map(uses_external_data, model.graph.initializer)):
        raise ValueError("it refers to other files")
    values = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    # A dynamic batch dimension has a dim_value of 0, so only constants count.
    constant_count = sum(
        math.prod(d.dim_value for d in v.type.tensor_type.shape.dim) for v in values
    )
    if constant_count > _MAX_WEIGHT_COPIES * card.figures.parameters:
        raise ValueError(f"it would unpack to more than {card.network} holds")
