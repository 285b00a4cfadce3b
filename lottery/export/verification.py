"""Comparison of an export's logits with PyTorch's."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lottery.data.dataset import Dataset
from lottery.data.pixels import Size, to_pixels
from lottery.errors import ExportFailed
from lottery.inference.classifier import Classifier
from lottery.inference.forward import Batch, Forward

LOGIT_TOLERANCE = 0.001
"""The maximum error in a logit. Like rounding error, it scales with logits that exceed 10."""
_IMAGE_COUNT = 16


class LogitVerifier:
    """Compares forward functions with `reference`, on validation images or synthetic ones."""

    def __init__(self, reference: Classifier, data: Dataset | None) -> None:
        self._reference, self._card = reference, reference.card
        self.images = (
            data.splits["val"].images[:_IMAGE_COUNT]
            if data
            else _generate_noise_images(reference.card.size)
        )
        self._expected_logits: Batch | None = None

    def compute_expected_logits(self) -> Batch:
        """Return the reference's logits, which are computed at the first call."""
        if self._expected_logits is None:
            self._expected_logits = self._reference.compute_logits(self.images)
        return self._expected_logits

    def compute_errors(self, forward: Forward, *, ignores_offset: bool = False) -> Batch:
        """Return the maximum absolute logit error for each image.

        With `ignores_offset`, a constant that is added to all logits of an image is no error.
        """
        logits = Classifier(self._card, forward).compute_logits(self.images)
        differences = logits - self.compute_expected_logits()
        if ignores_offset:
            differences -= differences.mean(1, keepdims=True)
        errors: Batch = abs(differences).max(1)
        return errors

    def validate_errors(self, errors: Batch) -> None:
        """Raise ExportFailed if any of `errors` exceeds the tolerance or is NaN."""
        magnitudes = abs(self.compute_expected_logits()).max(1)
        tolerances = LOGIT_TOLERANCE * np.maximum(1, magnitudes / 10)
        if not (errors < tolerances).all():
            raise ExportFailed(
                f"The export's logits differ from PyTorch's by up to {errors.max():.2g}, so "
                "it was not written. Try another format, and please report this with the ticket."
            )


def _generate_noise_images(size: Size) -> NDArray[np.uint8]:
    """Return colour noise at resolutions from one pixel up to `size`, resized to `size`."""
    rng = np.random.default_rng(0)
    sides = np.geomspace(1, max(size), _IMAGE_COUNT).round().astype(int)
    images = (rng.integers(256, size=(side, side, 3), dtype=np.uint8) for side in sides)
    return np.stack([to_pixels(Image.fromarray(image), size) for image in images])
