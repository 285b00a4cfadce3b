"""Path expansion and limits, and atomic writes, which leave the old file or the new one."""

import errno
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

from lottery.errors import InputError


def write_atomically(path: Path, *content: bytes, durable: bool = True) -> None:
    """Replace `path` with `content`. Unless `durable`, a power failure may corrupt the file."""
    replace_files({path: content}, durable=durable)


def replace_files(files: Mapping[Path, Iterable[bytes]], *, durable: bool = True) -> None:
    """Write every file under a temporary name before renaming any, so a failure replaces none."""
    temporary_paths = {path: path.with_name(f".{secrets.token_hex(8)}.partial") for path in files}
    try:
        for path, content in files.items():
            with temporary_paths[path].open("wb") as file:
                file.writelines(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def validate_path_length(path: Path, option: str = "The path") -> None:
    """Raise InputError if `path`, the value of `option`, exceeds a limit of its file system."""
    absolute_path = path.absolute()
    ancestor = next(filter(Path.exists, (absolute_path, *absolute_path.parents)))
    longest_name = max(
        map(os.fsencode, absolute_path.relative_to(ancestor).parts), key=len, default=b""
    )
    for subject, length, limit in (
        ("has a name of", len(longest_name), os.pathconf(ancestor, "PC_NAME_MAX")),
        # PC_PATH_MAX includes the terminating null byte.
        ("has a total of", len(bytes(absolute_path)), os.pathconf(ancestor, "PC_PATH_MAX") - 1),
    ):
        if length > limit > 0:
            raise InputError(
                f"{option} {path} {subject} {length:,} bytes, and the file system's limit is "
                f"{limit:,}. Shorten it."
            )


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def expand_user(path: str | Path) -> Path:
    """Expand ~ to a home directory. Unlike `Path.expanduser`, accept a file named ~draft."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
