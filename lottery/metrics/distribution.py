"""The out-of-distribution test: a Mahalanobis distance from the training images' features.

The features are the channel means of the inputs of layers at all depths. The head's input alone
does not serve: training makes it invariant to whatever does not tell the classes apart.
"""

import base64
import math
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

ACCEPTED_FRACTION = 0.96
"""The fraction of validation images whose distance is within the threshold."""
FIT_IMAGE_COUNT = 256
"""The number of training images that the distance is fitted to."""
MAX_CHANNEL_COUNT, MAX_COMPONENT_COUNT = 256, 24
_CONTRAST_MARGIN = 0.75
"""The least accepted contrast, as a fraction of the least among the validation images."""
_MAX_BLANK_CONTRAST = 1
_STD_FLOOR = 0.05
"""This fraction of the mean standard deviation is added to each channel's own."""

type Features = NDArray[np.float32]
"""A matrix of images × channels."""


class DistributionTest(BaseModel):
    """Accepts an image if its distance is at most `max_distance`, and it is no blank frame."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    layers: Annotated[list[str], Field(min_length=1)]
    """The layers whose pooled inputs, concatenated, are the features."""
    channels: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
    """The indices of the features that are used."""
    parameters: str = Field(repr=False)
    """Rows of little-endian float16 in base 64: the mean, the scale, and then each component."""
    max_distance: float
    min_contrast: float
    """A blank frame has features near the mean, so its pixels are tested instead."""

    @model_validator(mode="after")
    def _validate_parameters(self) -> Self:
        if len(rows := self._decode_parameters()) < 2 or not np.isfinite(rows).all():
            raise ValueError("parameters must have at least two finite rows")
        return self

    @property
    def parameter_count(self) -> int:
        """The number of stored values, which is also about the multiply-adds for one image."""
        return self._decode_parameters().size

    def compute_distances(self, features: Features) -> NDArray[np.float64]:
        rows = self._decode_parameters()
        standardized = (_normalize_rows(features[:, self.channels]) - rows[0]) / rows[1]
        distances: NDArray[np.float64] = np.square(standardized).sum(1)
        distances -= np.square(standardized @ rows[2:].T).sum(1)
        return distances

    def accept_images(self, features: Features, images: NDArray[np.uint8]) -> NDArray[np.bool_]:
        is_near = self.compute_distances(features) <= self.max_distance
        return is_near & (compute_contrasts(images) >= self.min_contrast)

    def _decode_parameters(self) -> NDArray[np.float64]:
        values = np.frombuffer(base64.b64decode(self.parameters), "<f2")
        return values.reshape(-1, len(self.channels)).astype(np.float64)


def fit_distribution_test(
    layers: Sequence[str], train: Features, val: Features, val_images: NDArray[np.uint8]
) -> DistributionTest | None:
    """Fit the distance to `train`, and both thresholds to validation data.

    The covariance is that of probabilistic PCA: a few components, and one variance for all other
    directions. Return None if the features are not finite, or are equal for all images.
    """
    if not (np.isfinite(train).all() and np.isfinite(val).all()):
        return None
    deviations = train.std(0, dtype=np.float64)
    live = np.flatnonzero(deviations > 1e-4 * abs(train).mean())
    if len(live) < 2:
        return None
    channels = live[np.linspace(0, len(live) - 1, min(len(live), MAX_CHANNEL_COUNT), dtype=int)]
    normalized = _normalize_rows(train[:, channels])
    mean, scale = normalized.mean(0), normalized.std(0)
    scale += _STD_FLOOR * scale.mean() + 1e-4
    standardized = (normalized - mean) / scale
    variances, axes = np.linalg.eigh(standardized.T @ standardized / len(train))
    count = min(MAX_COMPONENT_COUNT, min(standardized.shape) // 4)
    split = len(channels) - count
    residual_variance = max(variances[:split].mean(), 1e-3)
    shrinkage = 1 - residual_variance / variances[split:].clip(residual_variance)
    rows = np.vstack([mean, scale, (axes[:, split:] * np.sqrt(shrinkage)).T])
    test = DistributionTest(
        layers=list(layers),
        channels=channels.tolist(),
        parameters=base64.b64encode(rows.astype("<f2").tobytes()).decode(),
        max_distance=0,
        min_contrast=_CONTRAST_MARGIN * _find_min_contrast(val_images),
    )
    # This rank makes the expected fraction of accepted new images at least `ACCEPTED_FRACTION`.
    rank = min(len(val), math.ceil(ACCEPTED_FRACTION * (len(val) + 1)))
    distance = float(np.sort(test.compute_distances(val))[rank - 1])
    # The margin exceeds the differences in rounding between runtimes.
    return test.model_copy(update={"max_distance": distance + 1e-3 * (abs(distance) + 1)})


def select_fit_images(image_count: int) -> NDArray[np.intp]:
    """Return the indices of the training images that a test is fitted to."""
    return np.linspace(0, image_count - 1, min(image_count, FIT_IMAGE_COUNT), dtype=np.intp)


def compute_contrasts(images: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Return each image's greatest standard deviation in a colour, on at most 32×32 pixels."""
    row_step, column_step = (-(-side // 32) for side in images.shape[1:3])
    planes = images[:, ::row_step, ::column_step].transpose(0, 3, 1, 2)
    contrasts: NDArray[np.float64] = np.ascontiguousarray(planes).std((2, 3)).max(1)
    return contrasts


def _find_min_contrast(images: NDArray[np.uint8]) -> float:
    """Return the least contrast. A few blank frames are ignored: they would disable the test."""
    contrasts = compute_contrasts(images)
    is_blank = contrasts < _MAX_BLANK_CONTRAST
    ignores_blank = is_blank.mean() <= 1 - ACCEPTED_FRACTION
    return float((contrasts[~is_blank] if ignores_blank else contrasts).min())


def _normalize_rows(features: Features) -> NDArray[np.float64]:
    values = features.astype(np.float64)
    normalized: NDArray[np.float64] = values / np.linalg.norm(values, axis=1)[:, None].clip(1e-12)
    return normalized
