"""The steps of an export: build, compare with PyTorch, measure, and only then write."""

import pkgutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from lottery.data.dataset import Dataset
from lottery.data.ticket_data.separation import separate_datasets
from lottery.errors import InputError
from lottery.export.builder import BuildInputs, BuiltExport, Runtime
from lottery.export.calibration import calibrate_ticket
from lottery.export.latency import measure_latency
from lottery.export.request import Request
from lottery.export.verification import LogitVerifier
from lottery.inference.classifier import Classifier
from lottery.inference.forward import Batch, to_float_batch
from lottery.inference.torch_runtime import create_forward
from lottery.int8.footprint import Footprint
from lottery.metrics.cost_counter import CostCounter
from lottery.metrics.scores import Score
from lottery.storage.outputs import write_outputs
from lottery.tickets.card import Card
from lottery.tickets.ticket import Ticket

_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class ExportCost:
    bytes: int
    nonzero: int
    macs: int
    seconds: float
    """The latency for one image on one core."""
    runtime: str


@dataclass(frozen=True, kw_only=True)
class ExportReport:
    card: Card
    files: list[Path]
    own: ExportCost
    """The costs of the exported file."""
    dense: ExportCost
    """The costs of the same architecture with dense float32 weights."""
    scratch_bytes: int | None
    """The scratch memory that a C export needs."""
    footprint: Footprint | None
    """The RAM and flash that an int8 C export needs on a 32-bit Cortex-M."""
    difference: float
    """The maximum absolute difference between a logit of the export and PyTorch's."""
    loss: float | None
    """The validation accuracy that int8 quantization lost, from 0 to 1."""
    test: Score | None
    """The test score of the written file, if data was given."""
    has_distribution_test: bool
    """Whether the file carries an out-of-distribution test."""


def export_ticket(ticket: Ticket, request: Request, data: Dataset | None = None) -> ExportReport:
    """Write `ticket` as `request` specifies. Only int8 requires its training `data`.

    With `data`, the file is scored, and a ticket that lacks a calibration gets one.
    """
    card = ticket.card
    request.validate_ticket(card)
    _validate_data(data, card, request)
    if data and data.provenance:  # `read_data` has split it without regard to the ticket.
        data, _ = separate_datasets(data, None, card)
    if data:
        ticket = calibrate_ticket(ticket, data)
    card, model = ticket.card, ticket.model()
    verifier = LogitVerifier(Classifier(card, create_forward(model)), data)
    built = build_export(ticket, request, data, verifier)
    errors = verifier.compute_errors(built.forward, ignores_offset=built.omits_logit_offset)
    if not request.int8:
        verifier.validate_errors(errors)
    test_score = Classifier(card, built.forward).score_split(data.splits["test"]) if data else None
    dense_model = model
    if card.channels:  # The baseline has every channel. Its values affect no cost.
        dense_model = replace(ticket.architecture, channels=()).build_model(len(card.classes))
        built = replace(built, dense_runtime=_create_runtime(dense_model.eval(), card, request))
    costs, dense_costs = _measure_costs(built, card, dense_model, to_float_batch(verifier.images))

    files = {path: built.files[suffix] for path, suffix in request.output_paths.items()}
    write_outputs(files, "--out", request.format.signature)
    return ExportReport(
        card=card,
        files=sorted(files),
        own=costs,
        dense=dense_costs,
        scratch_bytes=built.scratch_bytes,
        footprint=built.footprint,
        difference=float(errors.max()),
        loss=built.accuracy_loss,
        test=test_score,
        has_distribution_test=built.keeps_distribution_test and bool(card.distribution_test),
    )


def build_export(
    ticket: Ticket, request: Request, data: Dataset | None, verifier: LogitVerifier
) -> BuiltExport:
    """Build the files in memory with the builder of `request.format`."""
    builder = pkgutil.resolve_name(request.format.builder)
    with tempfile.TemporaryDirectory() as directory:
        built: BuiltExport = builder(
            BuildInputs(
                ticket=ticket,
                request=request,
                data=data,
                verifier=verifier,
                temporary_directory=Path(directory),
            )
        )
    return built


def _validate_data(data: Dataset | None, card: Card, request: Request) -> None:
    if request.int8 and not data:
        raise InputError("--int8 is calibrated on the ticket's training data. Give it with --data.")
    if data and data.size != card.size:
        raise InputError(
            f"data has the image size {data.size}, and the ticket has {card.size}. Read it with "
            f"size={card.size}."
        )
    if data and data.classes != card.classes:
        raise InputError(
            f"data has the classes {data.classes}, and the ticket has {card.classes}. Give the "
            "data that trained the ticket."
        )


def _create_runtime(model: nn.Module, card: Card, request: Request) -> Runtime:
    """Load `model` in the runtime in which the format of `request` times its dense baseline."""
    if request.suffix == ".safetensors":
        return Runtime(create_forward(model), "PyTorch")
    from lottery.export.onnx.builder import create_onnx_runtime  # These import onnx.
    from lottery.export.onnx.conversion import convert_to_onnx

    return create_onnx_runtime(convert_to_onnx(model, card.size))


def _measure_costs(
    built: BuiltExport, card: Card, dense_model: nn.Module, images: Batch
) -> tuple[ExportCost, ExportCost]:
    """Return the costs of the export and of its dense baseline."""
    runtime, dense_runtime, figures = built.runtime, built.dense_runtime, card.figures
    seconds = {each: measure_latency(each.forward, images) for each in {runtime, dense_runtime}}
    dense_macs, dense_count = CostCounter(dense_model, card.size).dense_macs, figures.parameters
    if card.channels:
        dense_count = sum(parameter.numel() for parameter in dense_model.parameters())
    dense_bytes = _FLOAT32_BYTES * dense_count
    return (
        ExportCost(built.size_bytes, figures.nonzero, figures.macs, seconds[runtime], runtime.name),
        ExportCost(
            dense_bytes, dense_count, dense_macs, seconds[dense_runtime], dense_runtime.name
        ),
    )
