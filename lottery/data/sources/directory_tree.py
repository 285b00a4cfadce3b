"""Scans a directory tree for image files, ignoring hidden and system files."""

import mimetypes
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lottery.data.entry import validate_image_count
from lottery.errors import InputError

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".png", ".gif", ".bmp", ".webp"),
    *(".tif", ".tiff", ".pbm", ".pgm", ".pnm", ".ppm", ".pfm", ".avif"),
    *(".heic", ".heif", ".hif"),
}
UNSUPPORTED_SUFFIXES = {
    *("", ".arw", ".cr2", ".cr3", ".dcm", ".dng", ".jxl", ".nef", ".psd", ".raw", ".svg"),
}
"""Files with these suffixes are not decoded. They often accompany a JPEG, so they only warn."""
IGNORED_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


@dataclass
class DirectoryNode:
    """A directory's own image files, and its subdirectories that contain images."""

    path: Path
    images: list[Path] = field(default_factory=list)
    children: list[DirectoryNode] = field(default_factory=list)
    empty_directories: list[Path] = field(default_factory=list)
    unsupported_files: list[Path] = field(default_factory=list)
    """Files at any depth whose suffix is in `UNSUPPORTED_SUFFIXES`."""
    other_files: list[Path] = field(default_factory=list)
    """The directory's own remaining files, such as tables and annotations."""
    image_count: int = 0
    """The number of image files at any depth."""

    @property
    def label(self) -> str:
        # macOS and Linux use different Unicode normal forms for accented names.
        name = os.fsencode(self.path.name).decode(errors="backslashreplace")
        return unicodedata.normalize("NFC", name)

    def iter_images(self) -> Iterator[Path]:
        yield from self.images
        for child in self.children:
            yield from child.iter_images()


def is_visible(name: str) -> bool:
    """Return whether a name is neither hidden, a system directory nor an Office lock file."""
    return not name.startswith((".", "~$")) and name not in IGNORED_DIRECTORIES


def validate_link(path: Path) -> None:
    """Raise if `path` is a symbolic link whose target does not exist."""
    if path.is_symlink() and not path.exists():
        raise InputError(
            f"{path} is a symbolic link to {path.readlink()}, which does not exist. Mount its "
            "disk, or repair or remove the link."
        )


def scan_directory(
    path: Path, ancestors: frozenset[Path] = frozenset(), *, ignore_dangling_links: bool = False
) -> DirectoryNode:
    """Scan `path` recursively. Symbolic links to any of `ancestors` are not followed."""
    directory, ancestors = DirectoryNode(path), ancestors | {path.resolve()}
    try:
        with os.scandir(path) as scanner:
            visible = (item for item in scanner if is_visible(item.name))
            items = sorted((item.name, item.is_dir()) for item in visible)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error
    for name, is_directory in items:
        child_path = path / name
        if not is_directory:
            if (suffix := child_path.suffix.lower()) in IMAGE_SUFFIXES:
                directory.images.append(child_path)
                directory.image_count += 1
            else:
                # A link without a file type's suffix may stand for a whole class or split.
                if not ignore_dangling_links and suffix not in mimetypes.types_map:
                    validate_link(child_path)
                is_unsupported = suffix in UNSUPPORTED_SUFFIXES
                files = directory.unsupported_files if is_unsupported else directory.other_files
                files.append(child_path)
        elif child_path.resolve() not in ancestors:
            child = scan_directory(
                child_path, ancestors, ignore_dangling_links=ignore_dangling_links
            )
            directory.unsupported_files += child.unsupported_files
            if child.images or child.children:
                directory.children.append(child)
                directory.image_count += child.image_count
            else:
                directory.empty_directories.append(child_path)
        validate_image_count(directory.image_count, path)
    return directory
