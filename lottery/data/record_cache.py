"""Computes a fixed-size record for each image file, in parallel and through the disk cache."""

import hashlib
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress, repeat
from pathlib import Path
from typing import Any

import numpy as np
import PIL

from lottery.data.entry import DECODE_ERROR, ImageEntry
from lottery.data.listing import Listing
from lottery.data.parallel import map_in_parallel
from lottery.errors import InputError
from lottery.storage.disk_cache import DiskCache

ProgressCallback = Callable[[int, int], None]
"""Receives the number of decoded images and the total number."""

_IMAGES_PER_BATCH, _MIN_BATCH_COUNT = 128, 32


def compute_records(
    listing: Listing,
    compute_record: Callable[[ImageEntry], tuple[object, ...]],
    dtype: np.dtype[np.void],
    key_inputs: object,
    on_progress: ProgressCallback | None,
) -> dict[ImageEntry, tuple[Any, ...]]:
    """Return the record of each readable entry, in the listing's order.

    `key_inputs` is JSON data that covers what a field depends on, besides its name and the file.
    Each field of `dtype` is cached separately, so a later call may ask for a subset of them.
    """
    entries, row_dtype = listing.entries, np.dtype([("is_readable", "?"), ("record", dtype)])
    disk_cache = open_cache(len(entries) * row_dtype.itemsize) if listing.has_files else None
    records, pending, done_count = dict[ImageEntry, tuple[Any, ...]](), [], 0
    names = dtype.names or ()

    def add_records(
        batch: Sequence[ImageEntry], columns: Sequence[np.ndarray], is_readable: Iterable[bool]
    ) -> None:
        nonlocal done_count
        records.update(compress(zip(batch, zip(*columns, strict=True), strict=True), is_readable))
        done_count += len(batch)
        if on_progress:
            on_progress(done_count, len(entries))

    for batch in _create_batches(entries):
        key = _compute_key(batch, key_inputs) if disk_cache else None
        if disk_cache and key and (columns := _read_columns(disk_cache, key, dtype)):
            add_records(batch, columns, repeat(True))
        else:
            pending.append((batch, key))
    compute_rows = partial(_compute_rows, compute_record, row_dtype)
    batches = [batch for batch, _ in pending]
    with map_in_parallel(compute_rows, batches, sum(map(len, batches))) as results:
        for (batch, key), rows in zip(pending, results, strict=True):
            columns = [rows["record"][name] for name in names]
            # An unreadable file may be readable next time, as on a network drive.
            if disk_cache and key and rows["is_readable"].all():
                for name, column in zip(names, columns, strict=True):
                    disk_cache.put(_derive_field_key(key, name), column.tobytes())
            add_records(batch, columns, rows["is_readable"])
    return {entry: records[entry] for entry in entries if entry in records}


def open_cache(byte_count: int = 0) -> DiskCache | None:
    """Return the cache, or None if it is not writable or `byte_count` would evict the stages."""
    with suppress(InputError):
        if byte_count <= (disk_cache := DiskCache()).budget / 2:
            return disk_cache
    return None


def _read_columns(disk_cache: DiskCache, key: str, dtype: np.dtype[np.void]) -> list[np.ndarray]:
    """Return a batch's array for each field of `dtype`, or none if any is missing."""
    columns = []
    for name in dtype.names or ():
        if not (content := disk_cache.get(_derive_field_key(key, name))):
            return []
        columns.append(np.frombuffer(content, dtype[name]))
    return columns


def _derive_field_key(key: str, name: str) -> str:
    return hashlib.sha256(f"{key} {name}".encode()).hexdigest()


def _compute_rows(
    compute_record: Callable[[ImageEntry], tuple[object, ...]],
    row_dtype: np.dtype[np.void],
    batch: Sequence[ImageEntry],
) -> np.ndarray:
    rows = np.zeros(len(batch), row_dtype)
    for index, entry in enumerate(batch):
        with suppress(DECODE_ERROR):
            rows[index] = True, compute_record(entry)
    return rows


def _create_batches(entries: Sequence[ImageEntry]) -> list[list[ImageEntry]]:
    """Partition by a hash of the name, so that adding a file invalidates only one cache entry."""
    batch_count = max(_MIN_BATCH_COUNT, 2 ** (len(entries) // _IMAGES_PER_BATCH).bit_length())
    batches = defaultdict(list)
    for entry in entries:
        batches[zlib.crc32(os.fsencode(entry.name)) % batch_count].append(entry)
    return list(batches.values())


def _compute_key(batch: Sequence[ImageEntry], key_inputs: object) -> str | None:
    paths = [entry.source for entry in batch if isinstance(entry.source, Path)]
    try:
        states = [
            (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, paths)
        ]
    except OSError, ValueError:
        return None
    inputs = [key_inputs, PIL.__version__, list(map(str, paths)), states]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
