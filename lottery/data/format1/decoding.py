"""The decoding of format 1: at full size, without colour profiles, and identified by file bytes."""

import hashlib
import io
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from lottery.data.decoding import Pixels, validate_readability, validate_size
from lottery.data.entry import ImageEntry
from lottery.data.format1.near_duplicates import SIDE, create_thumbnail
from lottery.data.listing import Listing
from lottery.data.pixels import ORIENTATION_TRANSPOSES, Size, open_image, read_orientation
from lottery.data.record_cache import ProgressCallback, compute_records


@dataclass(frozen=True, eq=False, slots=True)
class DecodedImage:
    entry: ImageEntry
    digest: bytes
    """The SHA-256 digest of the file."""
    detail: tuple[int, int]
    """The file's pixel count and byte count."""
    is_heif: bool
    pixels: Pixels
    thumbnail: Pixels

    @property
    def sample_hash(self) -> str:
        return hash_sample(self.pixels)


def decode_images(
    listing: Listing, size: Size, problems: list[str], on_progress: ProgressCallback | None
) -> list[DecodedImage]:
    """Return the readable images in the listing's order, and append the others to `problems`."""
    validate_size(listing, size)
    fields = [("digest", "u1", (32,)), ("detail", "<i8", (2,)), ("is_heif", "?", ())]
    dtype = np.dtype([*fields, ("pixels", "u1", (*size, 3)), ("thumbnail", "u1", (SIDE, SIDE, 3))])
    compute_record = partial(_decode_entry, size=size)
    rows = compute_records(listing, compute_record, dtype, ["format 1", size], on_progress)
    problems += validate_readability(listing, rows)
    return [
        DecodedImage(entry, bytes(row[0]), tuple(row[1].tolist()), bool(row[2]), row[3], row[4])
        for entry, row in rows.items()
    ]


def convert_to_pixels(image: Image.Image, size: Size) -> Pixels:
    return _resize_image(_normalize_image(image), size)


def hash_sample(pixels: Pixels) -> str:
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:10]


def _normalize_image(image: Image.Image) -> Image.Image:
    image.load()
    if (transpose := ORIENTATION_TRANSPOSES.get(read_orientation(image))) is not None:
        image = image.transpose(transpose)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image)).clip(0, 65535)
        peak = next(peak for peak in (1, 255, 65535) if values.max() <= peak)
        image = Image.fromarray((values * (255 / peak)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _resize_image(image: Image.Image, size: Size) -> Pixels:
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))


def _decode_entry(entry: ImageEntry, size: Size) -> tuple[object, ...]:
    if isinstance(entry.source, Path):
        content = entry.source.read_bytes()
        stored = open_image(io.BytesIO(content))
    else:
        content, stored = entry.source.tobytes(), Image.fromarray(entry.source)
    image = _normalize_image(stored)
    return (
        np.frombuffer(hashlib.sha256(content).digest(), np.uint8),
        (image.width * image.height, len(content)),
        stored.format == "HEIF",
        _resize_image(image, size),
        np.zeros(1, np.uint8) if entry.is_published else create_thumbnail(image),
    )
