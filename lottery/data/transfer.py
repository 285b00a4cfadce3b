"""Collects the files that another machine needs to read a data source as this one does."""

import csv
import io
import os
from collections.abc import Iterator
from pathlib import Path

from lottery.data.listing import Listing
from lottery.data.sources.directory_tree import DirectoryNode, is_visible, scan_directory
from lottery.data.sources.manifest import MANIFEST_SUFFIXES
from lottery.data.sources.tables import escape_cell

_MANIFEST_NAME = "manifest.csv"


def collect_data_files(listing: Listing) -> tuple[str, dict[str, Path | bytes]]:
    """Return the name of a local source, and its files or their contents by relative name."""
    path = Path(listing.location)
    if path.is_dir():
        if listing.has_files:
            files = list(_iter_images_and_tables(scan_directory(path)))
        else:  # The published files of a named set.
            files = [file for file in path.rglob("*") if file.is_file() and is_visible(file.name)]
        return path.name, {str(file.relative_to(path.parent)): file for file in files}
    if path.name.lower().endswith(MANIFEST_SUFFIXES):
        return _MANIFEST_NAME, _collect_manifest_files(listing)
    return path.name, {path.name: path}


def _iter_images_and_tables(directory: DirectoryNode) -> Iterator[Path]:
    tables = (file for file in directory.other_files if file.suffix.lower() in MANIFEST_SUFFIXES)
    yield from filter(Path.is_file, [*directory.images, *tables])
    for child in directory.children:
        yield from _iter_images_and_tables(child)


def _collect_manifest_files(listing: Listing) -> dict[str, Path | bytes]:
    """Return the images, and a manifest of them whose paths are all relative and below it."""
    paths = [Path(os.path.normpath(str(entry.source))) for entry in listing.entries]
    root = os.path.commonpath([Path(listing.location).parent, *(path.parent for path in paths)])
    files: dict[str, Path | bytes] = {}
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["path", "label", "split", listing.subject_header or "group"])
    for entry, path in zip(listing.entries, paths, strict=True):
        name = str(path.relative_to(root))
        writer.writerow(map(escape_cell, [name, entry.label, entry.split, entry.group]))
        if isinstance(entry.source, Path) and entry.source.is_file():
            files[name] = entry.source
    return files | {_MANIFEST_NAME: text.getvalue().encode(errors="surrogateescape")}
