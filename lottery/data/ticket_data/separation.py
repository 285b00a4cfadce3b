"""Keeps the val and test images of a search apart from all that its networks are trained on."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lottery.data.dataset import Dataset, Provenance
from lottery.data.decoding import ImageRecord
from lottery.data.duplicates.components import find_components
from lottery.data.duplicates.grouping import group_images
from lottery.data.duplicates.matching import MatchRequest, find_matches
from lottery.data.entry import ImageEntry
from lottery.data.format1.loading import find_used_images
from lottery.data.history import TicketCard, decode_identities, mask_members
from lottery.data.loading import Members, assign_splits, build_dataset, find_split_defect
from lottery.data.splits import find_missing_splits
from lottery.data.ticket_data.trained_images import (
    expand_to_groups,
    read_format1_training_data,
    select_images,
)
from lottery.errors import InputError

_HELD_OUT_SPLITS = ("val", "test")
_MAX_SOURCE_SCENE_SIZE = 50
"""A larger set of matching images is a fixed camera's view, and not copies of one image."""


def separate_datasets(
    target: Dataset, source: Dataset | None, start: TicketCard | None
) -> tuple[Dataset, Dataset | None]:
    """Return the target and source data such that no held-out target image is ever trained on.

    The images that trained the ticket `start` leave val and test, and the target's val and test
    images leave the source's train. Applying this to its own results changes nothing.
    """
    if target.format == 1:
        return target, source
    if start:
        target = exclude_trained_images(target, start)
        with suppress(InputError):  # The source's scores neither choose nor rank any ticket.
            source = source and exclude_trained_images(source, start)
    if source:
        source = _exclude_held_out_images(source, target)
        target = _add_inherited_identities(
            target, source.splits["train"].identities, source.inherited_identities
        )
    return _drop_provenance(target), source and _drop_provenance(source)


def exclude_trained_images(data: Dataset, card: TicketCard) -> Dataset:
    """Return `data` without the ticket's training images in val or test."""
    identities = _find_trained_identities(data, card)
    data = _add_inherited_identities(data, identities)
    if data.provenance is None:
        for name in _HELD_OUT_SPLITS:
            data = _remove_images(
                data, name, mask_members(data.splits[name].identities, identities)
            )
        return data
    provenance = data.provenance
    keys = provenance.grouping.group_keys
    trained = select_images(keys, identities)
    originals = provenance.grouping.originals
    trained |= {originals[copy] for copy in select_images(originals, identities)} & keys.keys()
    if expand_to_groups(trained, keys).isdisjoint(_list_held_out_images(provenance.members)):
        return data

    options = [_reassign_splits(provenance, trained, by_group) for by_group in (True, False)]
    strict_count, relaxed_count = (
        0 if find_split_defect(members, data.classes) else len(_list_held_out_images(members))
        for members in options
    )
    if not (strict_count or relaxed_count):
        raise InputError(
            f"{provenance.listing.location}: the ticket has been trained on {len(trained):,} of "
            f"the {len(keys):,} images, and {find_split_defect(options[1], data.classes)}. Add "
            "images that are new to the ticket, or set model.weights to other weights."
        )
    # A manifest's groups are large, so a ticket with other splits has seen nearly all of them.
    is_strict = 2 * strict_count >= relaxed_count
    members = options[0 if is_strict else 1]
    skipped = keys.keys() - {image for images in members.values() for image in images}
    problem = (
        f"The ticket has been trained on {len(trained):,} of the images, so val and test are "
        f"chosen from the others, and {len(skipped):,} are skipped."
    )
    if not is_strict:
        problem += " Too few groups are new to it: val and test have new images of known groups."
    result = replace_members(data, members, problem)
    return _add_inherited_identities(result, _get_identities(skipped))


def replace_members(data: Dataset, members: Members, problem: str) -> Dataset:
    """Return `data` with other splits of its images, and with `problem` as its first warning."""
    assert data.provenance
    pixels = {
        image: image_pixels
        for name, split in data.splits.items()
        for image, image_pixels in zip(data.provenance.members[name], split.images, strict=True)
    }
    provenance = replace(data.provenance, members=members)
    result = build_dataset(provenance, data.classes, pixels, [problem, *data.problems])
    return replace(result, inherited_identities=data.inherited_identities)


def _find_trained_identities(data: Dataset, card: TicketCard) -> NDArray[np.uint64]:
    if card.format > 1:
        return decode_identities(card.history.trained)
    provenance = data.provenance
    if not (provenance and (reading := read_format1_training_data(provenance.listing, card))):
        return _get_identities([])
    entries = (image.entry for image in find_used_images(reading, card)[0])
    return find_entry_identities(provenance, entries)


