"""Unpacks zip and tar archives into the cache."""

import hashlib
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from lottery.data.entry import MAX_IMAGES, parse_split_name
from lottery.data.sources.directory_tree import IMAGE_SUFFIXES, is_visible
from lottery.errors import InputError
from lottery.storage.disk_cache import get_cache_directory

MAX_EXPANSION_RATIO = 100
MIN_SIZE_LIMIT = 250 * 10**6
"""The unpacked bytes that are allowed at any expansion ratio."""
_MAX_MEMBERS = 2 * MAX_IMAGES
_BLOCK_BYTES = 4096
_READ_ERRORS = (
    *(EOFError, OSError, RuntimeError, ValueError),
    *(lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error),
)


def unpack_archive(archive: Path) -> Path:
    """Unpack `archive` into the cache, and return the directory that was archived."""
    directory = _unpack_members(archive)
    children = [path for path in directory.iterdir() if is_visible(path.name)]
    if len(children) != 1 or not children[0].is_dir() or parse_split_name(children[0].name):
        return directory
    # A directory that holds nothing but images is a class.
    names = (path.name.lower() for path in children[0].iterdir() if is_visible(path.name))
    return directory if all(name.endswith(tuple(IMAGE_SUFFIXES)) for name in names) else children[0]


def _unpack_members(archive: Path) -> Path:
    path_hash = hashlib.sha256(os.fsencode(archive.resolve())).hexdigest()[:16]
    parent = get_cache_directory().absolute() / "archives" / path_hash
    directory, stamp_file = parent / "members", parent / "stamp"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with FileLock(parent / "lock"):
            if stamp_file.exists() and stamp_file.read_text() == _create_stamp(archive, directory):
                return directory
            stamp_file.unlink(missing_ok=True)
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            extract = _extract_zip if archive.suffix.lower() == ".zip" else _extract_tar
            try:
                extract(archive, directory, _MemberValidator.create(archive, directory))
            except BaseException:
                shutil.rmtree(directory, ignore_errors=True)
                raise
            stamp_file.write_text(_create_stamp(archive, directory))
    except InputError:
        raise
    except _READ_ERRORS as error:
        raise InputError(
            f"{archive} cannot be unpacked into {parent.parent} ({error}). Unpack it yourself, and "
            "give the directory."
        ) from error
    return directory


def _create_stamp(archive: Path, directory: Path) -> str:
    """Return text that changes if the archive is replaced or an unpacked file is deleted."""
    status = archive.stat()
    file_count = sum(len(files) for _, _, files in directory.walk())
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {file_count}"


@dataclass
class _MemberValidator:
    """Checks each member's name, and the total size, before the member is written."""

    archive: Path
    max_bytes: int
    limit_cause: str
    total_bytes: int = 0
    member_count: int = 0

    @classmethod
    def create(cls, archive: Path, directory: Path) -> _MemberValidator:
        ratio_limit = max(MIN_SIZE_LIMIT, MAX_EXPANSION_RATIO * archive.stat().st_size)
        disk_limit = shutil.disk_usage(directory).free // 2
        if disk_limit < ratio_limit:
            return cls(archive, disk_limit, "half of the free space in LOTTERY_CACHE")
        return cls(archive, ratio_limit, "far more than images compress")

    def validate_member(self, name: str, size: int) -> None:
        path = PureWindowsPath(name)  # It accepts both separators.
        if path.anchor or ".." in path.parts:
            raise InputError(
                f'{self.archive} has the member "{name}", which would be unpacked outside its '
                "directory. Create the archive again with relative paths."
            )
        self.total_bytes += max(size, _BLOCK_BYTES)
        self.member_count += 1
        if self.total_bytes > self.max_bytes:
            raise InputError(
                f"{self.archive} unpacks to at least {self.total_bytes:,} bytes, and the size "
                f"limit is {self.max_bytes:,} ({self.limit_cause}). Unpack it yourself, and give "
                "the directory."
            )
        if self.member_count > _MAX_MEMBERS:
            raise InputError(f"{self.archive} has over {_MAX_MEMBERS:,} members. Use a subset.")


def _extract_zip(archive: Path, directory: Path, validator: _MemberValidator) -> None:
    with _open_zip(archive) as zip_file:
        for member in zip_file.infolist():
            validator.validate_member(member.filename, member.file_size)
            if stat.S_ISLNK(member.external_attr >> 16):
                raise InputError(
                    f'{archive} has the symbolic link "{member.filename}". Create the archive '
                    "again with the files that its links point to."
                )
            member.filename = member.filename.replace("\\", "/")  # As PowerShell writes them.
        zip_file.extractall(directory)  # It reads no more than each member's declared size.


def _open_zip(archive: Path) -> zipfile.ZipFile:
    with suppress(UnicodeDecodeError):  # macOS writes UTF-8 names without the flag that says so.
        return zipfile.ZipFile(archive, metadata_encoding="utf-8")
    return zipfile.ZipFile(archive)


def _extract_tar(archive: Path, directory: Path, validator: _MemberValidator) -> None:
    with tarfile.open(archive) as tar_file:
        for member in tar_file:
            validator.validate_member(member.name, member.size)
            tar_file.extract(member, directory, filter="data")
