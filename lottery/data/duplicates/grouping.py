"""Decides which images are skipped as copies, and which must share a split."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain

from lottery.data.decoding import ImageRecord
from lottery.data.duplicates.components import find_components
from lottery.data.duplicates.file_names import find_consecutive_frames, find_shared_origins
from lottery.data.duplicates.matching import Match, MatchRequest, find_matches
from lottery.data.entry import SPLITS
from lottery.data.splits import find_missing_splits
from lottery.data.thumbnails import estimate_field_of_view

INFERRED_GROUP_PREFIX = "scene-"
"""Starts the name that a written manifest gives to a group that the user did not name."""

_MAX_SCENE_SIZE, _MAX_SCENE_FRACTION = 20, 0.75
"""A scene that exceeds both this size and this fraction of its class is the class's appearance."""
_MIN_FIXED_CAMERA_SIZE = 8
"""From this size, a scene that spans classes is a fixed camera's view and not a labelling error."""
_MIN_ALIGNED_FRACTION = 0.75
"""The fraction of a fixed camera's matches that have the same framing, unless they are many."""
_MAX_ALIGNED_COPIES, _MAX_COPIES = 10, 50
"""More matching images than this are separate exposures, so none of them is skipped."""
_FRAMES_PER_RUN = 10

type Pair = tuple[ImageRecord, ImageRecord]


class _Evidence(IntEnum):
    """The reasons to keep two images together. The weakest is the first to be given up."""

    SCENE = 0
    COPY = 1
    FRAME_RUN = 2
    FILE_NAME = 3


@dataclass(frozen=True)
class Grouping:
    group_keys: dict[ImageRecord, int]
    """Each usable image's 64-bit key. Images with equal keys must share a split."""
    scene_keys: dict[ImageRecord, int]
    """The keys that the images would have without the groups of a manifest."""
    skipped: dict[ImageRecord, str]
    """The reason for each image that is not used."""
    warnings: list[str]
    originals: dict[ImageRecord, ImageRecord]
    """For each image that is skipped as an edited copy, the image that it is a copy of."""

    @property
    def problems(self) -> list[str]:
        return [*self.warnings, *dict.fromkeys(self.skipped.values())]


def group_images(images: Sequence[ImageRecord], *, is_for_training: bool = True) -> Grouping:
    """Skip the copies among `images` and group the rest.

    If `is_for_training`, a class whose images form too few groups to fill the splits is divided.
    """
    skipped = _find_exact_duplicates(images)
    unique = [image for image in images if image not in skipped]
    # Without a split to generate, near-duplicates within the training split are irrelevant.
    has_all_splits = not find_missing_splits([image.entry for image in unique])
    grouping = _group_unique_images(unique, skipped, not has_all_splits, is_for_training)
    if has_all_splits and find_missing_splits([image.entry for image in grouping.group_keys]):
        return _group_unique_images(unique, skipped, True, is_for_training)
    return grouping


def skip_exact_duplicates(images: Sequence[ImageRecord]) -> Grouping:
    """Return a grouping in which every distinct image is a group of its own."""
    skipped = _find_exact_duplicates(images)
    keys = {image: image.identity for image in images if image not in skipped}
    return Grouping(keys, keys, skipped, [], {})


def _find_exact_duplicates(images: Iterable[ImageRecord]) -> dict[ImageRecord, str]:
    """Of equal images, all but one of the earliest split are skipped; all if its labels differ."""
    by_identity, skipped = defaultdict(list), dict[ImageRecord, str]()
    for image in images:
        by_identity[image.identity].append(image)
    for equal in by_identity.values():
        first, *rest = sorted(equal, key=lambda image: (_get_split_index(image), image.entry.name))
        # Only its own split is consulted, so that test labels cannot change the training data.
        entries = [image.entry for image in rest if image.entry.split == first.entry.split]
        if any(entry.label != first.entry.label for entry in entries):
            names = " and ".join(image.entry.name for image in equal)
            reason = f"{names} are one image under different classes, and are skipped."
            skipped |= dict.fromkeys(equal, reason)
        else:
            for image in rest:
                skipped[image] = f"{image.entry.name} repeats {first.entry.name} and is skipped."
    return skipped


