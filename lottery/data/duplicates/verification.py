"""Decides which candidate pairs show one scene, and which of those are copies of one image."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lottery.data.duplicates.alignment import Alignment, Array, Transform, align_thumbnails
from lottery.data.duplicates.candidates import find_feature_candidates, find_layout_candidates
from lottery.data.duplicates.components import Components
from lottery.data.duplicates.local_features import extract_features, propose_transforms
from lottery.data.thumbnails import Thumbnail

type IndexMatch = tuple[int, int, bool, bool]
"""Two image indices, whether they are copies, and whether they have the same framing."""

_MIN_KEYPOINT_IMAGE_SIDE = 40
"""Smaller images are compared only as wholes, and strictly, as chance matches are common."""
_MIN_LAYOUT_SIMILARITY, _MIN_SMALL_LAYOUT_SIMILARITY = 0.85, 0.96
_MIN_CORRELATION, _MIN_SMALL_CORRELATION, _MIN_FRAME_CORRELATION = 0.9, 0.96, 0.8
_MAX_REFINEMENT_GAIN, _MAX_PLAIN_REFINEMENT_GAIN = 0.15, 0.4
"""An alignment that is further than this below its threshold is not refined."""
_EXACT_CORRELATION, _MAX_WEAK_TINT = 0.98, 0.03
_MAX_THOROUGH_FRACTION = 0.1
_STILL_FRAME_DIFFERENCE, _MAX_FRAME_DIFFERENCE = 3, 20
"""Mean colour differences below which consecutive frames are linked, and are compared."""
_MAX_ALIGNED_DISPLACEMENT = 3.0
_MIN_COPY_CORRELATION, _MIN_SMALL_COPY_CORRELATION = 0.965, 0.99
_MAX_COPY_RESIDUAL, _MAX_COPY_TINT, _MIN_COPY_TEXTURED_FRACTION = 2.5, 0.02, 0.1


def match_thumbnails(
    thumbnails: Sequence[Thumbnail],
    is_indexed: Array,
    is_query: Array,
    frame_pairs: Sequence[tuple[int, int]],
    thread_count: int,
) -> list[IndexMatch]:
    """Return a spanning forest of the images that show the same scene.

    The images in `is_indexed` are compared with all others as wholes. Those in `is_query` are also
    compared with the indexed images by local features. `frame_pairs` have a lower threshold.
    """
    is_small = np.array([min(each["size"]) < _MIN_KEYPOINT_IMAGE_SIDE for each in thumbnails])
    indexed = np.flatnonzero(is_indexed & ~is_small).tolist() if is_query.any() else []
    with ThreadPoolExecutor(thread_count) as pool:
        extracted = pool.map(extract_features, (thumbnails[i] for i in indexed), buffersize=256)
        features = dict(zip(indexed, extracted, strict=True))
    scenes, matches = Components(range(len(thumbnails))), list[IndexMatch]()

    def propose_feature_transforms(
        first: int, second: int, is_mirrored: bool
    ) -> Iterator[Transform]:
        if first in features and second in features:
            source = features[first].mirror() if is_mirrored else features[first]
            yield from propose_transforms(source, features[second])

    def verify_pair(
        first: int, second: int, transforms: Iterable[Transform], threshold: float
    ) -> None:
        if scenes.are_connected(first, second):
            return
        is_strict = is_small[first] and is_small[second]
        is_plain = any(i in features and features[i].is_plain for i in (first, second))
        gain = _MAX_PLAIN_REFINEMENT_GAIN if is_plain else _MAX_REFINEMENT_GAIN
        if is_strict:
            threshold, gain = _MIN_SMALL_CORRELATION, 0
        pair = thumbnails[first], thumbnails[second]
        if alignment := _find_alignment(pair, transforms, threshold, gain):
            is_aligned = alignment.displacement < _MAX_ALIGNED_DISPLACEMENT
            scenes.connect_nodes(first, second)
            matches.append((first, second, _is_copy(alignment, is_strict), is_aligned))

    for first, second in frame_pairs:
        colours = thumbnails[first]["colour"].astype(np.int16), thumbnails[second]["colour"]
        difference = abs(colours[0] - colours[1]).mean()
        if difference < _MAX_FRAME_DIFFERENCE:
            transforms = [*propose_feature_transforms(first, second, False)][:1]
            verify_pair(first, second, [*transforms, np.eye(3)], _MIN_FRAME_CORRELATION)
        # Frames of a blank surface have no detail to correlate.
        if difference < _STILL_FRAME_DIFFERENCE and not scenes.are_connected(first, second):
            scenes.connect_nodes(first, second)
            matches.append((first, second, False, True))

    thresholds = np.where(is_small, _MIN_SMALL_LAYOUT_SIMILARITY, _MIN_LAYOUT_SIMILARITY)
    for first, second, transform in find_layout_candidates(
        thumbnails, np.flatnonzero(is_indexed), thresholds
    ):
        verify_pair(first, second, [transform], _MIN_CORRELATION)

    verified = set[tuple[frozenset[int], bool]]()

    def search_features(queries: Array, is_thorough: bool) -> None:
        for *ranks, is_mirrored in find_feature_candidates(
            [*features.values()], queries[indexed], is_thorough=is_thorough
        ):
            first, second = (indexed[rank] for rank in ranks)
            # A thorough search also tries the reverse direction, whose transforms may differ.
            if (key := (frozenset(ranks), is_mirrored)) not in verified or is_thorough:
                verified.add(key)
                proposals = propose_feature_transforms(first, second, is_mirrored)
                verify_pair(first, second, proposals, _MIN_CORRELATION)

    search_features(is_query, is_thorough=False)
    # Where most images have copies, the few with far fewer have probably been missed.
    sizes = np.array([len(scene) for scene in scenes.by_node.values()])
    is_suspect = is_query & (sizes <= min(np.median(sizes) / 2, 2))
    if is_suspect.sum() <= _MAX_THOROUGH_FRACTION * len(thumbnails):
        search_features(is_suspect, is_thorough=True)
    return matches


def _find_alignment(
    pair: tuple[Thumbnail, Thumbnail],
    transforms: Iterable[Transform],
    threshold: float,
    gain: float,
) -> Alignment | None:
    """Return an alignment that reaches `threshold`. The best is refined if within `gain` of it."""
    best = None
    for transform in transforms:
        alignment = align_thumbnails(*pair, transform)
        if alignment and (best is None or alignment.correlation > best.correlation):
            best = alignment
            if best.correlation >= threshold - _MAX_REFINEMENT_GAIN:
                break  # The other transforms would converge to this one.
    if best is None or best.correlation < threshold - gain:
        return None
    # A weak alignment is worth the cost of refinement only if the colours agree too.
    is_promising = (
        best.correlation >= threshold - _MAX_REFINEMENT_GAIN or best.tint < _MAX_WEAK_TINT
    )
    if gain and is_promising and best.correlation < _EXACT_CORRELATION:
        best = best.refine()
    return best if best.correlation >= threshold else None


def _is_copy(alignment: Alignment, is_strict: bool) -> bool:
    """Return whether the pair differs only by resampling, compression and brightness."""
    return (
        alignment.correlation
        >= (_MIN_SMALL_COPY_CORRELATION if is_strict else _MIN_COPY_CORRELATION)
        and alignment.residual <= _MAX_COPY_RESIDUAL
        and alignment.tint <= _MAX_COPY_TINT
        # Two similar marks on blank surfaces align perfectly too.
        and alignment.textured_fraction >= _MIN_COPY_TEXTURED_FRACTION
    )
