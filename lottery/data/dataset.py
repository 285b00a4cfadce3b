"""Decoded images with their labels, in three splits."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from lottery.data.decoding import ImageRecord
from lottery.data.duplicates.grouping import Grouping
from lottery.data.history import TrainingHistory, encode_identities, hash_identities
from lottery.data.listing import Listing
from lottery.data.pixels import FloatRange, Size


@dataclass(frozen=True, eq=False)
class Split:
    images: NDArray[np.uint8]
    """Count × height × width × 3, in an order that depends on neither names nor the size."""
    labels: NDArray[np.int64]
    """The index of each image's class in `Dataset.classes`."""
    names: list[str]
    """Each image's path relative to the data source."""
    identities: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Each image's `ImageRecord.identity`. Synthetic images have none."""

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the pixels at this size, and of the labels."""
        digest = hashlib.sha256(repr(self.images.shape).encode())
        digest.update(np.ascontiguousarray(self.images).data)
        digest.update(self.labels.tobytes())
        return digest.hexdigest()

    def select_images(self, indices: NDArray[np.integer]) -> Split:
        names = [self.names[index] for index in indices]
        return Split(self.images[indices], self.labels[indices], names, self.identities[indices])


@dataclass(frozen=True, eq=False)
class Provenance:
    """The files and groups behind a data set's splits, from which they can be assigned again."""

    listing: Listing
    grouping: Grouping
    members: Mapping[str, list[ImageRecord]]
    """The records of each split, in the order of its images."""


@dataclass(frozen=True, eq=False)
class Dataset:
    format: ClassVar[int] = 2
    """The run and ticket format whose rules decoded and split the images."""

    classes: list[str]
    splits: dict[str, Split]
    problems: list[str] = field(default_factory=list)
    """Warnings for the user, such as which files were skipped and why."""
    generated_splits: tuple[str, ...] = ()
    """The splits that were taken from the training images, because the source gives none."""
    float_range: FloatRange | None = None
    inherited_identities: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    """The images that a starting ticket or the source task has been trained on."""
    provenance: Provenance | None = field(default=None, repr=False)
    """It is large, so `separate_datasets` removes it before a data set is sent to workers."""

    @property
    def size(self) -> Size:
        _, height, width, _ = self.splits["train"].images.shape
        return height, width

    @property
    def fingerprint(self) -> str:
        """A hash of the classes and of each split's pixels and labels. It depends on the size."""
        return self._hash_splits({name: split.fingerprint for name, split in self.splits.items()})

    @property
    def identity(self) -> str:
        """A hash of the classes and of each split's images and labels. It is equal at any size."""
        digests = {
            name: hashlib.sha256(split.identities.tobytes() + split.labels.tobytes()).hexdigest()
            for name, split in self.splits.items()
        }
        return self._hash_splits(digests)

    @cached_property
    def card_fields(self) -> dict[str, Any]:
        """The fields that describe this data in the card of a ticket that is trained on it."""
        train, val, test = (self.splits[name].identities for name in ("train", "val", "test"))
        return {
            "format": self.format,
            "classes": self.classes,
            "size": self.size,
            "float_range": self.float_range,
            "data": self.identity,
            "is_test_cut": "test" in self.generated_splits,
            "history": TrainingHistory(
                trained=encode_identities(train, self.inherited_identities),
                validated=encode_identities(val if "val" in self.generated_splits else ()),
                tested=encode_identities(test),
                test_digest=hash_identities(test),
            ),
        }

    def get_image_contents(self, split_name: str) -> NDArray[Any]:
        """Return a row for each image of a split whose bytes change if the image is edited."""
        return self.splits[split_name].identities[:, None]

    def _hash_splits(self, digests: Mapping[str, str]) -> str:
        parts = [self.classes, digests]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
