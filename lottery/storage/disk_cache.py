"""The disk cache of trained stages and decoded images."""

import hashlib
import os
import re
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from lottery.errors import InputError
from lottery.storage.files import is_disk_full, write_atomically

_CHECKSUM_BYTES = 32
_BLOCK_BYTES = 4096
_LOCK_COUNT = 256
"""The number of lock stripes, so that threads that write different keys seldom contend."""
_EVICTIONS_PER_BUDGET = 50
"""Eviction passes per budget written. Each concurrent search may exceed it by one interval."""
_CACHE_FILE_PATTERN = re.compile(r"[0-9a-f]+\.stage|\.[0-9a-f]{16}\.partial")


def get_cache_directory() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("LOTTERY_CACHE") or user_cache / "lottery-search").expanduser()


class Cache(Protocol):
    def get(self, key: str) -> bytes | None:
        """Return the content stored under the hexadecimal `key`, or None."""

    def put(self, key: str, content: bytes) -> bytes | None:
        """Store `content` and return None, or return the existing content if `key` has any."""


class DiskCache:
    """A least-recently-used cache in a directory that may be deleted at any time.

    It uses at most `budget` bytes, and at most half of the disk space that is available to it.
    """

    def __init__(self, directory: str | Path | None = None, budget: int = 10 * 10**9) -> None:
        self.directory = Path(directory or get_cache_directory()).expanduser().absolute() / "stages"
        self.budget = budget
        self._headroom_bytes = self._bytes_since_eviction = 0
        self._locks = [threading.Lock() for _ in range(_LOCK_COUNT)]
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.directory).close()
        except OSError as error:
            if not is_disk_full(error):
                raise InputError(
                    f"The cache {self.directory} cannot be written ({error.strerror}). Set "
                    "LOTTERY_CACHE to a writable directory."
                ) from error

    def get(self, key: str) -> bytes | None:
        path = self.directory / f"{key}.stage"
        try:
            with path.open("rb") as file:
                checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        except FileNotFoundError, PermissionError:
            return None
        with suppress(OSError):  # The file may belong to another user.
            os.utime(path)
        return content if hashlib.sha256(content).digest() == checksum else None

    def put(self, key: str, content: bytes) -> bytes | None:
        with self._locks[hash(key) % _LOCK_COUNT]:
            if (existing := self.get(key)) is not None:
                return existing
            self._write_entry(key, content)
        self._bytes_since_eviction += len(content) + _BLOCK_BYTES
        # Listing a large cache on every write would be slow.
        if self._bytes_since_eviction > self._headroom_bytes:
            with suppress(FileNotFoundError):
                self._evict_entries()
        return None

    def _write_entry(self, key: str, content: bytes) -> None:
        """Write the entry, or skip it if the disk is full or the directory was just deleted."""
        checksum = hashlib.sha256(content).digest()  # It detects corruption by a power failure.
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            write_atomically(self.directory / f"{key}.stage", checksum, content, durable=False)
        except OSError as error:
            if not (is_disk_full(error) or isinstance(error, FileNotFoundError)):
                raise
            self._headroom_bytes = 0

    def _evict_entries(self) -> None:
        entries, self._bytes_since_eviction = [], 0
        for path in self.directory.iterdir():
            with suppress(FileNotFoundError):  # Another search may be evicting too.
                if _CACHE_FILE_PATTERN.fullmatch(path.name):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        used_bytes = sum(size for _, size, _ in entries)
        budget = min(self.budget, (used_bytes + shutil.disk_usage(self.directory).free) // 2)
        self._headroom_bytes = budget // _EVICTIONS_PER_BUDGET
        excess_bytes = used_bytes + self._headroom_bytes - budget
        for _, size, path in sorted(entries):
            if excess_bytes <= 0:
                break
            path.unlink(missing_ok=True)
            excess_bytes -= size
