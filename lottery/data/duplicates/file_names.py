"""What file names say about the origin of images: a shared original, or consecutive frames."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from lottery.data.decoding import ImageRecord

_ORIGIN_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(.+[_.](?:mp4|mov|avi|mkv|webm))[-_#].*\d.*",  # A frame: clip_mp4-12_jpg.rf.HASH
        r"(.+?)[-_. ]?frame[-_. ]?\d+\D*",  # A frame: clip3_frame_0012
        r"(.+)_[a-z]{3,4}\.rf\.[0-9a-z]+",  # Roboflow: NAME_jpg.rf.HASH
        r".+_original_(.+)\.[a-z]{3,4}_[0-9a-f-]{36}",  # Augmentor: CLASS_original_NAME.jpg_UUID
        r"(.+)[-_]aug(?:mented)?[-_]?\d*",
    )
]
_NUMBERED_NAME = re.compile(r"(.*?)(\d{1,18})(\D*)", re.DOTALL)


def find_shared_origins(images: Iterable[ImageRecord]) -> list[list[ImageRecord]]:
    """Return the sets of images whose names denote the same original photograph or clip."""
    derived: dict[str, list[ImageRecord]] = defaultdict(list)
    originals: dict[str, list[ImageRecord]] = defaultdict(list)
    for image in images:
        if isinstance(path := image.entry.source, Path):
            stem = path.stem
            match = next(filter(None, (p.fullmatch(stem) for p in _ORIGIN_PATTERNS)), None)
            (derived[match[1]] if match else originals[stem]).append(image)
    return [members + originals[origin] for origin, members in derived.items()]


def find_consecutive_frames(
    images: Iterable[ImageRecord],
) -> dict[tuple[ImageRecord, ImageRecord], int]:
    """Map each pair of equally sized neighbours in a numbered sequence to the second's index."""
    sequences = defaultdict(list)
    for image in images:
        path = image.entry.source
        if isinstance(path, Path) and (match := _NUMBERED_NAME.fullmatch(path.stem)):
            key = path.parent, match[1], match[3], *image.thumbnail["size"].tolist()
            sequences[key].append((int(match[2]), image))
    return {
        (first, second): index
        for frames in sequences.values()
        for index, ((_, first), (_, second)) in enumerate(
            pairwise(sorted(frames, key=lambda frame: (frame[0], frame[1].identity))), start=1
        )
    }
