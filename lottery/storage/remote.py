"""Files in S3 and Google Cloud Storage, and their local copies in the cache."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

from lottery.errors import InputError
from lottery.storage.disk_cache import get_cache_directory
from lottery.storage.files import expand_user, replace_files

_URI_PREFIX = re.compile(r"[a-z][a-z0-9+]+://|(s3|gs):/", re.IGNORECASE)
_URI = re.compile(r"(s3|gs)://([\w.-]+)(/[^?]*)?", re.IGNORECASE)
_THREAD_COUNT = 16
_CHUNK_BYTES = 2**24
_GCS_RETRY_SECONDS = 10
"""By default, the client retries an unreachable server for 15 minutes."""
_TIMESTAMP_RESOLUTION_SECONDS = 2


class StorageError(OSError):
    """A request to object storage failed."""


@dataclass(frozen=True)
class FileState:
    size: int
    modified_ns: int


@dataclass(frozen=True)
class RemotePath:
    """An object, or a prefix of objects, in a bucket."""

    scheme: str
    bucket: str
    key: str

    @classmethod
    def parse_uri(cls, uri: str) -> RemotePath:
        # The messages do not quote the URI, which may contain credentials.
        if not (match := _URI.fullmatch(uri)):
            raise InputError(
                f"The {uri.partition(':')[0]} URL is not supported. Give a path on this machine, "
                "s3://BUCKET/PATH or gs://BUCKET/PATH. Credentials and the endpoint belong in the "
                "environment, as in AWS_PROFILE and AWS_ENDPOINT_URL."
            )
        parts = [part for part in (match[3] or "").split("/") if part not in ("", ".")]
        if ".." in (match[2], *parts):
            raise InputError(f'{uri} has the component "..". Give the full path of the object.')
        return cls(match[1].lower(), match[2], "/".join(parts))

    def __str__(self) -> str:
        return f"{self.scheme}://{self._path}"

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(self.scheme, self.bucket, f"{self.key}/{name}".strip("/"))

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self.scheme, self.bucket, self.key.rpartition("/")[0])

    @property
    def local_copy(self) -> Path:
        """The path in the cache that `download_files` writes to."""
        return _get_download_directory() / self.scheme / self._path

    @property
    def _path(self) -> str:
        return f"{self.bucket}/{self.key}".rstrip("/")

    def get_file_state(self) -> FileState | None:
        """Return the state of the object, or None if there is none with exactly this key."""
        with self._open_filesystem("read") as filesystem:
            info = filesystem.get_file_info(self._path)
        return FileState(info.size, info.mtime_ns) if info.is_file else None

    def list_files(self, *, recursive: bool = True) -> dict[str, FileState]:
        """Return the objects below this prefix, by relative name."""
        from pyarrow.fs import FileSelector

        with self._open_filesystem("list") as filesystem:
            selector = FileSelector(self._path, allow_not_found=True, recursive=recursive)
            infos = filesystem.get_file_info(selector)
        files = {
            info.path.removeprefix(f"{self._path}/"): FileState(info.size, info.mtime_ns)
            for info in infos
            if info.is_file
        }
        # A key may be any text, and some would escape the local copy.
        return {n: state for n, state in files.items() if not {"", ".", ".."} & {*n.split("/")}}

    def read_bytes(self) -> bytes:
        return b"".join(self._read_chunks())

    def write_bytes(self, content: bytes) -> None:
        """Replace the object atomically."""
        with (
            self._open_filesystem("write") as filesystem,
            filesystem.open_output_stream(self._path, compression=None) as stream,
        ):
            stream.write(content)

    def delete_file(self) -> None:
        with suppress(FileNotFoundError), self._open_filesystem("delete") as filesystem:
            filesystem.delete_file(self._path)

    def download_files(
        self, files: Mapping[str, FileState], directory: Path, *, append: bool = False
    ) -> None:
        """Copy each of `files`, from `list_files`, into `directory` unless it is up to date there.

        With `append`, the objects only ever grow, and their local files are extended in place.
        """
        outdated = [name for name, state in files.items() if not _is_copy(directory / name, state)]
        directory.mkdir(parents=True, exist_ok=True)
        byte_count = sum(files[name].size for name in outdated)
        if byte_count > (free_bytes := shutil.disk_usage(directory).free):
            raise InputError(
                f"{self} has {byte_count:,} bytes to download, and {free_bytes:,} are free. Set "
                "LOTTERY_CACHE to a directory on a larger disk."
            )

        def download_file(name: str) -> None:
            (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
            if append and path.exists() and path.stat().st_size <= files[name].size:
                with path.open("ab") as file:
                    file.writelines((self / name)._read_chunks(file.tell()))
            else:
                replace_files({path: (self / name)._read_chunks()}, durable=False)
            os.utime(path, ns=(time.time_ns(), files[name].modified_ns))

        run_in_threads(download_file, outdated)

    def _read_chunks(self, offset: int = 0) -> Iterator[bytes]:
        with (
            self._open_filesystem("read") as filesystem,
            filesystem.open_input_file(self._path) as file,
        ):
            file.seek(offset)
            yield from iter(partial(file.read, min(_CHUNK_BYTES, file.size())), b"")

    @contextmanager
    def _open_filesystem(self, action: str) -> Iterator[Any]:
        from pyarrow import ArrowException

        try:
            yield _create_filesystem(self.scheme, self.bucket)
        except FileNotFoundError as error:
            raise FileNotFoundError(f"Cannot {action} {self}: it does not exist.") from error
        except (ArrowException, OSError) as error:
            raise StorageError(f"Cannot {action} {self}: {error}") from error


def is_uri(location: object) -> bool:
    return bool(_URI_PREFIX.match(str(location)))


def fetch_file(location: str | Path) -> Path:
    """Return the path of a local file, or of an up-to-date copy of the object at a URI."""
    if not is_uri(location):
        return expand_user(location)
    remote = RemotePath.parse_uri(str(location))
    if (state := remote.get_file_state()) is None:
        raise InputError(f"{location} does not exist, or is not a file.")
    remote.parent.download_files({remote.local_copy.name: state}, remote.parent.local_copy)
    return remote.local_copy


def delete_other_files(directory: Path, names: Iterable[str]) -> None:
    """Delete the files below `directory` that `names` omits, and the directories left empty.

    Hidden entries remain: they are locks, partial files, or the copy of another prefix.
    """
    kept, subdirectories = {directory / name for name in names}, []
    for parent, directory_names, file_names in directory.walk():
        directory_names[:] = [name for name in directory_names if not name.startswith(".")]
        subdirectories += [parent / name for name in directory_names]
        for name in file_names:
            if parent / name not in kept and not name.startswith("."):
                (parent / name).unlink(missing_ok=True)
    for subdirectory in reversed(subdirectories):
        with suppress(OSError):
            subdirectory.rmdir()


def restore_uris(text: str) -> str:
    """Replace the paths of local copies in `text` with their URIs."""
    return re.sub(rf"{re.escape(str(_get_download_directory()))}/(s3|gs)/", r"\1://", text)


def run_in_threads(function: Callable[[str], None], names: Iterable[str]) -> None:
    """Call `function` with each of `names` concurrently, and stop at the first exception."""
    pool = ThreadPoolExecutor(_THREAD_COUNT)
    try:
        list(pool.map(function, names))
    finally:
        pool.shutdown(cancel_futures=True)


def _get_download_directory() -> Path:
    return get_cache_directory().absolute() / "downloads"


def _is_copy(path: Path, state: FileState) -> bool:
    if not path.is_file():
        return False
    local = path.stat()
    # An object may have been replaced again within the second of its timestamp.
    is_settled = local.st_ctime > local.st_mtime + _TIMESTAMP_RESOLUTION_SECONDS
    return is_settled and state == FileState(local.st_size, local.st_mtime_ns)


@cache
def _create_filesystem(scheme: str, bucket: str) -> Any:
    from pyarrow import fs

    if scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=_GCS_RETRY_SECONDS))
    # Unlike the constructor, this reads AWS_ENDPOINT_URL and looks up the bucket's region. With a
    # delayed open, a small object is one request instead of a multipart upload.
    return fs.FileSystem.from_uri(f"s3://{bucket}?allow_delayed_open=true")[0]
