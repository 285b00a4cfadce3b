"""Finds the pairs of images that are worth comparing, by approximate nearest neighbours.

Each image proposes a bounded number of pairs, so the search is near-linear in the image count.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import cv2
import numpy as np

from lottery.data.duplicates.alignment import Array, Transform
from lottery.data.duplicates.local_features import (
    MAX_SCALE_RATIO,
    MIRRORED_ORDER,
    LocalFeatures,
    normalize_descriptors,
)
from lottery.data.thumbnails import GREY_SIDE, Thumbnail

_MAX_PAIRS_PER_IMAGE, _NEIGHBOUR_COUNT, _LEAF_CHECKS = 4, 6, 16
_THOROUGH_EFFORT = 8
"""The factor on each of the three limits above in a thorough search."""
_LAYOUT_SIDE = 16
_MIN_DESCRIPTOR_SIMILARITY, _MIN_SINGLE_MATCH_SIMILARITY = 0.8, 0.975
_MIN_VOTES = 2
_MIN_FOREST_SIZE = 256
"""Fewer points are searched linearly, as FLANN's forest fails if asked for most of its points."""
_FLANN_LINEAR: dict[str, Any] = {"algorithm": 0}
_FLANN_KD_FOREST: dict[str, Any] = {"algorithm": 1, "trees": 2}


def find_layout_candidates(
    thumbnails: Sequence[Thumbnail], query_indices: Array, min_similarities: Array
) -> list[tuple[int, int, Transform]]:
    """Return pairs with a similar coarse layout up to a mirror or quarter turn, closest first.

    `min_similarities` holds each image's threshold. Each pair comes with its transform.
    """
    layouts = np.array([_compute_layout(thumbnail) for thumbnail in thumbnails])
    search_neighbours = _build_index(layouts.reshape(len(layouts), -1))
    transforms, results = list[Transform](), []
    for is_transposed, y, x in product((False, True), (1, -1), (1, -1)):
        queries = (layouts.swapaxes(1, 2) if is_transposed else layouts)[query_indices, ::y, ::x]
        rows, second, similarities = search_neighbours(queries.reshape(len(queries), -1))
        first = query_indices[rows]
        is_kept = (similarities > min_similarities[first]) & (first != second)
        symmetries = np.full(len(rows), len(transforms))
        results.append([column[is_kept] for column in (first, second, symmetries, similarities)])
        last = GREY_SIDE - 1.0
        mirror = np.array([[x, 0, last * (x < 0)], [0, y, last * (y < 0)], [0, 0, 1]])
        transforms.append(mirror[:, [1, 0, 2]] if is_transposed else mirror)
    first, second, symmetries, similarities = map(np.concatenate, zip(*results, strict=True))
    return [
        (int(first[i]), int(second[i]), transforms[symmetries[i]])
        for i in _select_best_pairs(first, similarities)
    ]