def _group_unique_images(
    images: list[ImageRecord],
    exact_duplicates: dict[ImageRecord, str],
    generates_splits: bool,
    is_for_training: bool,
) -> Grouping:
    classes = defaultdict(list)
    for image in images:
        if not image.entry.is_published:
            classes[image.entry.label].append(image)
    requests, frame_indices = [], dict[Pair, int]()
    for members in classes.values():
        queries = [image for image in members if generates_splits or image.entry.split != "train"]
        frames = find_consecutive_frames(members) if generates_splits else {}
        frame_indices |= frames
        requests.append(MatchRequest(members, queries, members, frames))
    class_matches = find_matches(requests)
    fixed_views = _find_fixed_views(chain(*classes.values()), list(chain(*class_matches)))
    in_fixed_view = set(chain(*fixed_views))
    fixed_camera = set(chain(*(s for s in fixed_views if len(s) >= _MIN_FIXED_CAMERA_SIZE)))

    skipped, pairs, uniform_classes = dict(exact_duplicates), list[Pair](), []
    originals: dict[ImageRecord, ImageRecord] = {}
    for (label, members), matches in zip(classes.items(), class_matches, strict=True):
        origins = find_shared_origins(members)
        copies = _find_leaked_copies(members, matches, origins, in_fixed_view)
        originals |= copies
        for copy, original in copies.items():
            skipped[copy] = f"{copy.entry.name} is a copy of {original.entry.name} and is skipped."
        links = _collect_links(matches, origins, frame_indices, fixed_camera)
        for split in SPLITS:
            kept = {i for i in members if i.entry.split == split and i not in skipped}
            split_links = [link for link in links if kept.issuperset(link[0])]
            is_divided = generates_splits and is_for_training and split == "train"
            retained = _limit_scene_sizes(kept, split_links, len(SPLITS) if is_divided else 1)
            pairs += retained
            if is_divided and len(retained) < len(split_links):
                uniform_classes.append(label)

    usable = [image for image in images if image not in skipped]
    scene_keys: dict[ImageRecord, int] = {}
    for scene in find_components(usable, pairs):
        scene_keys |= dict.fromkeys(scene, _select_original(scene).identity)
    warnings = [
        f'Most images of {len(uniform_classes)} class(es), such as "{label}", are too alike to '
        "tell shots of one subject from others. Accuracy is overstated if a subject is in two "
        "splits. To rule that out, give groups in a CSV manifest."
        for label in sorted(uniform_classes)[:1]
    ]
    group_keys = _apply_named_groups(usable, pairs, scene_keys)
    return Grouping(group_keys, scene_keys, skipped, warnings, originals)


def _find_fixed_views(
    images: Iterable[ImageRecord], matches: list[Match]
) -> list[list[ImageRecord]]:
    """Return the images of each fixed camera's view: a scene that repeats across classes."""
    scenes = {
        min(scene, key=lambda image: image.identity): scene
        for scene in find_components(images, _get_pairs(matches))
    }
    repeated = [representative for representative, scene in scenes.items() if len(scene) > 1]
    (cross_matches,) = find_matches([MatchRequest(scenes, repeated, repeated)])
    aligned_counts = Counter(match.first for match in matches + cross_matches if match.is_aligned)
    views = []
    for representatives in find_components(scenes, _get_pairs(cross_matches)):
        if len({image.entry.label for image in representatives}) > 1:
            view = [image for representative in representatives for image in scenes[representative]]
            # The matches form a spanning tree, which has one edge fewer than it has images.
            aligned_fraction = sum(aligned_counts[image] for image in view) / (len(view) - 1)
            if aligned_fraction >= _MIN_ALIGNED_FRACTION or len(view) > _MAX_COPIES:
                views.append(view)
    return views


