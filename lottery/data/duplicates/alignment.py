"""Compares two thumbnails pixel by pixel under a transform that may align them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lottery.data.thumbnails import GREY_SIDE, MAX_FILL_VALUE, Thumbnail

type Transform = NDArray[np.float64]
"""A 3×3 affine map from the coordinates of one grey thumbnail to those of another."""
type Array = NDArray[Any]

_MIN_OVERLAP = 0.3
"""The fraction of the image with the smaller field of view that the other must cover."""
_MIN_RAW_CORRELATION = 0.7
"""A cheap test on the unfiltered grey levels, which rejects most candidates."""
_MAX_FILL_FRACTION = 0.4
_BLUR_KERNELS = (5, 0.8), (11, 2.5)
"""The sizes and sigmas of the two Gaussians whose difference is the band-pass filter."""
_MIN_TEXTURE_AMPLITUDE, _CLIPPED_VALUE = 1.0, 250
_CORNERS = np.array([(x, y, 1) for x in (0, GREY_SIDE - 1) for y in (0, GREY_SIDE - 1)]).T
_ECC_CRITERIA = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 2e-3


@dataclass(frozen=True)
class Alignment:
    """The overlap of two thumbnails, in the coordinates of the first."""

    thumbnails: tuple[Thumbnail, Thumbnail]
    transform: Transform
    indices: Array
    """The flat indices of the pixels in the overlap."""
    values: Array
    """The smoothed grey levels of those pixels, with a row for each thumbnail."""
    details: Array
    """The band-pass filtered grey levels, in the same layout."""

    @cached_property
    def correlation(self) -> float:
        """The correlation of the details, compressed so that a few strong edges do not decide."""
        compressed = self.details / np.sqrt(abs(self.details) + 1)
        products = compressed @ compressed.T
        return float(products[0, 1] / (np.sqrt(products[0, 0] * products[1, 1]) + 1))

    @property
    def displacement(self) -> float:
        """The distance in thumbnail pixels by which the transform moves the farthest corner."""
        return float(np.linalg.norm(self.transform @ _CORNERS - _CORNERS, axis=0).max())

    @property
    def textured_fraction(self) -> float:
        return float((abs(self.details).min(0) > _MIN_TEXTURE_AMPLITUDE).mean())

    @property
    def residual(self) -> float:
        """The largest local difference at equal contrast, relative to the details' amplitude."""
        is_unclipped = (self.values < _CLIPPED_VALUE).all(0)  # Brightening erases highlights.
        details = self.details[:, is_unclipped] if is_unclipped.mean() > 0.2 else self.details
        first, second = details / (details.std(1, keepdims=True) + 1e-3)
        return float(np.sort(abs(first - second))[-4])

    @property
    def tint(self) -> float:
        """The mean difference between the chromaticities of the two images."""
        first, second = (cv2.resize(t["colour"], (GREY_SIDE, GREY_SIDE)) for t in self.thumbnails)
        colours = np.array([first, _warp_image(second, self.transform)], np.float32)
        colours = colours.reshape(2, -1, 3).take(self.indices, 1)
        chroma = (colours - colours.mean(2, keepdims=True)) / (colours.sum(2, keepdims=True) + 30)
        return float(abs(chroma[0] - chroma[1]).max(1).mean())

    def refine(self) -> Alignment:
        """Return the alignment after maximising the correlation over affine transforms."""
        first, second = (thumbnail["grey"] for thumbnail in self.thumbnails)
        masks = find_content_mask(first), find_content_mask(second)
        initial = self.transform[:2].astype(np.float32)
        try:
            _, matrix = cv2.findTransformECCWithMask(
                first, second, *masks, initial, cv2.MOTION_AFFINE, _ECC_CRITERIA, 3
            )
        except cv2.error:  # It did not converge.
            return self
        refined = align_thumbnails(*self.thumbnails, np.vstack([matrix, [0.0, 0, 1]]))
        return refined if refined and refined.correlation > self.correlation else self


def align_thumbnails(first: Thumbnail, second: Thumbnail, transform: Transform) -> Alignment | None:
    """Return the overlap of two thumbnails under `transform`, or None if it is small or unlike."""
    mask = find_content_mask(first["grey"]) & _warp_image(
        find_content_mask(second["grey"]), transform, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT
    )
    indices = np.flatnonzero(mask)
    area_ratio = min(max(abs(np.linalg.det(transform)), 1), 3)
    if len(indices) * area_ratio < _MIN_OVERLAP * mask.size:
        return None
    warped = _warp_image(second["grey"].astype(np.float32), transform)
    raw = [image.ravel().take(indices).astype(np.float32) for image in (first["grey"], warped)]
    if cv2.compareHist(raw[0], raw[1], cv2.HISTCMP_CORREL) < _MIN_RAW_CORRELATION:
        return None
    weights = mask.astype(np.float32)
    planes = cv2.merge([first["grey"] * weights, warped * weights, weights])
    fine, coarse = (
        cv2.GaussianBlur(planes, (size, size), sigma).reshape(-1, 3).take(indices, 0).T.copy()
        for size, sigma in _BLUR_KERNELS
    )
    # Dividing by the blurred mask keeps pixels outside the overlap out of the blur.
    values = fine[:2] / fine[2]
    return Alignment((first, second), transform, indices, values, values - coarse[:2] / coarse[2])


def find_content_mask(grey: Array) -> Array:
    """Return 0 in the black corners that a rotation leaves, and 1 elsewhere."""
    corners = np.s_[:: GREY_SIDE - 1, :: GREY_SIDE - 1]
    if np.count_nonzero(grey[corners] <= MAX_FILL_VALUE) >= 2:
        is_dark = grey <= MAX_FILL_VALUE
        _, regions = cv2.connectedComponents(is_dark.view(np.uint8))
        is_fill = is_dark & np.isin(regions, regions[corners], kind="sort")
        if is_fill.mean() < _MAX_FILL_FRACTION:
            return np.asarray(1 - cv2.dilate(is_fill.view(np.uint8), np.ones((5, 5), np.uint8)))
    return np.ones_like(grey)


def _warp_image(
    image: Array,
    transform: Transform,
    interpolation: int = cv2.INTER_LINEAR,
    border: int = cv2.BORDER_REPLICATE,
) -> Array:
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, transform[:2], (GREY_SIDE, GREY_SIDE), None, flags, border)
