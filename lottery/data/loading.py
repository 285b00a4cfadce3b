"""Builds a data set from a listing: decoded, without copies, and in three splits."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from lottery.data.dataset import Dataset, Provenance, Split
from lottery.data.decoding import ImageRecord, Pixels, decode_images
from lottery.data.duplicates.grouping import Grouping, group_images
from lottery.data.entry import SPLITS
from lottery.data.listing import Listing, list_data
from lottery.data.pixels import Size
from lottery.data.record_cache import ProgressCallback
from lottery.data.splits import find_missing_splits, generate_splits, validate_class_counts
from lottery.errors import InputError

IMBALANCE_RATIO = 10
"""The ratio of the largest class to the smallest from which a warning is given."""

type Members = dict[str, list[ImageRecord]]
"""The images of each split."""


def read_data(
    data: str | Path | Listing,
    size: int | Size | None = None,
    on_progress: ProgressCallback | None = None,
) -> Dataset:
    """Decode any data source at `size`, which defaults to its native size up to 224.

    The splits hold the same images in the same order at every size.
    """
    listing = data if isinstance(data, Listing) else list_data(data)
    size = (size, size) if isinstance(size, int) else size or listing.default_size
    return read_data_at_sizes(listing, [size], on_progress)[0]


def read_data_at_sizes(
    listing: Listing, sizes: Sequence[Size], on_progress: ProgressCallback | None = None
) -> list[Dataset]:
    """Return a data set for each of `sizes`. Each file is decoded once."""
    problems = list(listing.problems)
    images = decode_images(listing, sizes, problems, on_progress)
    grouping = group_images(list(images[0]))
    return [split_images(listing, listing.classes, pixels, grouping, problems) for pixels in images]


def split_images(
    listing: Listing,
    classes: list[str],
    pixels: Mapping[ImageRecord, Pixels],
    grouping: Grouping,
    problems: list[str],
) -> Dataset:
    """Assign the usable images to splits, and raise `InputError` if they are too few."""
    entries = [image.entry for image in grouping.group_keys]
    if lost_classes := set(classes) - {entry.label for entry in entries}:
        raise InputError(
            f'{listing.location}: every image of the class "{min(lost_classes)}" is also under '
            "another class. Remove the copies."
        )
    validate_class_counts(entries, listing.location)
    members = assign_splits(grouping.group_keys)
    if defect := find_split_defect(members, classes):
        raise InputError(
            f"{listing.location}: {defect}, as a group stays in one split. A class needs images of "
            "three groups or more."
        )
    given_splits = {entry.split for entry in listing.entries}
    regenerated = [
        f"No image of the given {split} split is usable, so one is generated from the training "
        "images."
        for split in find_missing_splits(entries)
        if split in given_splits
    ]
    # A search prints only the first few problems, so the general ones come first.
    problems = [*_describe_classes(members, classes), *regenerated, *problems, *grouping.problems]
    return build_dataset(Provenance(listing, grouping, members), classes, pixels, problems)


def assign_splits(keys: Mapping[ImageRecord, int], pinned_keys: Collection[int] = ()) -> Members:
    """Keep the given splits, and generate the missing ones from the training images."""
    training = [image for image in keys if image.entry.split == "train"]
    generated = generate_splits(
        [keys[image] for image in training],
        [image.entry.label for image in training],
        find_missing_splits([image.entry for image in keys]),
        pinned_keys,
    )
    members: Members = {split: [] for split in SPLITS}
    for image in sorted(keys, key=lambda image: image.identity):
        split = image.entry.split
        members[generated[keys[image]] if split == "train" else split].append(image)
    return members


def find_split_defect(members: Members, classes: list[str]) -> str | None:
    """Describe an empty split, or a class that train or a generated val lacks."""
    for split in SPLITS:
        if not members[split]:
            return f"no image is left for {split}"
    for split in ("train", "val"):
        absent = set(classes) - {image.entry.label for image in members[split]}
        if absent and members[split][0].entry.split == "train":
            return f'no image of the class "{min(absent)}" is left for {split}'
    return None


def build_dataset(
    provenance: Provenance,
    classes: list[str],
    pixels: Mapping[ImageRecord, Pixels],
    problems: list[str],
) -> Dataset:
    members = provenance.members
    return Dataset(
        classes,
        {name: build_split(members[name], classes, pixels) for name in SPLITS},
        problems,
        generated_splits=tuple(name for name in SPLITS if members[name][0].entry.split != name),
        float_range=provenance.listing.float_range,
        provenance=provenance,
    )


def build_split(
    images: Sequence[ImageRecord], classes: list[str], pixels: Mapping[ImageRecord, Pixels]
) -> Split:
    class_indices = {label: index for index, label in enumerate(classes)}
    return Split(
        np.stack([pixels[image] for image in images]),
        np.array([class_indices[image.entry.label] for image in images], np.int64),
        [image.entry.name for image in images],
        np.array([image.identity for image in images], np.uint64),
    )


def _describe_classes(members: Members, classes: list[str]) -> list[str]:
    counts = {split: Counter(image.entry.label for image in members[split]) for split in SPLITS}
    problems = [
        f'{split} has no image of {len(absent)} class(es), such as "{min(absent)}", so its '
        "scores say nothing about them."
        for split in ("val", "test")
        if (absent := set(classes) - counts[split].keys())
    ]
    (largest, max_count), *_, (smallest, min_count) = counts["train"].most_common()
    if max_count >= IMBALANCE_RATIO * min_count:
        problems.append(
            f'The classes are imbalanced: "{largest}" has {max_count:,} training images, and '
            f'"{smallest}" has {min_count:,}. Use balanced accuracy, as a search does by default.'
        )
    return problems
