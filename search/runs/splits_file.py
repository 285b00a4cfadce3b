"""The run's list of images by split, and the differences between it and other data."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

from lottery.data import Dataset
from lottery.storage import write_atomically
from search.formatting import format_examples

SPLITS_FILE = "splits.json"


def write_splits(run_directory: Path, data: Mapping[str, Dataset]) -> None:
    content = {
        role: {name: sorted(split.names) for name, split in dataset.splits.items()}
        | {"problems": dataset.problems, "checksums": _compute_checksums(dataset)}
        for role, dataset in data.items()
    }
    write_atomically(run_directory / SPLITS_FILE, json.dumps(content, indent=1).encode())


def read_val_checksums(run_directory: Path) -> dict[str, int]:
    """Return the checksum of each validation image by name, or nothing without the file."""
    try:
        target = json.loads((run_directory / SPLITS_FILE).read_bytes())["target"]
        return {name: target["checksums"][name] for name in target["val"]}
    except FileNotFoundError, KeyError, ValueError:
        return {}


def describe_changes(run_directory: Path, role: str, dataset: Dataset) -> list[str]:
    """Name the added, edited and removed images. Return nothing if the file is unreadable."""
    path = run_directory / SPLITS_FILE
    try:
        old: dict[str, int] = json.loads(path.read_bytes())[role]["checksums"]
    except FileNotFoundError, KeyError, ValueError:
        return []
    new = _compute_checksums(dataset)
    only_new, only_old = _find_unmatched_names(new, old), _find_unmatched_names(old, new)
    kinds = {
        "added": only_new - only_old,
        "edited": only_new & only_old,
        "removed": only_old - only_new,
    }
    return [
        f"{len(names):,} {kind}: {format_examples(sorted(names))}"
        for kind, names in kinds.items()
        if names
    ]


def _compute_checksums(dataset: Dataset) -> dict[str, int]:
    """Return a checksum of each image's pixels, class and split, by image name."""
    return {
        name: zlib.crc32(
            content.data, zlib.crc32(ascii((split_name, dataset.classes[label])).encode())
        )
        for split_name, split in dataset.splits.items()
        for name, content, label in zip(
            split.names, dataset.get_image_contents(split_name), split.labels, strict=True
        )
    }


def _find_unmatched_names(checksums: Mapping[str, int], reference: Mapping[str, int]) -> set[str]:
    """Return the names in `checksums` whose checksum is absent from `reference`."""
    known = set(reference.values())
    return {name for name, checksum in checksums.items() if checksum not in known}
