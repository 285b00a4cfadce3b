"""Export to safetensors: the ticket file itself, or a dense state dict for timm."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import timm

from lottery.errors import InputError
from lottery.export.builder import BuildInputs, BuiltExport, Runtime
from lottery.inference.forward import Forward
from lottery.inference.torch_runtime import create_forward
from lottery.models.temperature import fold_temperature
from lottery.tickets.serialization import serialize_tensors
from lottery.tickets.ticket import Ticket, load


def build_safetensors(inputs: BuildInputs) -> BuiltExport:
    if inputs.request.plain:
        content, forward = _build_state_dict(inputs.ticket)
    else:
        content, forward = _build_ticket_file(inputs.ticket, inputs.temporary_directory)
    runtime = Runtime(forward, "PyTorch")
    return BuiltExport(
        files={".safetensors": content},
        size_bytes=len(content),
        forward=forward,
        runtime=runtime,
        dense_runtime=runtime,
        keeps_distribution_test=not inputs.request.plain,
    )


def _build_ticket_file(ticket: Ticket, directory: Path) -> tuple[bytes, Forward]:
    content, path = ticket.to_bytes(), directory / "ticket.safetensors"
    path.write_bytes(content)
    return content, create_forward(load(path, None if ticket.graph else ticket.module))


def _build_state_dict(ticket: Ticket) -> tuple[bytes, Forward]:
    card = ticket.card
    if card.depth_ratio != 1 or card.channels:
        difference = "fewer channels" if card.channels else f"depth_ratio {card.depth_ratio:g}"
        raise InputError(
            f"--plain writes a state dict for timm's {card.network}, but ticket {card.ticket} has "
            f"{difference}. Omit --plain, or export to .onnx."
        )
    if card.stem != "stock" or not timm.is_model(card.network):
        missing = f'the stem "{card.stem}"' if timm.is_model(card.network) else card.network
        raise InputError(f"--plain writes a state dict for timm, which lacks {missing}. Use .onnx.")
    metadata = {"network": card.network, "mean": json.dumps(card.mean), "std": json.dumps(card.std)}
    model: Any = timm.create_model(card.network, num_classes=len(card.classes)).eval()
    if ticket.architecture.size:
        model.set_input_size(img_size=card.size)
    model.load_state_dict(ticket.weights.tensors)
    fold_temperature(model, card.temperature or 1)
    content = serialize_tensors(dict(model.state_dict()), card.usage_metadata | metadata)
    model.load_state_dict(safetensors.torch.load(content), strict=True)
    timm_forward = create_forward(model)
    mean, std = np.array([card.mean, card.std], np.float32)[..., None, None]
    return content, lambda images: timm_forward((images - mean) / std)
