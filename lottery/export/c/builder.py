"""The builder of C exports."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from lottery.data.dataset import Dataset
from lottery.errors import ExportFailed
from lottery.export.builder import BuildInputs, BuiltExport, Runtime
from lottery.export.c.compiler import CompiledModel
from lottery.export.c.int8.selection import select_int8_network
from lottery.export.c.int8.tables import generate_int8_source
from lottery.export.c.kernel_calls import generate_float_source
from lottery.export.c.source import Source
from lottery.export.library_errors import wrap_library_errors
from lottery.inference.forward import to_float_batch
from lottery.int8.footprint import Footprint
from lottery.int8.memory_plan import MemoryPlan
from lottery.layer_graph.conversion import omits_logit_offset
from lottery.models.tracing import trace_model


def build_c(inputs: BuildInputs) -> BuiltExport:
    card, path = inputs.ticket.card, inputs.request.main_path
    with wrap_library_errors(f"PyTorch could not trace {card.network}"):
        graph = trace_model(inputs.model, torch.zeros(1, 3, *card.size))
    if inputs.request.int8 and inputs.data:
        built = _build_int8(inputs, inputs.data)
    else:
        built, _ = _compile_source(generate_float_source(graph, card, path), inputs)
    return replace(built, omits_logit_offset=omits_logit_offset(graph))


def _build_int8(inputs: BuildInputs, data: Dataset) -> BuiltExport:
    card, path = inputs.ticket.card, inputs.request.main_path
    network, accuracy_loss = select_int8_network(inputs, data)
    plan = MemoryPlan(network.graph.layers)
    built, compiled = _compile_source(generate_int8_source(network, plan, card, path), inputs)
    images = inputs.verifier.images
    expected_logits = network.compute_logits(images)
    for logits in (compiled.predict_rgb(images), compiled(to_float_batch(images))):
        if not np.array_equal(logits, expected_logits):
            raise ExportFailed(
                "The logits of the compiled int8 C differ from those of the int8 network in "
                "PyTorch, so it was not written. Please report this with the ticket."
            )
    footprint = Footprint.from_plan(plan, card.size)
    return replace(
        built, size_bytes=footprint.flash_bytes, footprint=footprint, accuracy_loss=accuracy_loss
    )


def _compile_source(source: Source, inputs: BuildInputs) -> tuple[BuiltExport, CompiledModel]:
    card, path = inputs.ticket.card, inputs.request.main_path
    with ThreadPoolExecutor() as pool:
        future = pool.submit(CompiledModel, source, len(card.classes), inputs.temporary_directory)
        # All that does not need the library is done while the compiler runs, imports too.
        from lottery.export.onnx.builder import create_onnx_runtime
        from lottery.export.onnx.conversion import convert_to_onnx

        dense_runtime = create_onnx_runtime(convert_to_onnx(inputs.model, card.size))
        inputs.verifier.compute_expected_logits()
    compiled = future.result()
    built = BuiltExport(
        files={".h": source.files[path.with_suffix(".h").name], ".c": source.files[path.name]},
        size_bytes=compiled.library_path.stat().st_size,
        forward=compiled,
        runtime=Runtime(compiled, "C"),
        dense_runtime=dense_runtime,
        scratch_bytes=source.scratch_bytes,
    )
    return built, compiled
