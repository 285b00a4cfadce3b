"""Validation and writing of files at paths that the user chooses, such as `--out`."""

import mmap
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from lottery.errors import InputError
from lottery.storage.files import is_disk_full, replace_files, validate_path_length


def validate_output_path(
    path: Path, option: str, signature: bytes, input_paths: Iterable[Path] = ()
) -> None:
    """Raise InputError unless writing `path`, the value of `option`, is possible and loses nothing.

    An existing file may be replaced if it is none of `input_paths`, and is either empty or an
    earlier output: one in which the regular expression `signature` finds a match. Symbolic links
    are followed.
    """
    validate_path_length(path, option)
    target = path.resolve()
    _validate_links(path, target, option)
    directory = next(filter(Path.exists, target.parents), target)
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise InputError(
            f"{option} {path}: {directory} is not a writable directory. Choose another path."
        )
    if not target.exists():
        return
    subject = f"{option} {path}" + (f", a link to {target}," if path.is_symlink() else "")
    if not target.is_file():
        raise InputError(f"{subject} exists and is not a regular file. Choose another name.")
    if any(each.exists() and each.samefile(target) for each in input_paths):
        raise InputError(f"{subject} is an input of this command. Choose another name.")
    if target.stat().st_size and not _has_signature(target, signature):
        raise InputError(
            f"{subject} exists and is not an earlier output of this kind, so it was not replaced. "
            "Move or delete it, or choose another name."
        )


def write_outputs(
    files: Mapping[Path, bytes], option: str, signature: bytes, input_paths: Iterable[Path] = ()
) -> None:
    """Validate each path in `files` with `validate_output_path`, then write all or none of them."""
    input_paths = list(input_paths)
    for path in files:
        validate_output_path(path, option, signature, input_paths)
    targets = {path.resolve(): [content] for path, content in files.items()}
    try:
        for target in targets:
            target.parent.mkdir(parents=True, exist_ok=True)
        replace_files(targets)
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise OSError(
            error.errno,
            f"{error.strerror}: {' and '.join(map(str, files))} would take "
            f"{sum(map(len, files.values())):,} bytes. No file was replaced. Free some space, or "
            f"change {option}.",
        ) from error


def _validate_links(path: Path, target: Path, option: str) -> None:
    """Reject a link that loops or whose target directory is missing, as on an unmounted disk."""
    is_creatable = target.parent.is_dir() and not target.is_symlink()
    for link in (path, *path.parents):
        if link.is_symlink() and not link.exists() and not (link == path and is_creatable):
            raise InputError(
                f"{option} {path}: {link} is a symbolic link to {link.readlink()}, which cannot "
                "be reached. Mount or create its directory, or choose another path."
            )


def _has_signature(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return re.search(signature, content) is not None
