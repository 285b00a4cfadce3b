"""Loading of a ticket or an ONNX export as a classifier. An ONNX file needs no torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lottery.data.dataset import Dataset, Split
from lottery.errors import InputError
from lottery.inference.forward import Batch, FeatureForward, Forward, to_float_batch
from lottery.metrics.calibration import Calibration, fit_calibration
from lottery.metrics.distribution import select_fit_images
from lottery.metrics.scores import Score
from lottery.storage.remote import fetch_file
from lottery.tickets.card import Card, read_card

_BATCH_PIXELS = 2**18


@dataclass(frozen=True)
class Classifier:
    card: Card
    forward: Forward
    feature_forward: FeatureForward | None = None
    """The forward function for `card.distribution_test`, if there is one."""

    @property
    def batch_size(self) -> int:
        return max(1, _BATCH_PIXELS // (self.card.size[0] * self.card.size[1]))

    def compute_logits(self, pixels: NDArray[np.uint8]) -> Batch:
        """Return the logits for `pixels`, whose shape is count × height × width × 3."""
        return np.concatenate([self.forward(batch) for batch in self._iter_batches(pixels)])

    def compute_features(self, pixels: NDArray[np.uint8]) -> tuple[Batch, Batch]:
        """Return both outputs of `feature_forward` for `pixels`."""
        assert self.feature_forward
        logits, features = zip(*map(self.feature_forward, self._iter_batches(pixels)), strict=True)
        return np.concatenate(logits), np.concatenate(features)

    def classify_images(self, pixels: NDArray[np.uint8]) -> tuple[Batch, NDArray[np.bool_] | None]:
        """Return the logits, and whether each image is in distribution if there is a test."""
        if not (self.feature_forward and (test := self.card.distribution_test)):
            return self.compute_logits(pixels), None
        logits, features = self.compute_features(pixels)
        return logits, test.accept_images(features, pixels)

    def score_split(self, split: Split) -> Score:
        return Score.from_predictions(self.compute_logits(split.images).argmax(1), split.labels)

    def fit_calibration(self, data: Dataset, layers: Sequence[str]) -> Calibration:
        """Calibrate on `data`. `feature_forward` must give the pooled inputs of `layers`."""
        train, val = data.splits["train"].images, data.splits["val"]
        logits, features = self.compute_features(val.images)
        _, train_features = self.compute_features(train[select_fit_images(len(train))])
        return fit_calibration(val, logits, layers, features, train_features)

    def _iter_batches(self, pixels: NDArray[np.uint8]) -> Iterator[Batch]:
        for start in range(0, len(pixels), self.batch_size):
            yield to_float_batch(pixels[start : start + self.batch_size])


def open_classifier(
    file: str | Path, *, before_torch: Callable[[], None] = lambda: None
) -> Classifier:
    """Open a ticket or an ONNX export. For a ticket, `before_torch` precedes torch's import."""
    path = fetch_file(file)
    if not path.is_file() or path.suffix.lower() in (".c", ".h"):
        cause = (
            "is C source"
            if path.is_file()
            else "is a directory"
            if path.exists()
            else "does not exist"
        )
        raise InputError(
            f"{path} {cause}. Give a .safetensors or .onnx file from `lottery export`."
        )
    if path.suffix.lower() == ".onnx":
        from lottery.inference.onnx_runtime import read_onnx

        return Classifier(*read_onnx(path))
    read_card(path)  # An invalid file is rejected before the slow import of torch.
    before_torch()
    from lottery.inference.torch_runtime import create_feature_forward, create_forward
    from lottery.tickets.ticket import Ticket

    ticket = Ticket.read(path)
    model, test = ticket.model(), ticket.card.distribution_test
    feature_forward = create_feature_forward(model, test.layers) if test else None
    classifier = Classifier(ticket.card, create_forward(model), feature_forward)
    try:
        if test:
            classifier.classify_images(np.zeros((1, *ticket.card.size, 3), np.uint8))
    except (AttributeError, IndexError, KeyError) as error:
        raise InputError(
            f"{path} is not a usable ticket: its distribution_test does not fit its network."
        ) from error
    return classifier
