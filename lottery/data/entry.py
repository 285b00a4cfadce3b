"""The record of one labelled image before it is decoded, and the names of splits and classes."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lottery.errors import InputError

SPLITS = ("train", "val", "test")
SPLIT_ALIASES = {
    "train": {"train", "training", "trainset", "trn"},
    "val": {"val", "valid", "validate", "validation", "valset", "dev"},
    "test": {"test", "testing", "testset", "tst"},
}
MAX_IMAGES = 2_000_000

DECODE_ERROR = Exception
"""Pillow's decoders share no exception type for a corrupt file."""


@dataclass(frozen=True, eq=False, slots=True)
class ImageEntry:
    name: str
    """The image's path relative to the data source."""
    label: str
    split: str
    """The split that the source assigns, or "train" if it assigns none."""
    source: Path | NDArray[np.uint8]
    group: str = ""
    """The image's subject, such as one leaf or patient, or empty if it is unknown."""
    is_published: bool = False
    """Whether the image is from a named data set, which skips near-duplicate detection."""

    def with_label(self, label: str) -> ImageEntry:
        return self if label == self.label else replace(self, label=label)


@dataclass(frozen=True)
class SourceContents:
    entries: list[ImageEntry]
    problems: list[str] = field(default_factory=list)
    """Warnings about the files and rows that are skipped."""
    subject_header: str | None = None
    """The manifest column, such as patient_id, that supplies groups without being called group."""
    class_order: Sequence[str] = ()
    """The order of the logits, if the source prescribes one."""


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a name in snake case, camel case or plain text."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def parse_split_name(name: str) -> str | None:
    """Return the split that a name such as "Train", "valid" or "seg_test" denotes, or None."""
    words = set(split_words(name))
    return next((split for split, names in SPLIT_ALIASES.items() if words & names), None)


@lru_cache(maxsize=2**15)  # `find_class` normalizes every class for each unknown label.
def normalize_label(text: str) -> str:
    """Normalize case, whitespace, Unicode form, and an integer's leading and trailing zeros."""
    words = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", words)


def find_class(label: str, classes: Collection[str]) -> str | None:
    """Return `label` if it is in `classes`, or else the only class that normalizes equally."""
    if label in classes:
        return label
    matches = [name for name in classes if normalize_label(name) == normalize_label(label)]
    return matches[0] if len(matches) == 1 else None


def sort_classes(labels: Iterable[str]) -> list[str]:
    """Return the distinct labels in the order of their logits: by name, with numbers by value."""
    classes = sorted(set(labels))
    if all(re.fullmatch(r"[-+]?\d+(\.\d+)?", label) for label in classes):
        return sorted(classes, key=float)
    return sorted(classes, key=lambda label: re.sub(r"\d+", lambda m: m[0].zfill(20), label))


def validate_image_count(image_count: int, location: Path) -> None:
    if image_count > MAX_IMAGES:
        raise InputError(f"{location} has more than {MAX_IMAGES:,} images. Use a subset.")
