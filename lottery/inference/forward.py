"""The forward function that every runtime provides, and its input."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Batch = NDArray[np.float32]
Forward = Callable[[Batch], Batch]
"""A function from RGB images in [0, 1], of shape count × 3 × height × width, to logits."""
FeatureForward = Callable[[Batch], tuple[Batch, Batch]]
"""A function from the same images to logits and the features of the out-of-distribution test."""


def to_float_batch(pixels: NDArray[np.uint8]) -> Batch:
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32) / np.float32(255)
