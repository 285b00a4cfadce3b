"""Runs the near-duplicate search on sets of images, in parallel and through the disk cache."""

import hashlib
import json
import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from lottery.data.decoding import ImageRecord
from lottery.data.parallel import map_in_parallel
from lottery.data.record_cache import open_cache
from lottery.job_limits import count_granted_cores
from lottery.storage.disk_cache import DiskCache

MATCHING_VERSION = 2
"""Part of each cache key. Increment it when a change to the search alters any match."""


@dataclass(frozen=True)
class Match:
    """Two images that show the same scene."""

    first: ImageRecord
    second: ImageRecord
    is_copy: bool
    """Whether one is a transformed copy of the other, rather than another exposure."""
    is_aligned: bool
    """Whether both have the same framing."""


@dataclass(frozen=True)
class MatchRequest:
    images: Collection[ImageRecord]
    queries: Collection[ImageRecord]
    """The images for which rotated, cropped and shifted versions are sought."""
    indexed: Collection[ImageRecord]
    """The images among which those are sought. The rest are matched only as wholes."""
    frame_pairs: Collection[tuple[ImageRecord, ImageRecord]] = ()


@dataclass(frozen=True)
class _Search:
    """A request with its images in a canonical order, and all else as indices into those."""

    images: list[ImageRecord]
    is_indexed: list[bool]
    is_query: list[bool]
    frame_pairs: list[tuple[int, int]]

    @cached_property
    def cache_key(self) -> str:
        identities = [image.identity for image in self.images]
        inputs = [MATCHING_VERSION, identities, self.is_indexed, self.is_query, self.frame_pairs]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def find_matches(requests: Sequence[MatchRequest]) -> list[list[Match]]:
    """Return the matches within each request. They do not depend on the order of its images."""
    searches, cache = list(map(_create_search, requests)), open_cache()
    results = {
        search.cache_key: cache and cache.get(search.cache_key) if any(search.is_indexed) else b"[]"
        for search in searches
    }
    if pending := [search for search in searches if not results[search.cache_key]]:
        results |= _run_searches(pending, cache)
    return [
        [
            Match(search.images[first], search.images[second], *flags)
            for first, second, *flags in json.loads(results[search.cache_key] or b"[]")
        ]
        for search in searches
    ]


def _create_search(request: MatchRequest) -> _Search:
    images = sorted(request.images, key=lambda image: (image.identity, image.entry.name))
    indices = {image: index for index, image in enumerate(images)}
    indexed, queries = set(request.indexed), set(request.queries)
    return _Search(
        images,
        [image in indexed for image in images],
        [image in queries for image in images],
        sorted((indices[first], indices[second]) for first, second in request.frame_pairs),
    )


def _run_searches(searches: list[_Search], cache: DiskCache | None) -> dict[str, bytes]:
    """Return the matches of each search as JSON, by its cache key."""
    # OpenCV is slow to import, and cached searches do not need it.
    import cv2

    from lottery.data.duplicates.verification import match_thumbnails

    searches = sorted(searches, key=lambda search: -len(search.images))  # The longest starts first.
    image_count = sum(len(search.images) for search in searches)
    threads_per_image = count_granted_cores() / image_count
    tasks = [
        partial(
            match_thumbnails,
            [image.thumbnail for image in search.images],
            np.array(search.is_indexed),
            np.array(search.is_query),
            search.frame_pairs,
            thread_count=math.ceil(threads_per_image * len(search.images)),
        )
        for search in searches
    ]
    results, thread_count = {}, cv2.getNumThreads()
    cv2.setNumThreads(1)  # On thumbnails, OpenCV's own threads cost more than they save.
    try:
        with map_in_parallel(operator.call, tasks, image_count) as all_matches:
            for search, matches in zip(searches, all_matches, strict=True):
                results[search.cache_key] = json.dumps(matches).encode()
                if cache:
                    cache.put(search.cache_key, results[search.cache_key])
    finally:
        cv2.setNumThreads(thread_count)
    return results
