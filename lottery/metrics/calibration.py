"""What a network's outputs on validation data determine, besides its score."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from lottery.data.dataset import Split
from lottery.metrics.distribution import DistributionTest, Features, fit_distribution_test
from lottery.metrics.probabilities import (
    Logits,
    compute_top_probabilities,
    fit_temperature,
    rank_errors,
)

MAX_RECORDED_ERRORS = 24


class ImageError(NamedTuple):
    """A misclassified image."""

    image_index: int
    """The image's index in its split."""
    predicted_class: int
    probability: float


class Calibration(BaseModel):
    temperature: float
    distribution_test: DistributionTest | None
    errors: list[ImageError]
    """The most confident errors on validation data, with calibrated probabilities."""

    @property
    def card_fields(self) -> dict[str, Any]:
        return {"temperature": self.temperature, "distribution_test": self.distribution_test}


def fit_calibration(
    val: Split, logits: Logits, layers: Sequence[str], features: Features, train_features: Features
) -> Calibration:
    """Fit to the `logits` and `features` of `val`, and the features of `select_fit_images`."""
    temperature = fit_temperature(logits, val.labels)
    indices = rank_errors(logits / temperature, val.labels)[:MAX_RECORDED_ERRORS]
    columns = (
        indices,
        logits[indices].argmax(1),
        compute_top_probabilities(logits[indices], temperature),
    )
    return Calibration(
        temperature=temperature,
        distribution_test=fit_distribution_test(layers, train_features, features, val.images),
        errors=list(map(ImageError, *(column.tolist() for column in columns), strict=True)),
    )
