"""Finds the image files that the paths of a manifest refer to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from lottery.data.entry import parse_split_name
from lottery.data.sources.directory_tree import IMAGE_SUFFIXES, is_visible, validate_link
from lottery.errors import InputError

_SAMPLE_COUNT = 50
_MAX_SEARCH_DEPTH = 3
_MAX_SEARCHED_DIRECTORIES = 500
_SERVER_PATH = re.compile(r"(?:https?://[^/]+)?/data/(?:upload/\d+/|local-files/\?d=)(.+)")
"""Matches the addresses at which Label Studio serves images."""
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_FOREIGN_ROOT = re.compile(r"/|[A-Za-z]:/|\w+://")


def find_image_files(manifest: Path, names: list[str], splits: list[str]) -> list[Path]:
    """Return the file of each name. A file that is not found keeps the path that its name gives.

    If no name is relative to the manifest, each split's names are looked up in one directory
    below it. Looking up each name separately could pair a label with another image's file.
    """
    finder = _FileFinder()
    files = [finder.find_file(manifest.parent, name) for name in names]
    if not any(files):
        for split in set(splits):
            indices = [index for index, value in enumerate(splits) if value == split]
            split_files = _search_directories(finder, manifest, [names[i] for i in indices], split)
            for index, file in zip(indices, split_files, strict=True):
                files[index] = file
    paths = [file or manifest.parent / name for file, name in zip(files, names, strict=True)]
    missing = (path for path, file in zip(paths, files, strict=True) if not file)
    for directory in sorted({parent for path in missing for parent in path.parents}):
        validate_link(directory)
    if names and not any(files):
        raise InputError(
            f"{manifest} lists files that do not exist, such as {paths[0]}. Give paths that are "
            "absolute or relative to the manifest's directory, or put the images in one directory "
            "beside the manifest."
        )
    return paths


class _FileFinder:
    """Looks up paths regardless of Unicode normal form, case, and an omitted image suffix."""

    def __init__(self) -> None:
        self._indices: dict[Path, dict[str, list[str]]] = {}

    def find_file(self, directory: Path, name: str) -> Path | None:
        if os.path.isfile(path := directory / name):  # noqa: PTH113 (faster)
            return path
        *parents, file_name = PurePosixPath(name).parts or ("",)
        for parent in parents:
            is_exact = (directory / parent).is_dir()
            directory = directory / parent if is_exact else self._find_child(directory, parent)
        path = self._find_child(directory, file_name)
        return path if path.is_file() else None

    def _find_child(self, directory: Path, name: str) -> Path:
        if directory not in self._indices:
            index = self._indices[directory] = defaultdict(list)
            with suppress(OSError, ValueError):
                for child in sorted(directory.iterdir()):
                    index[_normalize_name(child.name)].append(child.name)
                    if child.suffix.lower() in IMAGE_SUFFIXES:
                        index[_normalize_name(child.stem)].append(child.name)
        matches = self._indices[directory].get(_normalize_name(name), [name])
        if len(matches) > 1:
            raise InputError(
                f'"{name}" could be {directory / matches[0]} or {matches[1]}. Give the exact file '
                "name in the manifest."
            )
        return directory / matches[0]


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _search_directories(
    finder: _FileFinder, manifest: Path, names: list[str], split: str
) -> list[Path | None]:
    """Return the files of `names` in the one directory that contains most of them."""
    directories = list(islice(_iter_directories(manifest.parent), _MAX_SEARCHED_DIRECTORIES))
    for relative_names in _iter_relative_names(names):
        sample = relative_names[:: max(1, len(names) // _SAMPLE_COUNT)]
        matches = [
            directory
            for directory in directories
            if 2 * sum(bool(finder.find_file(directory, name)) for name in sample) > len(sample)
        ]
        if len(matches) > 1:  # Both train_images and test_images may number their files from 0.
            expected = split or parse_split_name(manifest.stem) or "train"
            named = [
                directory
                for directory in matches
                if parse_split_name(str(directory.relative_to(manifest.parent))) == expected
            ]
            if len(named) != 1:
                raise InputError(
                    f'{manifest}: "{relative_names[0]}" could be in {matches[0]} or in '
                    f"{matches[1]}. Add the directory to each path."
                )
            matches = named
        if matches:
            return [finder.find_file(matches[0], name) for name in relative_names]
    return [None] * len(names)


def _iter_directories(root: Path) -> Iterator[Path]:
    """Yield `root` and the directories below it, breadth first."""
    level = [root]
    for _ in range(_MAX_SEARCH_DEPTH):
        yield from level
        parents, level = level, []
        for parent in parents:
            with suppress(OSError), os.scandir(parent) as items:
                level += sorted(Path(i.path) for i in items if is_visible(i.name) and i.is_dir())
    yield from level


def _iter_relative_names(names: list[str]) -> Iterator[list[str]]:
    """Yield the forms that `names` may have below a local directory, the most specific first."""
    server_paths = [unquote(match[1]) for name in names if (match := _SERVER_PATH.fullmatch(name))]
    is_served = len(server_paths) == len(names)
    if not is_served and not all(_FOREIGN_ROOT.match(name) for name in names):
        yield names
        return
    parts = [name.strip("/").split("/") for name in (server_paths if is_served else names)]
    # Another machine's path must match in at least one directory name.
    min_length = 1 if is_served else 2
    forms = [
        ["/".join(path[start:]) for path in parts]
        for start in range(min(map(len, parts)) - min_length + 1)
    ]
    if is_served:
        forms.append([_UPLOAD_PREFIX.sub("", path[-1]) for path in parts])
    yield from (form for form in forms if len(set(form)) == len(set(names)))
