"""The builder of ONNX exports."""

import json
from collections.abc import Sequence
from typing import Any

import onnx

from lottery.data.dataset import Dataset
from lottery.export.accuracy_loss import compute_accuracy_loss, validate_accuracy_loss
from lottery.export.builder import BuildInputs, BuiltExport, Runtime
from lottery.export.calibration import has_own_val_split
from lottery.export.library_errors import wrap_library_errors
from lottery.export.onnx.conversion import convert_to_onnx
from lottery.export.onnx.packing import pack_sparse_initializers, strip_debug_info
from lottery.export.onnx.quantization import quantize_model
from lottery.inference.classifier import Classifier
from lottery.inference.forward import to_float_batch
from lottery.inference.onnx_runtime import (
    FEATURES_NAME,
    OUTPUT_NAME,
    create_forwards,
    create_session,
    expose_features,
)
from lottery.inference.torch_runtime import create_feature_forward
from lottery.metrics.scores import get_accuracy_fields
from lottery.models.pooled_inputs import FeatureNetwork
from lottery.storage.checksums import CHECKSUM_KEY, CHECKSUM_PLACEHOLDER, embed_checksum
from lottery.tickets.card import METADATA_KEY, Card


def build_onnx(inputs: BuildInputs) -> BuiltExport:
    request, card, accuracy_loss = inputs.request, inputs.ticket.card.with_float_figures(), None
    network, output_names = inputs.model, [OUTPUT_NAME]
    if test := card.distribution_test:
        network, output_names = FeatureNetwork(network, test.layers), [OUTPUT_NAME, FEATURES_NAME]
    model = convert_to_onnx(network, card.size, output_names)
    dense_runtime = create_onnx_runtime(model) if request.int8 else None
    if request.int8 and inputs.data:
        model, card, accuracy_loss = _quantize_and_score(model, inputs.data, inputs)
    if not request.plain:
        pack_sparse_initializers(model.graph)
    strip_debug_info(model)
    del model.graph.output[1:]  # The features remain as an internal tensor.
    metadata = card.usage_metadata | {METADATA_KEY: card.model_dump_json()}
    metadata |= {"distribution_tensor": FEATURES_NAME} if test else {}
    onnx.helper.set_model_props(model, {CHECKSUM_KEY: CHECKSUM_PLACEHOLDER} | metadata)
    with wrap_library_errors("The ONNX file is not valid"):
        content = embed_checksum(model.SerializeToString())
        onnx.checker.check_model(content, full_check=True)
        runtime = Runtime(create_session(content, thread_count=1), "ONNX Runtime")
        forward = create_session(content) if inputs.data else runtime.forward
    if test and not request.int8:
        _validate_features(content, test.layers, inputs)
    return BuiltExport(
        files={".onnx": content, ".onnx.json": _describe_usage(card)},
        size_bytes=len(content),
        forward=forward,
        runtime=runtime,
        # ONNX Runtime does not skip zeros, so a float export is as fast as the dense network.
        dense_runtime=dense_runtime or runtime,
        keeps_distribution_test=True,
        accuracy_loss=accuracy_loss,
    )


def create_onnx_runtime(model: onnx.ModelProto) -> Runtime:
    """Load `model` in a session with one thread."""
    with wrap_library_errors("ONNX Runtime could not load the network"):
        return Runtime(create_session(model.SerializeToString(), thread_count=1), "ONNX Runtime")


def _describe_usage(card: Card) -> bytes:
    """Return the file for runtimes that cannot read metadata, such as those in a browser."""
    fields = card.model_dump(include={"ticket", "classes", "size", "resize"})
    return json.dumps({"generator": "lottery-search"} | fields, indent=1).encode()


def _validate_features(content: bytes, layers: Sequence[str], inputs: BuildInputs) -> None:
    images = to_float_batch(inputs.verifier.images[-2:])
    with wrap_library_errors("The ONNX file is not valid"):
        _, feature_forward = create_forwards(expose_features(content), thread_count=1)
        assert feature_forward
        expected = create_feature_forward(inputs.model, layers)(images)[1]
        if not abs(feature_forward(images)[1] - expected).max() <= 1e-3 * abs(expected).max():
            raise ValueError("its features differ from PyTorch's")


def _quantize_and_score(
    model: onnx.ModelProto, data: Dataset, inputs: BuildInputs
) -> tuple[onnx.ModelProto, Card, float]:
    """Return the int8 model, a card with its own figures, and the validation accuracy lost."""
    card, verifier = inputs.ticket.card.with_float_figures(), inputs.verifier
    float_classifier = Classifier(card, create_session(model.SerializeToString()))
    verifier.validate_errors(verifier.compute_errors(float_classifier.forward))
    model = quantize_model(model, data.splits["train"].images)
    classifier = Classifier(card, *create_forwards(model.SerializeToString()))
    val_score, test_score = (classifier.score_split(data.splits[name]) for name in ("val", "test"))
    float_score = float_classifier.score_split(data.splits["val"])
    accuracy_loss = compute_accuracy_loss(float_score, val_score)
    validate_accuracy_loss(accuracy_loss, inputs)
    figures = card.figures.model_copy(update=get_accuracy_fields(val_score, test_score))
    fields: dict[str, Any] = {"figures": figures}
    if (test := card.distribution_test) and has_own_val_split(data):
        # Quantization shifts the features, so the float network's test would reject too much.
        fields["distribution_test"] = classifier.fit_calibration(
            data, test.layers
        ).distribution_test
    return model, card.model_copy(update=fields), accuracy_loss