def find_entry_identities(
    provenance: Provenance, entries: Iterable[ImageEntry]
) -> NDArray[np.uint64]:
    """Return the identities of the images that a format-1 listing has as `entries`."""
    sources, grouping = set(map(_get_source, entries)), provenance.grouping
    images = [*grouping.group_keys, *grouping.skipped]
    return _get_identities(image for image in images if _get_source(image.entry) in sources)


def _reassign_splits(provenance: Provenance, trained: set[ImageRecord], by_group: bool) -> Members:
    """Assign splits so that val and test share no group, or else no scene, with `trained`."""
    grouping = provenance.grouping
    excluded = expand_to_groups(trained, grouping.group_keys if by_group else grouping.scene_keys)
    kept = [i for i in grouping.group_keys if i.entry.split == "train" or i not in excluded]
    if find_missing_splits([image.entry for image in kept]) != find_missing_splits(
        [image.entry for image in grouping.group_keys]
    ):
        # A given split is now empty, and generating it needs the groups within train.
        grouping = group_images(kept)
        excluded = expand_to_groups(
            trained, grouping.group_keys if by_group else grouping.scene_keys
        )
    keys = {image: grouping.group_keys[image] for image in kept if image in grouping.group_keys}
    new_keys = {key for image, key in keys.items() if image not in excluded}
    members = assign_splits(keys, pinned_keys=set(keys.values()) - new_keys)
    for name in _HELD_OUT_SPLITS:
        members[name] = [image for image in members[name] if image not in excluded]
    return members


def _exclude_held_out_images(source: Dataset, target: Dataset) -> Dataset:
    held_out = np.concatenate([target.splits[name].identities for name in _HELD_OUT_SPLITS])
    identities = source.splits["train"].identities
    if source.provenance and target.provenance:
        copies = _find_held_out_copies(source.provenance, target.provenance)
        held_out = np.concatenate([held_out, _get_identities(copies)])
    return _remove_images(source, "train", mask_members(identities, held_out))


def _find_held_out_copies(source: Provenance, target: Provenance) -> set[ImageRecord]:
    """Return the source's training images that share a scene or group with a held-out image."""
    training, held_out = source.members["train"], _list_held_out_images(target.members)
    copies = select_images(training, _get_identities(held_out))
    if not (training[0].entry.is_published or held_out[0].entry.is_published):
        images, queries = [*training, *held_out], set(held_out)
        (matches,) = find_matches([MatchRequest(images, queries, images)])
        for scene in find_components(images, ((match.first, match.second) for match in matches)):
            if len(scene) <= _MAX_SOURCE_SCENE_SIZE and not queries.isdisjoint(scene):
                copies.update(image for image in scene if image not in queries)
    groups = expand_to_groups(copies, source.grouping.group_keys)
    if groups.issuperset(training):
        return expand_to_groups(copies, source.grouping.scene_keys)
    return groups


def _remove_images(data: Dataset, name: str, is_removed: NDArray[np.bool_]) -> Dataset:
    if not is_removed.any():
        return data
    reason = (
        "images of the source's train split are in the target's val or test"
        if name == "train"
        else f"images of the {name} split have trained the ticket"
    )
    if is_removed.all():
        raise InputError(f"All {len(is_removed):,} {reason}. Give data with other images.")
    splits = data.splits | {name: data.splits[name].select_images(np.flatnonzero(~is_removed))}
    problems = [f"{is_removed.sum():,} {reason}, and are skipped.", *data.problems]
    return replace(data, splits=splits, problems=problems)


def _add_inherited_identities(data: Dataset, *identities: NDArray[np.uint64]) -> Dataset:
    inherited = np.unique(np.concatenate([data.inherited_identities, *identities]))
    return replace(data, inherited_identities=inherited)


def _drop_provenance(data: Dataset) -> Dataset:
    return replace(data, provenance=None) if data.provenance else data


def _list_held_out_images(members: Mapping[str, list[ImageRecord]]) -> list[ImageRecord]:
    return [image for name in _HELD_OUT_SPLITS for image in members[name]]


def _get_identities(images: Iterable[ImageRecord]) -> NDArray[np.uint64]:
    return np.array([image.identity for image in images], np.uint64)


def _get_source(entry: ImageEntry) -> Path | str:
    return entry.source if isinstance(entry.source, Path) else entry.name
