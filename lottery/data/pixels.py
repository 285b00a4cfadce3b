"""Converts an image to a network's input pixels, identically in training and in prediction."""

import io
import math
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from lottery.errors import InputError

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

Size = tuple[int, int]
"""Height and width."""
FloatRange = tuple[float, float]
"""The values of a floating-point image that become black and white."""
MAX_IMAGE_SIDE = 2048

_USUAL_FLOAT_PEAKS = (1, 255, 4095, 65535)
_MAX_OVERSHOOT = 1.25
"""Filters and noise push values slightly beyond their nominal range."""
_MAX_PEAK_RATIO = 8

# Pillow's own `exif_transpose` rewrites the EXIF tags, which fails if they are corrupt.
ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(file: Path | IO[bytes]) -> Image.Image:
    """Open an image of any supported format, including HEIC, without decoding its pixels."""
    # Pillow warns from half of its pixel limit. `catch_warnings` is not thread-safe.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    try:
        return Image.open(file)
    except Image.DecompressionBombError as error:
        raise InputError(f"{error} Scale the image down.") from error
    except UnidentifiedImageError:
        from pillow_heif import HeifImageFile

        # Registering the plugin would change `Image.open` for the whole process.
        if not isinstance(file, Path):
            file.seek(0)
        return HeifImageFile(file)


def to_pixels(
    image: Image.Image, size: Size, float_range: FloatRange | None = None
) -> NDArray[np.uint8]:
    """Return the image as a viewer shows it, resized to height × width × 3."""
    return resize_image(normalize_image(image, float_range), size)


def normalize_image(image: Image.Image, float_range: FloatRange | None = None) -> Image.Image:
    """Return the image upright, composited over white, and in 8-bit sRGB.

    `float_range` is that of the image's data set. By default it is fitted to the image alone.
    """
    image.load()  # Some formats apply their orientation here.
    profile = image.info.get("icc_profile")
    # `transpose` and `convert` copy the whole image even when they change nothing.
    if (transpose := ORIENTATION_TRANSPOSES.get(read_orientation(image))) is not None:
        image = image.transpose(transpose)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip instead of scaling.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        low, high = float_range or fit_float_range([compute_float_extrema(image)])
        values = np.nan_to_num(np.asarray(image)).clip(low, high)
        image = Image.fromarray(((values - low) * (255 / (high - low))).round().astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    image = _convert_to_srgb(image if alpha is None else _remove_alpha(image), profile)
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _remove_alpha(image: Image.Image) -> Image.Image:
    is_grey = Image.getmodebase(image.mode) == "L" and image.mode != "PA"
    return image.convert("RGBA").convert("L" if is_grey else "RGB")


def _convert_to_srgb(image: Image.Image, profile: object) -> Image.Image:
    mode = image.mode if image.mode in ("L", "CMYK") else "RGB"
    if isinstance(profile, bytes) and (transform := _create_srgb_transform(profile, mode)):
        return transform.apply(image if image.mode == mode else image.convert(mode))
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=32)
def _create_srgb_transform(profile: bytes, mode: str) -> ImageCmsTransform | None:
    """Return None for a profile that is equivalent to sRGB, or corrupt, as viewers ignore those."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        return None
    levels = np.arange(0, 256, 51, dtype=np.uint8)
    colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
    probe = Image.fromarray(colours).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if abs(difference).max() > 3 else None


def compute_float_extrema(image: Image.Image) -> FloatRange:
    """Return the least and the greatest finite value of a floating-point image, including 0."""
    values = np.asarray(image)
    finite = values[np.isfinite(values)]
    return float(finite.min(initial=0)), float(finite.max(initial=0))


def fit_float_range(extrema: Iterable[FloatRange]) -> FloatRange:
    """Return one range for images with these extrema, as float formats declare none.

    The range is rounded to a usual one or a power of two, so that more images rarely change it.
    """
    minima, maxima = np.array(list(extrema)).T
    # A hot pixel in a few images must not darken all the others.
    max_plausible = _MAX_PEAK_RATIO * np.quantile(maxima, 0.9, method="lower") or math.inf
    peak = (maxima[maxima <= max_plausible].max() or 1) / _MAX_OVERSHOOT
    usual = (high for high in _USUAL_FLOAT_PEAKS if high / _MAX_PEAK_RATIO < peak <= high)
    high = float(next(usual, 2 ** math.ceil(math.log2(peak))))
    is_signed = np.median(minima) < high * (1 - _MAX_OVERSHOOT)
    return (-high if is_signed else 0.0), high


def read_upright_size(image: Image.Image) -> Size:
    """Return the size that a viewer shows, without decoding the image."""
    # Pillow reports a TIFF's size with its orientation already applied.
    is_transposed = image.format != "TIFF" and read_orientation(image) in (5, 6, 7, 8)
    return image.size if is_transposed else image.size[::-1]


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if the tag is missing or corrupt."""
    with suppress(Exception):
        # The PNG override of `getexif` decodes the whole file to find trailing tags.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return 1


def resize_image(image: Image.Image, size: Size) -> NDArray[np.uint8]:
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))