def find_feature_candidates(
    features: Sequence[LocalFeatures], is_query: Array, *, is_thorough: bool = False
) -> list[tuple[int, int, bool]]:
    """Return pairs whose matching keypoints agree on a transform, and whether it mirrors.

    If `is_thorough`, each query proposes more pairs, and one matching keypoint is enough.
    """
    effort = _THOROUGH_EFFORT if is_thorough else 1
    owners = np.repeat(np.arange(len(features)), [len(each.positions) for each in features])
    query_rows = np.flatnonzero(is_query[owners])
    if len(owners) < 2 or not len(query_rows):
        return []
    positions = np.concatenate([each.positions for each in features])
    axes = np.concatenate([each.axes for each in features])
    descriptors = np.concatenate([each.descriptors for each in features])
    # Mirroring each descriptor to one chirality lets a single query find both kinds of match.
    is_flipped = descriptors[:, :64].sum(1) > descriptors[:, 64:].sum(1)
    descriptors[is_flipped] = descriptors[is_flipped][:, MIRRORED_ORDER]
    points = normalize_descriptors(descriptors)
    rows, targets, similarities = _build_index(points, effort)(points[query_rows])
    sources = query_rows[rows]

    is_mirrored = is_flipped[sources] != is_flipped[targets]
    starts = np.where(is_mirrored, positions[sources].conj(), positions[sources])
    factors = axes[targets] / np.where(is_mirrored, axes[sources].conj(), axes[sources])
    pair_ids = 2 * (owners[sources] * len(features) + owners[targets]) + is_mirrored
    order = np.flatnonzero(
        (similarities > _MIN_DESCRIPTOR_SIMILARITY)
        & (owners[sources] != owners[targets])
        & (abs(np.log(abs(factors))) < np.log(MAX_SCALE_RATIO))
    )
    order = order[np.argsort(pair_ids[order], kind="stable")]
    pair_ids, pair_indices = np.unique(pair_ids[order], return_inverse=True)
    votes = _count_votes(pair_indices, starts[order], positions[targets[order]], factors[order])
    best_similarities = np.zeros(len(pair_ids))
    np.maximum.at(best_similarities, pair_indices, similarities[order])

    first, second = np.divmod(pair_ids // 2, len(features))
    scores = votes + best_similarities
    is_plain = np.array([each.is_plain for each in features])[first]
    kept = np.flatnonzero(
        is_thorough | (votes >= _MIN_VOTES) | is_plain & (scores > _MIN_SINGLE_MATCH_SIMILARITY)
    )
    return [
        (int(first[i]), int(second[i]), bool(pair_ids[i] % 2))
        for i in kept[_select_best_pairs(first[kept], scores[kept], effort)]
    ]


def _compute_layout(thumbnail: Thumbnail) -> Array:
    """Return a small high-pass filtered image, of unit length unless it is blank."""
    grey = thumbnail["grey"].astype(np.float32)
    layout = cv2.resize(grey, (_LAYOUT_SIDE, _LAYOUT_SIDE), interpolation=cv2.INTER_AREA)
    layout = layout - cv2.GaussianBlur(layout, (0, 0), 2)
    length = cv2.norm(layout)
    return np.asarray(layout / max(length, 1), np.float32)


def _build_index(points: Array, effort: int = 1) -> Callable[[Array], tuple[Array, Array, Array]]:
    """Return a function from unit queries to their rows, nearest points and cosine similarities."""
    cv2.setRNGSeed(0)  # The generator is thread-local, and the trees are randomised.
    index = cv2.flann.Index(
        points, _FLANN_LINEAR if len(points) < _MIN_FOREST_SIZE else _FLANN_KD_FOREST
    )
    count = min(effort * _NEIGHBOUR_COUNT, len(points))

    def search_neighbours(queries: Array) -> tuple[Array, Array, Array]:
        queries = np.ascontiguousarray(queries)
        indices, distances = index.knnSearch(
            queries, count, params={"checks": effort * _LEAF_CHECKS}
        )
        # A blank image has length 0, and is similar to nothing.
        lengths = np.einsum("ij,ij->i", queries, queries)[:, None]
        return (
            np.arange(len(queries)).repeat(count),
            indices.ravel(),
            (lengths - distances / 2).ravel(),
        )

    return search_neighbours


def _count_votes(pair_indices: Array, starts: Array, ends: Array, factors: Array) -> Array:
    """Count for each pair of images the nearby matches that imply the same transform.

    A match maps `starts` to `ends` with a complex factor. Matches are sorted by `pair_indices`.
    """
    votes = np.zeros(pair_indices.max(initial=-1) + 1)
    for offset in range(1, 5):
        one = np.flatnonzero(pair_indices[offset:] == pair_indices[:-offset])
        other = one + offset
        span = starts[other] - starts[one]
        error = abs(ends[other] - ends[one] - span * (factors[one] + factors[other]) / 2)
        is_consistent = (abs(factors[one] / factors[other] - 1) < 0.3) & (abs(span) > 2)
        np.add.at(votes, pair_indices[one[is_consistent & (error < 1 + 0.12 * abs(span))]], 1)
    return votes


def _select_best_pairs(first: Array, scores: Array, effort: int = 1) -> Array:
    """Return the indices of the best few pairs of each image in `first`, by descending score."""
    order = np.lexsort((-scores, first))
    ranks = np.arange(len(order)) - np.searchsorted(first[order], first[order])
    kept = order[ranks < effort * _MAX_PAIRS_PER_IMAGE]
    return kept[np.argsort(-scores[kept], kind="stable")]
