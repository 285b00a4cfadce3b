"""SIFT features of thumbnails, and the similarity transforms that their matches imply."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from lottery.data.duplicates.alignment import Array, Transform, find_content_mask
from lottery.data.thumbnails import GREY_SIDE, Thumbnail

MAX_SCALE_RATIO = 2.5
_MAX_KEYPOINTS, _MIN_KEYPOINTS = 32, 20
_RETRY_ZOOM = 1.6
"""The enlargement at which an image with fewer than `_MIN_KEYPOINTS` is searched again."""
_MAX_ASPECT_RATIO = 4
_MIN_INLIERS, _MAX_REPROJECTION_ERROR, _RANSAC_ITERATIONS = 3, 2.0, 200
_SINGLE_MATCH_COUNT = 2

# A descriptor is a 4×4 grid of 8 orientation bins. Mirroring reverses the rows and the bins.
MIRRORED_ORDER = np.roll(np.arange(128).reshape(4, 4, 8)[::-1, :, ::-1], 1, axis=2).ravel()


@dataclass(frozen=True)
class LocalFeatures:
    positions: NDArray[np.complex64]
    """Each keypoint as x + iy from the image's centre, in square pixels."""
    axes: NDArray[np.complex64]
    """Each keypoint's diameter and orientation, as modulus and argument."""
    descriptors: NDArray[np.uint8]
    to_thumbnail: Transform
    """The map from `positions` to the coordinates of the stretched thumbnail."""
    is_plain: bool
    """Whether the image has so little texture that a single match is worth verifying."""

    def mirror(self) -> LocalFeatures:
        """Return the features of the vertically mirrored image."""
        return replace(
            self,
            positions=self.positions.conj(),
            axes=self.axes.conj(),
            descriptors=self.descriptors[:, MIRRORED_ORDER],
            to_thumbnail=self.to_thumbnail * [1, -1, 1],
        )


def extract_features(thumbnail: Thumbnail) -> LocalFeatures:
    """Detect keypoints in the grey thumbnail, restored to the image's aspect ratio."""
    grey, mask = thumbnail["grey"], find_content_mask(thumbnail["grey"])
    if not mask.all():  # Extend the content, or the fill's edge takes the strongest keypoints.
        _, nearest = cv2.distanceTransformWithLabels(
            1 - mask, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
        )
        grey = grey[mask > 0][nearest - 1]
    grey = cv2.normalize(grey, np.empty_like(grey), 0, 255, cv2.NORM_MINMAX)
    height, width = thumbnail["size"].tolist()
    stretch = min(max(width / height, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO) ** 0.5
    features = _detect_features(grey, stretch, zoom=1, min_contrast=0.004)
    if len(features.positions) >= _MIN_KEYPOINTS:
        return features
    return replace(_detect_features(grey, stretch, _RETRY_ZOOM, min_contrast=0), is_plain=True)


def normalize_descriptors(descriptors: Array) -> NDArray[np.float32]:
    """Convert SIFT histograms to RootSIFT, whose dot product is a similarity from 0 to 1."""
    values = descriptors.astype(np.float32)
    values /= values.sum(1, keepdims=True) + 1
    return np.sqrt(values, out=values)


def propose_transforms(first: LocalFeatures, second: LocalFeatures) -> Iterator[Transform]:
    """Yield maps from the first thumbnail to the second: RANSAC's, then those of single matches."""
    similarities = (
        normalize_descriptors(first.descriptors) @ normalize_descriptors(second.descriptors).T
    )
    if not similarities.size:
        return
    nearest = similarities.argmax(1)
    rows = np.flatnonzero(similarities.argmax(0)[nearest] == np.arange(len(nearest)))
    rows = rows[np.argsort(-similarities[rows, nearest[rows]], kind="stable")]
    source, target = first.positions[rows], second.positions[nearest[rows]]
    factors = (second.axes[nearest[rows]] / first.axes[rows])[:_SINGLE_MATCH_COUNT]
    hypotheses = [(factor, target[i] - factor * source[i]) for i, factor in enumerate(factors)]
    if len(rows) >= _MIN_INLIERS:
        matrix, inliers = cv2.estimateAffinePartial2D(
            source.view(np.float32).reshape(-1, 2),
            target.view(np.float32).reshape(-1, 2),
            ransacReprojThreshold=_MAX_REPROJECTION_ERROR,
            maxIters=_RANSAC_ITERATIONS,
        )
        if inliers.sum() >= _MIN_INLIERS:
            hypotheses.insert(0, (complex(*matrix[:, 0]), complex(*matrix[:, 2])))
    for factor, shift in hypotheses:
        if 1 / MAX_SCALE_RATIO < abs(factor) < MAX_SCALE_RATIO:
            similarity = [
                [factor.real, -factor.imag, shift.real],
                [factor.imag, factor.real, shift.imag],
                [0, 0, 1],
            ]
            yield second.to_thumbnail @ np.array(similarity) @ np.linalg.inv(first.to_thumbnail)


def _detect_features(
    grey: Array, stretch: float, zoom: float, min_contrast: float
) -> LocalFeatures:
    width, height = round(zoom * GREY_SIDE * stretch), round(zoom * GREY_SIDE / stretch)
    detector = cv2.SIFT.create(
        nfeatures=_MAX_KEYPOINTS,
        nOctaveLayers=2,
        contrastThreshold=min_contrast,
        edgeThreshold=15,
        sigma=1.2,
        enable_precise_upscale=True,
    )
    resized = cv2.resize(grey, (width, height), interpolation=cv2.INTER_CUBIC)
    keypoints, descriptors = detector.detectAndCompute(resized, None)
    x, y, diameter, degrees = np.reshape([(*k.pt, k.size, k.angle) for k in keypoints], (-1, 4)).T
    scale, centre = zoom * GREY_SIDE, (GREY_SIDE - 1) / 2
    return LocalFeatures(
        ((x - (width - 1) / 2 + 1j * (y - (height - 1) / 2)) / zoom).astype(np.complex64),
        (diameter / zoom * np.exp(1j * np.radians(degrees))).astype(np.complex64),
        descriptors.astype(np.uint8) if keypoints else np.zeros((0, 128), np.uint8),
        np.array([[scale / width, 0, centre], [0, scale / height, centre], [0, 0, 1]]),
        is_plain=len(keypoints) < _MAX_KEYPOINTS,
    )
