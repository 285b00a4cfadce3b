"""Writes a data set's labels, splits and groups as a manifest that reproduces its splits."""

import csv
import hashlib
import io
import os
from pathlib import Path

from lottery.data.dataset import Dataset, Provenance
from lottery.data.duplicates.grouping import INFERRED_GROUP_PREFIX
from lottery.data.entry import ImageEntry
from lottery.data.record_cache import open_cache
from lottery.data.sources.tables import escape_cell
from lottery.errors import InputError
from lottery.storage.outputs import validate_output_path, write_outputs

_OPTION = "--manifest"
_HEADER = ["path", "label", "split", "group"]


def validate_manifest_path(path: Path) -> None:
    """Raise `InputError` unless a manifest can be written to `path` without losing a file."""
    if path.suffix.lower() != ".csv":
        raise InputError(f"{_OPTION} {path}: give a .csv file.")
    validate_output_path(path, _OPTION, _get_signature(path))


def write_manifest(dataset: Dataset, path: Path) -> None:
    """Write a row for each file of `dataset`. A skipped file has no label, and a note instead."""
    provenance = dataset.provenance
    if provenance is None or not provenance.listing.has_files:
        raise InputError(f"{_OPTION} {path}: the data has no image files to list. Omit the option.")
    rows, skipped = _describe_images(provenance), provenance.grouping.skipped
    notes = {image.entry: reason for image, reason in skipped.items()}
    entries, text = provenance.listing.entries, io.StringIO()
    writer, directory = csv.writer(text, lineterminator="\n"), path.parent.resolve()
    has_notes = len(rows) < len(entries)
    writer.writerow(_HEADER + ["note"] * has_notes)
    for entry in entries:
        note = "" if entry in rows else notes.get(entry, "The file cannot be read.")
        cells = [*rows.get(entry, ("", entry.split, "")), *[note] * has_notes]
        writer.writerow(map(escape_cell, [_format_path(entry, directory), *cells]))
    try:
        content = text.getvalue().encode()
    except UnicodeEncodeError as error:
        name = ascii(error.object[max(0, error.start - 30) : error.end + 10])
        raise InputError(
            f"{_OPTION} {path}: a file name is not UTF-8, near {name}. Rename the file."
        ) from error
    write_outputs(
        {path: content}, _OPTION, _get_signature(path), [Path(provenance.listing.location)]
    )
    if cache := open_cache():
        cache.put(_hash_manifest(content), b"written")


def _describe_images(provenance: Provenance) -> dict[ImageEntry, tuple[str, str, str]]:
    """Return the label, split and group of each image that is used."""
    keys, names = provenance.grouping.group_keys, dict[int, str]()
    for image, key in keys.items():
        if group := image.entry.group:
            names[key] = min(names.get(key, group), group)
    return {
        image.entry: (
            image.entry.label,
            split,
            names.get(keys[image]) or f"{INFERRED_GROUP_PREFIX}{keys[image]:016x}",
        )
        for split, images in provenance.members.items()
        for image in images
    }


def _format_path(entry: ImageEntry, directory: Path) -> str:
    """Return a path relative to `directory` for a file inside it, or else an absolute one."""
    # The file's own name is kept, as it may be a link whose target has no suffix.
    parent, name = os.path.split(str(entry.source))
    file = Path(parent).resolve() / name
    return str(file.relative_to(directory) if file.is_relative_to(directory) else file)


def _get_signature(path: Path) -> bytes:
    """Return a pattern that matches the file only if it is an earlier output that is unedited.

    A corrected manifest looks like an output, so outputs are recognised by their cached hashes.
    """
    cache = open_cache()
    is_unedited = cache and os.path.isfile(path) and cache.get(_hash_manifest(path.read_bytes()))  # noqa: PTH113
    return b"" if is_unedited else b"(?!)"


def _hash_manifest(content: bytes) -> str:
    return hashlib.sha256(b"manifest" + content).hexdigest()
