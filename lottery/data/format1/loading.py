"""Rebuilds the data sets of format 1, and finds the images that trained a ticket of that format."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from lottery.data.dataset import Dataset, Split
from lottery.data.entry import SPLITS
from lottery.data.format1.decoding import DecodedImage, decode_images, hash_sample
from lottery.data.format1.duplicates import group_images, remove_duplicates
from lottery.data.format1.splits import generate_splits, get_split_for_key
from lottery.data.history import TicketCard
from lottery.data.listing import Listing, list_images
from lottery.data.pixels import Size
from lottery.data.record_cache import ProgressCallback
from lottery.data.splits import find_missing_splits
from lottery.errors import InputError

_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 64, 256

type Members = Mapping[str, Sequence[DecodedImage]]


class Format1Dataset(Dataset):
    """A data set that is identified by its pixels, and recorded by a sample of their hashes."""

    format: ClassVar[int] = 1

    @property
    def identity(self) -> str:
        return self.fingerprint

    @cached_property
    def card_fields(self) -> dict[str, Any]:
        train = self.splits["train"]
        order = train.labels.argsort(kind="stable")
        ranks = np.arange(len(order)) - np.searchsorted(train.labels[order], train.labels[order])
        count = min(max(len(self.classes), _MIN_SAMPLE_COUNT), _MAX_SAMPLE_COUNT)
        samples = train.images[order[ranks.argsort(kind="stable")[:count]]]
        return {
            "format": self.format,
            "classes": self.classes,
            "size": self.size,
            "data": self.identity,
            "is_test_cut": "test" in self.generated_splits,
            "trained_on": [hash_sample(pixels) for pixels in samples],
        }

    def get_image_contents(self, split_name: str) -> NDArray[Any]:
        return self.splits[split_name].images


@dataclass(frozen=True)
class Reading:
    """The usable images of a listing, each with the key that decides its generated split."""

    listing: Listing
    keys: dict[DecodedImage, bytes]
    problems: list[str]

    @cached_property
    def members(self) -> Members:
        splits = {image: image.entry.split for image in self.keys}
        training = [image for image, split in splits.items() if split == "train"]
        generated = generate_splits(
            [self.keys[image] for image in training],
            [image.entry.label for image in training],
            find_missing_splits([image.entry for image in self.keys]),
        )
        splits |= zip(training, generated, strict=True)
        return {name: [image for image in splits if splits[image] == name] for name in SPLITS}


def read_format1_data(
    listing: Listing, size: Size, on_progress: ProgressCallback | None = None
) -> Dataset:
    """Decode and split the source of `listing` exactly as a run of format 1 did."""
    reading = read_images(relist_images(listing), size, on_progress)
    classes = sorted({entry.label for entry in reading.listing.entries})
    return build_dataset(reading, reading.members, classes)


def relist_images(listing: Listing) -> Listing:
    return list_images(listing.location, is_format1=True) if listing.has_files else listing


def read_images(
    listing: Listing, size: Size, on_progress: ProgressCallback | None, *, skips_heif: bool = True
) -> Reading:
    """Decode and group `listing`. `skips_heif` reproduces that format 1 could not read HEIC."""
    problems = list(listing.problems)
    images = decode_images(listing, size, problems, on_progress)
    images = [image for image in images if not (skips_heif and image.is_heif)]
    return Reading(listing, group_images(remove_duplicates(images, problems), problems), problems)


def build_dataset(reading: Reading, members: Members, classes: list[str]) -> Dataset:
    if empty_splits := [name for name in SPLITS if not members[name]]:
        raise InputError(
            f"{reading.listing.location}: no image is left for {empty_splits[0]}. Give the data "
            "that trained the ticket."
        )
    splits = {name: build_split(members[name], classes) for name in SPLITS}
    generated = tuple(name for name in SPLITS if members[name][0].entry.split != name)
    return Format1Dataset(classes, splits, reading.problems, generated)


def build_split(images: Iterable[DecodedImage], classes: list[str]) -> Split:
    ordered = sorted(images, key=lambda image: image.digest)
    class_indices = {label: index for index, label in enumerate(classes)}
    return Split(
        np.stack([image.pixels for image in ordered]),
        np.array([class_indices[image.entry.label] for image in ordered], np.int64),
        [image.entry.name for image in ordered],
    )


def find_used_images(
    reading: Reading, card: TicketCard
) -> tuple[set[DecodedImage], set[DecodedImage]]:
    """Return the images that may have trained the ticket, and those of its generated val split.

    The card has only a sample of hashes. Where a given split holds any of the sample, all of its
    images count as trained, except those whose keys provably put them in a generated split.
    """
    sample_hashes = set(card.trained_on)
    sampled = [image for image in reading.keys if image.sample_hash in sample_hashes]
    if not sampled:
        return set(), set()
    members = reading.members
    is_comparable = all(members.values()) and set(reading.listing.classes) == set(card.classes)
    if is_comparable and build_dataset(reading, members, card.classes).identity == card.data:
        return set(members["train"]), {i for i in members["val"] if i.entry.split == "train"}
    sampled_splits = {image.entry.split for image in sampled}
    suspects = [image for image in reading.keys if image.entry.split in sampled_splits]
    for generated in (["val", "test"], ["test"]) if card.is_test_cut else (["val"],):
        # The ticket's data may have had none of the groups that this listing names.
        for keys in (reading.keys, {image: image.digest for image in suspects}):
            splits = {image: get_split_for_key(keys[image], generated) for image in suspects}
            if all(splits[image] == "train" for image in sampled):
                return (
                    {image for image in suspects if splits[image] == "train"},
                    {image for image in suspects if splits[image] == "val"},
                )
    return set(suspects), set()
