"""Lists a data source's images, labels and sizes without decoding the images."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from lottery.data.entry import DECODE_ERROR, SPLITS, ImageEntry, find_class, sort_classes
from lottery.data.pixels import (
    FloatRange,
    Size,
    compute_float_extrema,
    fit_float_range,
    open_image,
    read_upright_size,
)
from lottery.data.sources.registry import describe_data_sources, find_data_source
from lottery.data.splits import HOLDOUT_FRACTION, find_missing_splits, validate_class_counts
from lottery.errors import InputError
from lottery.job_limits import get_granted_memory
from lottery.storage.files import expand_user

MAX_NATIVE_SIDE = 224
MAX_MEMORY_FRACTION = 0.25
"""The limit for decoded images. A search holds two copies of them, and briefly three."""
_MIN_FITTED_SIDE = 32
_SIZE_SAMPLE_COUNT = 64
_FLOAT_SUFFIXES = (".tif", ".tiff", ".pfm")


@dataclass(frozen=True)
class Listing:
    location: str
    entries: list[ImageEntry]
    problems: list[str]
    subject_header: str | None = None
    """The manifest column, such as patient_id, that supplies groups without being called group."""
    given_float_range: FloatRange | None = None
    """A ticket's range, which takes precedence over the range of these images."""
    class_order: Sequence[str] = ()
    """The order of the logits, if the source prescribes one."""

    @cached_property
    def classes(self) -> list[str]:
        """The class names in the order of the logits."""
        indices = {name: index for index, name in enumerate(self.class_order)}
        names = sort_classes(entry.label for entry in self.entries)
        return sorted(names, key=lambda name: indices.get(name, len(indices)))

    @cached_property
    def float_range(self) -> FloatRange | None:
        """The one range of all floating-point images, or None if there are no such images."""
        if self.given_float_range:
            return self.given_float_range
        for split in SPLITS:  # Test images must not influence the training pixels.
            sources = (entry.source for entry in self.entries if entry.split == split)
            if extrema := list(filter(None, map(_read_float_extrema, sources))):
                return fit_float_range(extrema)
        return None

    def adapt_to_ticket(self, classes: list[str], float_range: FloatRange | None) -> Listing:
        """Return the listing with a ticket's spelling of the classes and its float range."""
        spellings = {label: find_class(label, classes) or label for label in self.classes}
        entries = [entry.with_label(spellings[entry.label]) for entry in self.entries]
        return replace(self, entries=entries, given_float_range=float_range)

    @cached_property
    def split_sizes(self) -> dict[str, int]:
        """The approximate number of images in each split, including generated splits."""
        given = Counter(entry.split for entry in self.entries)
        generated = {
            split: round(given["train"] * HOLDOUT_FRACTION) for split in SPLITS if not given[split]
        }
        return dict(given) | generated | {"train": given["train"] - sum(generated.values())}

    @property
    def has_files(self) -> bool:
        return all(isinstance(entry.source, Path) for entry in self.entries)

    @cached_property
    def native_size(self) -> Size:
        """The median size of the training images, or of all if there are none, up to 224."""
        training = [entry for entry in self.entries if entry.split == "train"] or self.entries
        by_file_size, sizes = [], []  # Sorted by file size, so that renaming has no effect.
        for entry in training:
            with suppress(OSError, ValueError):
                source = entry.source
                by_file_size.append(
                    (source.stat().st_size if isinstance(source, Path) else 0, source)
                )
        by_file_size.sort(key=lambda pair: pair[0])
        for _, source in by_file_size[:: max(1, len(by_file_size) // _SIZE_SAMPLE_COUNT)]:
            with suppress(DECODE_ERROR):
                sizes.append(_read_image_size(source))
        if not sizes:
            raise InputError(
                f"{self.location} has no readable images, such as {self.entries[0].name}. "
                "Save them as JPEG or PNG."
            )
        height, width = (median_low(sides) for sides in zip(*sizes, strict=True))
        return shrink_size((height, width), MAX_NATIVE_SIDE)

    @property
    def default_size(self) -> Size:
        return self.get_size_within(MAX_NATIVE_SIDE)

    def get_size_within(self, side: int) -> Size:
        """Return `native_size`, scaled down to a longest side of `side` and to fit in memory."""
        while (
            not self.fits_in_memory(shrink_size(self.native_size, side)) and side > _MIN_FITTED_SIDE
        ):
            side -= _MIN_FITTED_SIDE
        return shrink_size(self.native_size, side)

    def fits_in_memory(self, size: Size) -> bool:
        return bool(
            3 * size[0] * size[1] * len(self.entries) <= MAX_MEMORY_FRACTION * _get_total_memory()
        )


def list_data(data: str | Path, *, is_format1: bool = False) -> Listing:
    """List `data` as `list_images` does, and check that each class has enough images."""
    listing = list_images(data, is_format1=is_format1)
    validate_class_counts(listing.entries, listing.location)
    if listing.subject_header:
        _validate_subject_counts(listing)
    return listing


def list_images(data: str | Path, *, is_format1: bool = False) -> Listing:
    """List any kind of data source.

    With `is_format1`, labels, splits and groups are those that a run of format 1 was given.
    """
    if (source := find_data_source(location := str(data))) is None:
        cause = "is another kind of file" if expand_user(data).is_file() else "does not exist"
        raise InputError(f"{data} {cause}. Give {describe_data_sources()}.")
    contents = source.list_contents(location, is_format1)
    if not contents.entries:
        first_problem = " ".join(contents.problems[:1])
        raise InputError(f"{data} has no labelled images. {first_problem}".strip())
    return Listing(location, **vars(contents))


def _validate_subject_counts(listing: Listing) -> None:
    training = (entry for entry in listing.entries if entry.split == "train")
    subjects = {(entry.label, entry.group or entry) for entry in training}
    subject_counts = Counter(label for label, _ in subjects)
    splits = ["train", *find_missing_splits(listing.entries)]
    for label in listing.classes:
        if subject_counts[label] < len(splits):
            raise InputError(
                f'{listing.location}: the column "{listing.subject_header}" has '
                f'{subject_counts[label]} value(s) in the class "{label}". A subject stays in one '
                f"split, so each of {', '.join(splits)} needs its own. Add subjects, or rename the "
                "column if it does not identify the subject of an image."
            )


def shrink_size(size: Size, side: int) -> Size:
    scale = min(1, side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _read_image_size(source: Path | NDArray[np.uint8]) -> Size:
    if not isinstance(source, Path):
        return source.shape[0], source.shape[1]
    with open_image(source) as image:
        return read_upright_size(image)


def _read_float_extrema(source: Path | NDArray[np.uint8]) -> FloatRange | None:
    if isinstance(source, Path) and source.suffix.lower() in _FLOAT_SUFFIXES:
        with suppress(DECODE_ERROR), open_image(source) as image:
            return compute_float_extrema(image) if image.mode == "F" else None
    return None


@cache
def _get_total_memory() -> int:
    return get_granted_memory()