def _find_leaked_copies(
    images: list[ImageRecord],
    matches: list[Match],
    origins: list[list[ImageRecord]],
    in_fixed_view: Collection[ImageRecord],
) -> dict[ImageRecord, ImageRecord]:
    """Return the original of each image that is certainly a copy of one in an earlier split."""
    scenes = find_components(images, _get_pairs(matches))
    aligned = find_components(images, _get_pairs(match for match in matches if match.is_aligned))
    max_size = min(_MAX_COPIES, max(_MAX_ALIGNED_COPIES, len(images) / 2))
    exposures = {
        *chain(*(scene for scene in scenes if len(scene) > max_size)),
        *chain(*(scene for scene in aligned if len(scene) > _MAX_ALIGNED_COPIES)),
    }
    copy_pairs = _get_pairs(match for match in matches if match.is_copy)
    # A name such as download_jpg.rf.HASH is shared by unrelated images, so the scene must match.
    scene_indices = {image: index for index, scene in enumerate(scenes) for image in scene}
    for origin in origins:
        leaders: dict[int, ImageRecord] = {}
        copy_pairs += [(i, leaders.setdefault(scene_indices[i], i)) for i in origin]
    originals = {}
    for copies in find_components(images, copy_pairs):
        original = _select_original(copies)
        for image in copies:
            # A manifest that `lottery check` wrote has been searched already.
            is_checked = all(
                each.entry.group.startswith(INFERRED_GROUP_PREFIX) for each in (image, original)
            )
            is_exempt = is_checked or image in exposures or image in in_fixed_view
            if image.entry.split != original.entry.split and not is_exempt:
                originals[image] = original
    return originals


def _collect_links(
    matches: list[Match],
    origins: list[list[ImageRecord]],
    frame_indices: dict[Pair, int],
    fixed_camera: Collection[ImageRecord],
) -> list[tuple[Pair, _Evidence]]:
    links = []
    for origin in origins:
        leaders: dict[str, ImageRecord] = {}
        pairs = ((image, leaders.setdefault(image.entry.split, image)) for image in origin)
        links += [(pair, _Evidence.FILE_NAME) for pair in pairs if pair[0] is not pair[1]]
    for match in matches:
        frame_index = frame_indices.get(pair := (match.first, match.second), 0)
        if match.first in fixed_camera and (match.is_aligned or not frame_index):
            continue
        evidence = _Evidence.COPY if match.is_copy else _Evidence.SCENE
        links.append((pair, _Evidence.FRAME_RUN if frame_index % _FRAMES_PER_RUN else evidence))
    return links


def _limit_scene_sizes(
    images: Collection[ImageRecord], links: list[tuple[Pair, _Evidence]], min_scene_count: int
) -> list[Pair]:
    """Drop the weakest links of a class until no scene fills it and there are enough scenes."""
    max_size = max(_MAX_SCENE_SIZE, _MAX_SCENE_FRACTION * len(images))
    for weakest in _Evidence:
        scenes = find_components(images, (pair for pair, _ in links))
        has_too_few = len(scenes) < min(min_scene_count, len(images))
        oversized = set(chain(*(scene for scene in scenes if has_too_few or len(scene) > max_size)))
        if not oversized:
            break
        links = [link for link in links if link[1] > weakest or link[0][0] not in oversized]
    return [pair for pair, _ in links]


def _apply_named_groups(
    images: list[ImageRecord], pairs: list[Pair], scene_keys: dict[ImageRecord, int]
) -> dict[ImageRecord, int]:
    """Merge the scenes that share a manifest's group, and key them by that group's name."""
    leaders: dict[str, ImageRecord] = {}
    named_pairs = [(i, leaders.setdefault(i.entry.group, i)) for i in images if i.entry.group]
    group_keys = {image: scene_keys[image] for image in images}
    for group in find_components(images, pairs + named_pairs) if named_pairs else ():
        if names := {image.entry.group for image in group} - {""}:
            digest = hashlib.sha256(min(names).encode()).digest()
            group_keys |= dict.fromkeys(group, int.from_bytes(digest[:8]))
    return group_keys


def _select_original(scene: list[ImageRecord]) -> ImageRecord:
    """Return the image most likely to predate the others, so that adding copies changes no key."""
    if len(scene) == 1:
        return scene[0]
    return min(
        scene,
        key=lambda image: (
            _get_split_index(image),
            -image.pixel_count,
            image.quantization,
            -estimate_field_of_view(image.thumbnail),
            image.identity,
        ),
    )


def _get_pairs(matches: Iterable[Match]) -> list[Pair]:
    return [(match.first, match.second) for match in matches]


def _get_split_index(image: ImageRecord) -> int:
    return SPLITS.index(image.entry.split)
