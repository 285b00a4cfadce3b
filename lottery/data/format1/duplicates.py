"""The rules of format 1 for which images are skipped as copies, and which share a split."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lottery.data.duplicates.components import find_components
from lottery.data.entry import SPLITS
from lottery.data.format1.decoding import DecodedImage
from lottery.data.format1.near_duplicates import COPIES, SHOTS, Thresholds, find_similar_pairs

_MAX_BURST_SIZE, _MAX_BURST_FRACTION = 20, 0.75
"""A burst that exceeds this size and this fraction of its class is not kept together."""


def remove_duplicates(images: list[DecodedImage], problems: list[str]) -> list[DecodedImage]:
    """Keep one of equal images, in the earliest split, or none if their labels conflict."""
    copies: dict[bytes, list[DecodedImage]] = defaultdict(list)
    for image in images:
        copies[hashlib.sha256(image.pixels.data).digest()].append(image)
    unique = []
    for equal in copies.values():
        first, *rest = sorted(equal, key=_get_precedence) if len(equal) > 1 else equal
        # Only its own split is consulted, so that test labels cannot change the training data.
        if any(
            p.entry.split == first.entry.split and p.entry.label != first.entry.label for p in rest
        ):
            names = " and ".join(image.entry.name for image in equal)
            problems.append(f"{names} are one image under different classes, and are skipped.")
        else:
            unique.append(first)
            problems += [f"{p.entry.name} repeats {first.entry.name} and is skipped." for p in rest]
    return unique


def group_images(images: list[DecodedImage], problems: list[str]) -> dict[DecodedImage, bytes]:
    """Return each image's key, which it shares with those that must be in its split.

    A resized, transformed or re-saved copy of an image in an earlier split is skipped.
    """
    classes: dict[str, dict[str, list[DecodedImage]]] = defaultdict(lambda: defaultdict(list))
    for image in sorted(images, key=lambda image: image.digest):
        classes[image.entry.label][image.entry.split].append(image)
    links: list[tuple[DecodedImage, DecodedImage]] = []
    skipped: set[DecodedImage] = set()
    for _, by_split in sorted(classes.items()):
        bursts = sorted(_find_bursts(by_split["train"]), key=len)
        uniform: set[DecodedImage] = set()
        max_size = max(_MAX_BURST_SIZE, _MAX_BURST_FRACTION * len(by_split["train"]))
        if 0 < len(bursts) < min(3, len(by_split["train"])):  # Too few to fill the splits.
            uniform, bursts = set(by_split["train"]), []
        elif bursts and len(bursts[-1]) > max_size:
            uniform = set(bursts.pop())
        links += [(image, burst[0]) for burst in bursts for image in burst[1:]]
        for later, earlier in (
            (by_split["val"], by_split["train"]),
            (by_split["test"], by_split["train"] + by_split["val"]),
        ):
            matches = _find_similar_images(later, earlier, COPIES)
            uniform.update(copy for copy, original in matches if original in uniform)
            for copy, original in {c: o for c, o in matches if c not in uniform}.items():
                skipped.add(copy)
                problems.append(
                    f"{copy.entry.name} is a copy of {original.entry.name} and is skipped."
                )
    leaders: dict[str, DecodedImage] = {}
    links += [(p, leaders.setdefault(p.entry.group, p)) for p in images if p.entry.group]
    keys: dict[DecodedImage, bytes] = {}
    for group in find_components(images, links):
        # A name, or the likeliest original, stays the key when images join the group.
        names = {image.entry.group for image in group} - {""}
        key = (
            hashlib.sha256(min(names).encode()).digest()
            if names
            else min(group, key=_get_precedence).digest
        )
        keys |= dict.fromkeys(group, key)
    return {image: keys[image] for image in images if image not in skipped}


def _find_bursts(images: list[DecodedImage]) -> list[list[DecodedImage]]:
    """Return the bursts. Each pass links only nearest neighbours, so it is repeated."""
    links = _find_similar_images(images, images, SHOTS)
    while True:
        bursts = list(find_components(images, links))
        grown = [burst[0] for burst in bursts if len(burst) > 1]
        found = _find_similar_images(grown, [burst[0] for burst in bursts], SHOTS)
        if not (new := [(one, other) for one, other in found if one is not other]):
            return bursts
        links += new


def _get_precedence(image: DecodedImage) -> tuple[int, int, int, bytes]:
    area, stored = image.detail
    return SPLITS.index(image.entry.split), -area, -stored, image.digest


def _find_similar_images(
    queries: Sequence[DecodedImage], references: Sequence[DecodedImage], thresholds: Thresholds
) -> list[tuple[DecodedImage, DecodedImage]]:
    if not (queries and references):
        return []
    first = _stack_thumbnails(queries)
    pairs = find_similar_pairs(
        first, first if references is queries else _stack_thumbnails(references), thresholds
    )
    return [(queries[one], references[other]) for one, other in pairs]


def _stack_thumbnails(images: Sequence[DecodedImage]) -> NDArray[np.uint8]:
    return np.array([image.thumbnail for image in images])
