"""A snapshot: the file in which a run keeps data that `find_tickets` received as an object.

It is an .npz archive of a JSON `index`, and of the `pixels` of all images that are not files.
"""

import hashlib
import io
import json
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lottery.data.entry import ImageEntry, SourceContents
from lottery.errors import InputError
from lottery.storage.files import write_atomically

SNAPSHOT_SUFFIX = ".images.npz"


def write_snapshot(entries: Sequence[ImageEntry], classes: list[str], directory: Path) -> Path:
    """Write a snapshot in `directory`, and return its path, which is a hash of its content."""
    rows, arrays = [], [np.zeros(0, np.uint8)]
    for entry in entries:
        if not isinstance(entry.source, Path):
            arrays.append(entry.source.ravel())
        source = str(entry.source) if isinstance(entry.source, Path) else entry.source.shape
        rows.append([entry.name, entry.label, entry.split, source, entry.group, entry.is_published])
    index, pixels = json.dumps({"classes": classes, "images": rows}).encode(), np.concat(arrays)
    digest = hashlib.sha256(index)
    digest.update(pixels.data)
    np.savez(archive := io.BytesIO(), index=np.frombuffer(index, np.uint8), pixels=pixels)
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{digest.hexdigest()[:12]}{SNAPSHOT_SUFFIX}"
    write_atomically(path, archive.getvalue())
    return path


def list_snapshot(path: Path) -> SourceContents:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            index, pixels = json.loads(archive["index"].tobytes()), archive["pixels"]
        entries, start = [], 0
        for name, label, split, source, group, is_published in index["images"]:
            if isinstance(source, str):
                source = Path(source)
            else:
                end = start + math.prod(source)
                source, start = pixels[start:end].reshape(source), end
            entries.append(ImageEntry(name, label, split, source, group, is_published))
        return SourceContents(entries, class_order=index["classes"])
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is damaged ({error}). Call find_tickets with the same data to write it again."
        ) from error
