"""Converts tensors and arrays of images to uint8 with the channels last."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lottery.errors import InputError


def convert_images(subject: str, images: Any) -> NDArray[np.uint8]:
    """Return count × height × width, and × 3 unless grey. `subject` starts an error message."""
    if torch.is_tensor(images):
        images = (images.float() if images.is_floating_point() else images).numpy(force=True)
    return _convert_to_uint8(subject, _move_channels_last(subject, np.asarray(images)))


def _move_channels_last(subject: str, images: NDArray[Any]) -> NDArray[Any]:
    if images.ndim == 3:
        return images
    axes = [axis for axis in (1, 3) if images.ndim == 4 and images.shape[axis] in (1, 3)]
    if len(axes) != 1:
        raise InputError(
            f"{subject}: the images have the shape {images.shape}. Give count × 3 × height × "
            "width, or the channels last. Grey images have 1 channel, or none."
        )
    moved = np.moveaxis(images, axes[0], 3)
    return moved[..., 0] if moved.shape[3] == 1 else moved


def _convert_to_uint8(subject: str, images: NDArray[Any]) -> NDArray[np.uint8]:
    max_value = 1 if images.dtype.kind in "bf" else 255
    low, high = images.min(initial=0), images.max(initial=0)
    if not -1e-3 <= low <= high <= max_value + 1e-3:
        raise InputError(
            f"{subject}: the images have values from {low:g} to {high:g}. Give floats from 0 to 1 "
            "or integers from 0 to 255, and leave normalising to the network: remove Normalize."
        )
    return np.ascontiguousarray(np.rint(images * 255) if max_value == 1 else images, np.uint8)
