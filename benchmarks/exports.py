"""Measure the latency, bytes and test accuracy of a ticket's exports, beside dense networks."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from benchmarks.harness import frozen_network
from lottery import Request, Ticket
from lottery.data import Dataset, read_held_out_data
from lottery.errors import InputError
from lottery.export.exporter import build_export
from lottery.export.latency import measure_latency
from lottery.export.onnx.conversion import convert_to_onnx
from lottery.export.onnx.quantization import quantize_model
from lottery.export.verification import LogitVerifier
from lottery.inference.classifier import Classifier
from lottery.inference.forward import Batch, Forward, to_float_batch
from lottery.inference.onnx_runtime import create_session
from lottery.inference.torch_runtime import create_forward
from search import Run
from search.formatting import format_columns

REPETITION_COUNT = 7
"""The files are timed round-robin this often, so that background load affects all alike."""
_TIMED_IMAGE_COUNT = 64


@dataclass(frozen=True)
class Variant:
    name: str
    size_bytes: int
    forward: Forward
    """It runs on one thread."""
    images: Batch
    accuracy: float | None
    """The test accuracy, or None for a network with untrained weights."""


def create_variant(name: str, size_bytes: int, forward: Forward, data: Dataset) -> Variant:
    test = data.splits["test"]
    accuracy = frozen_network.measure_accuracy(forward, test)
    print(f"Built {name}.", flush=True)
    images = to_float_batch(test.images[:_TIMED_IMAGE_COUNT])
    return Variant(name, size_bytes, forward, images, accuracy)


def export_variant(ticket: Ticket, data: Dataset, suffix: str, *, int8: bool) -> Iterator[Variant]:
    """Yield the file that `lottery export` writes, with --accept-loss, unless it is refused."""
    verifier = LogitVerifier(Classifier(ticket.card, create_forward(ticket.model())), data)
    name = f"ticket, {'int8' if int8 else 'float'} {suffix.upper()}"
    with tempfile.TemporaryDirectory() as directory:
        request = Request(Path(directory, f"model.{suffix}"), int8=int8, accept_loss=int8)
        try:
            request.validate_ticket(ticket.card)
            built = build_export(ticket, request, data, verifier)
        except InputError as error:
            print(f"Skipped {name}: {error}")
            return
    yield create_variant(name, built.size_bytes, built.runtime.forward, data)


def export_dense_variants(name: str, model: nn.Module, data: Dataset) -> Iterator[Variant]:
    """Yield `model` as ordinary float and int8 ONNX files."""
    float_model = convert_to_onnx(model, data.size)
    int8_model = quantize_model(float_model, data.splits["train"].images)
    for precision, converted in (("float", float_model), ("int8", int8_model)):
        content = converted.SerializeToString()
        forward = create_session(content, thread_count=1)
        yield create_variant(f"{name}, {precision} ONNX", len(content), forward, data)


def read_tickets(source: Path) -> tuple[Ticket, Ticket | None]:
    """Return the ticket that `export` selects, and its chain's dense network if that is stored."""
    if not source.is_dir():
        return Ticket.read(source), None
    run = Run(source)
    selected = run.pick()
    dense = (p for p in run.points if p.is_dense and run.has_ticket(p.ticket))
    parent = next((p for p in dense if p.trial == selected.trial and not p.is_screening), None)
    return run.ticket(selected), run.ticket(parent) if parent else None


def print_table(exports: list[Variant], peers: list[Variant]) -> None:
    variants = exports + peers
    repetitions = [
        [measure_latency(variant.forward, variant.images) for variant in variants]
        for _ in range(REPETITION_COUNT)
    ]
    latencies = [statistics.median(seconds) for seconds in zip(*repetitions, strict=True)]
    peer_latency = min(latencies[len(exports) :])
    lines = [("", "bytes", "ms", "speed against the fastest peer", "test accuracy")]
    lines += [
        (
            variant.name,
            f"{variant.size_bytes:,}",
            f"{1000 * latency:.3f}",
            f"{peer_latency / latency:.2f}×",
            "untrained" if variant.accuracy is None else f"{variant.accuracy:.1%}",
        )
        for variant, latency in zip(variants, latencies, strict=True)
    ]
    print(*format_columns(lines, "<>>>>"), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a ticket, or a run for its recommended ticket")
    parser.add_argument("data", help="the data that trained the ticket")
    options = parser.parse_args()
    ticket, dense_ticket = read_tickets(options.source)
    card = ticket.card
    data = read_held_out_data(options.data, card).build_dataset()
    exports = [
        *export_variant(ticket, data, "onnx", int8=False),
        *export_variant(ticket, data, "onnx", int8=True),
        *export_variant(ticket, data, "c", int8=False),
    ]

    if dense_ticket:
        peers = list(export_dense_variants("dense", dense_ticket.model(), data))
    else:  # The values of the weights affect neither latency nor size.
        model = replace(ticket.architecture, channels=()).build_model(len(card.classes)).eval()
        peers = [replace(v, accuracy=None) for v in export_dense_variants("dense", model, data)]
    baseline = frozen_network.fit_baseline(options.data)
    peers += export_dense_variants("frozen baseline", baseline.model, baseline.data)

    print(
        f"\nTicket {card.ticket}: {card.network} at {card.size[0]}×{card.size[1]} and depth "
        f"{card.depth_ratio:g}, with {card.figures.nonzero:,} non-zeros and "
        f"{card.figures.macs:,} multiply-adds. `dense` is the same architecture unpruned."
    )
    print_table(exports, peers)
    print("\nThe int8 C follows. If it is fine-tuned, that takes minutes.", flush=True)
    exports += export_variant(ticket, data, "c", int8=True)
    print_table(exports, peers)


if __name__ == "__main__":
    main()
