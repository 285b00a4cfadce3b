"""Calibration and out-of-distribution rejection of tickets, as exported to ONNX."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import lottery
from lottery.data import read_held_out_data
from lottery.data.pixels import Size, resize_image
from lottery.data.sources.directory_tree import scan_directory
from lottery.data.ticket_data.preprocessing import Preprocessor
from lottery.metrics.probabilities import compute_top_probabilities
from lottery.tickets import Card

FOREIGN_IMAGE_COUNT = 200

type Images = NDArray[np.uint8]


def create_blank_frames(size: Size) -> Images:
    """Return greys and random colours, both flat and with a little sensor noise."""
    rng = np.random.default_rng(0)
    colours = np.vstack([np.linspace([0] * 3, [255] * 3, 16), rng.integers(256, size=(9, 3))])
    flat = np.broadcast_to(colours[:, None, None], (len(colours), *size, 3))
    return np.vstack([flat, rng.normal(flat, 2)]).clip(0, 255).astype(np.uint8)


def create_noise_images(size: Size) -> Images:
    """Return uniform and Gaussian noise of several resolutions, resized to `size`."""
    rng, images = np.random.default_rng(0), []
    for side in (32, 64, 128, 256, 512):
        images += [rng.uniform(0, 256, (side, side, 3)) for _ in range(4)]
        images += [rng.normal(m, std, (side, side, 3)) for m in (64, 128, 192) for std in (20, 60)]
    pixels = (image.clip(0, 255).astype(np.uint8) for image in images)
    return np.stack([resize_image(Image.fromarray(image), size) for image in pixels])


def read_foreign_images(directory: Path, card: Card) -> Images:
    files = sorted(scan_directory(directory).iter_images())
    indices = np.random.default_rng(0).permutation(len(files))[:FOREIGN_IMAGE_COUNT]
    return np.stack([Preprocessor.from_card(card).read_pixels(files[index]) for index in indices])


def measure_ticket(path: Path, data: str, foreign_directories: list[Path]) -> list[str]:
    ticket = lottery.Ticket.read(path)
    dataset = read_held_out_data(data, ticket.card).build_dataset()
    with tempfile.TemporaryDirectory() as directory:
        request = lottery.Request(Path(directory, "model.onnx"))
        # The data is only needed to calibrate a ticket that was stored without a calibration.
        lottery.export_ticket(ticket, request, None if ticket.card.temperature else dataset)
        classifier = lottery.open_classifier(request.out)
    card, test = classifier.card, dataset.splits["test"]
    logits, is_accepted = classifier.classify_images(test.images)
    assert is_accepted is not None and card.distribution_test
    fractions = [
        (logits.argmax(1) == test.labels).mean(),
        compute_top_probabilities(logits).mean(),
        is_accepted.mean(),
    ]
    foreign = [read_foreign_images(directory, card) for directory in foreign_directories]
    for images in (create_blank_frames(card.size), create_noise_images(card.size), *foreign):
        fractions.append(1 - np.asarray(classifier.classify_images(images)[1]).mean())
    counts = card.figures.nonzero, card.distribution_test.parameter_count
    return [*(f"{count:,}" for count in counts), *(f"{value:.1%}" for value in fractions)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the data that trained the tickets")
    parser.add_argument("tickets", nargs="+", type=Path)
    parser.add_argument("--foreign", nargs="*", type=Path, default=[], help="image directories")
    options = parser.parse_args()
    header = ["non-zeros", "test values", "accuracy", "probability", "accepted", "blank", "noise"]
    print("The columns from blank onwards are the fractions that are rejected.")
    print(*(f"{name:>12}" for name in (*header, *(path.name for path in options.foreign))))
    for path in options.tickets:
        cells = measure_ticket(path, options.data, options.foreign)
        print(*(f"{cell:>12}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
