"""Conversion of stored images to a model's input."""

from torch import Tensor


def to_inputs(images: Tensor) -> Tensor:
    """Convert uint8 images, count × height × width × 3, to channels-last floats from 0 to 1."""
    return images.permute(0, 3, 1, 2) / 255
