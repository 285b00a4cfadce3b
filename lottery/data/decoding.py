"""Decodes images to a network's pixels, and identifies them independently of that size."""

import hashlib
import io
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lottery.data.entry import DECODE_ERROR, ImageEntry
from lottery.data.listing import MAX_MEMORY_FRACTION, MAX_NATIVE_SIDE, Listing
from lottery.data.pixels import (
    MAX_IMAGE_SIDE,
    FloatRange,
    Size,
    normalize_image,
    open_image,
    resize_image,
)
from lottery.data.record_cache import ProgressCallback, compute_records
from lottery.data.thumbnails import THUMBNAIL_DTYPE, Thumbnail, create_thumbnail
from lottery.errors import InputError

DECODING_VERSION = 2
"""Part of each cache key. Increment it when a change to decoding alters any pixel."""
MAX_UNREADABLE_FRACTION = 0.1
"""The limit within each class and split, beyond which skipping files would bias the data."""

_REFERENCE_SIDE = 2 * MAX_NATIVE_SIDE
"""JPEG files are identified by their pixels at the smallest DCT scale that keeps this side."""
_LOSSY_FORMATS, _MAX_QUANTIZATION = ("AVIF", "HEIF", "WEBP"), 255.0
_MAX_BLACK_VALUE = 16

type Pixels = NDArray[np.uint8]


@dataclass(frozen=True, eq=False, slots=True)
class ImageRecord:
    """What is known of a decoded image at any requested size."""

    entry: ImageEntry
    identity: int
    """A 64-bit hash of the decoded pixels, which neither metadata nor the file's name affects."""
    pixel_count: int
    quantization: float
    """The coarseness of the file's lossy compression, or 0 if it is lossless."""
    thumbnail: Thumbnail


def decode_images(
    listing: Listing,
    sizes: Sequence[Size],
    problems: list[str],
    on_progress: ProgressCallback | None = None,
) -> list[dict[ImageRecord, Pixels]]:
    """Return the readable images' pixels at each of `sizes`. Append the others to `problems`."""
    for size in sizes:
        validate_size(listing, size)
    fields = [("identity", "<u8"), ("pixel_count", "<i8"), ("quantization", "<f8")]
    distinct_sizes = list(dict.fromkeys(sizes))
    pixel_fields = [(f"pixels {size[0]} {size[1]}", "u1", (*size, 3)) for size in distinct_sizes]
    dtype = np.dtype([("image", [*fields, ("thumbnail", THUMBNAIL_DTYPE)]), *pixel_fields])
    compute_record = partial(_decode_entry, sizes=distinct_sizes, float_range=listing.float_range)
    key_inputs = [DECODING_VERSION, listing.float_range]
    rows = compute_records(listing, compute_record, dtype, key_inputs, on_progress)
    records = {
        ImageRecord(entry, int(image[0]), int(image[1]), float(image[2]), image[3]): pixels
        for entry, (image, *pixels) in rows.items()
    }
    images = [
        {record: pixels[index] for record, pixels in records.items()}
        for index in map(distinct_sizes.index, sizes)
    ]
    problems += validate_readability(listing, rows)
    if rows and all(pixels.max() <= _MAX_BLACK_VALUE for pixels in images[0].values()):
        raise InputError(
            f"{listing.location}: every image is nearly black, as happens to 10 or 12 bits that "
            "are stored in 16. Scale them to the full range, and save them again."
        )
    return images


def load_reduced(image: Image.Image, size: Size, float_range: FloatRange | None) -> Image.Image:
    """Decode and normalize an opened image. A large JPEG is decoded at a fraction of its size."""
    side = _get_draft_side(size)
    image.draft(None, (side, side))
    return normalize_image(image, float_range)


def validate_size(listing: Listing, size: Size) -> None:
    if not 1 <= min(size) <= max(size) <= MAX_IMAGE_SIDE:
        raise InputError(f"size: a side takes from 1 to {MAX_IMAGE_SIDE} pixels, not {size}.")
    if not listing.fits_in_memory(size):
        raise InputError(
            f"{listing.location}: {len(listing.entries):,} images of {size[0]}×{size[1]} need more "
            f"than {MAX_MEMORY_FRACTION:.0%} of this machine's memory. Lower the size, or use "
            "fewer images."
        )


def validate_readability(listing: Listing, readable: Collection[ImageEntry]) -> list[str]:
    """Return a warning for each unreadable entry. Raise `InputError` if a class has too many."""
    unreadable = [entry for entry in listing.entries if entry not in readable]
    totals = Counter((entry.label, entry.split) for entry in listing.entries)
    for (label, split), count in sorted(Counter((e.label, e.split) for e in unreadable).items()):
        total = totals[label, split]
        if count > max(2, MAX_UNREADABLE_FRACTION * total) or (count, split) == (total, "train"):
            example = next(e.name for e in unreadable if (e.label, e.split) == (label, split))
            raise InputError(
                f'{listing.location}: {count} of the {total} images of "{label}" cannot be read, '
                f"such as {example}. Check that they exist, and save them again as JPEG or PNG, or "
                "remove them."
            )
    return [f"{e.name} cannot be read and is skipped.{_describe_limit(e)}" for e in unreadable]


def _describe_limit(entry: ImageEntry) -> str:
    """Return a sentence if the image is refused for its pixel count, and otherwise nothing."""
    try:
        _open_entry(entry).close()
    except InputError as error:
        return f" {error}"
    except DECODE_ERROR:
        pass
    return ""


def _get_draft_side(size: Size) -> int:
    return max(_REFERENCE_SIDE, 2 * max(size))


def _open_entry(entry: ImageEntry) -> Image.Image:
    if isinstance(entry.source, Path):
        return open_image(io.BytesIO(entry.source.read_bytes()))
    return Image.fromarray(entry.source)


def _decode_entry(
    entry: ImageEntry, sizes: Sequence[Size], float_range: FloatRange | None
) -> tuple[object, ...]:
    stored = _open_entry(entry)
    pixel_count, tables = stored.width * stored.height, getattr(stored, "quantization", None)
    quantization = _MAX_QUANTIZATION * (stored.format in _LOSSY_FORMATS)
    if tables:
        quantization = fmean(tables[min(tables)])
    reference = load_reduced(stored, (1, 1), float_range)
    is_reduced, pixels = reference.width * reference.height < pixel_count, []
    for size in sizes:
        image = reference
        if is_reduced and _get_draft_side(size) > _REFERENCE_SIDE:
            image = load_reduced(_open_entry(entry), size, float_range)
        pixels.append(resize_image(image, size))
    digest = hashlib.sha256(repr(reference.size).encode())
    digest.update(reference.tobytes())
    thumbnail = np.zeros((), THUMBNAIL_DTYPE) if entry.is_published else create_thumbnail(reference)
    identity = int.from_bytes(digest.digest()[:8])
    return (identity, pixel_count, quantization, thumbnail), *pixels
