"""Recognizes the directories that labelling tools and competitions export."""

import re
from pathlib import Path

from lottery.data.entry import parse_split_name
from lottery.data.sources.directory_tree import DirectoryNode
from lottery.data.sources.manifest import MANIFEST_SUFFIXES, has_labels
from lottery.data.sources.manifest_columns import ONE_HOT_FILE_NAME, create_detection_error

_IMAGE_DIRECTORY = re.compile(r"(jpeg)?(images?|imgs?)", re.IGNORECASE)
_UNLABELLED_DIRECTORY = re.compile(rf"{_IMAGE_DIRECTORY.pattern}|photos|data", re.IGNORECASE)
_ANNOTATION_DIRECTORY = re.compile(r"labels?|annotations?|masks?|segmentation\w*", re.IGNORECASE)
_SIDECAR_SUFFIXES = (".txt", ".xml")


def find_export_manifests(tree: DirectoryNode) -> dict[Path, str]:
    """Map the tables that label a directory without class subdirectories to their splits.

    The result is empty if subdirectories may be classes. Detection data raises `InputError`.
    """
    if one_hot_tables := _find_one_hot_tables(tree):
        return one_hot_tables
    if not _has_class_directories(tree):
        if manifests := _find_manifests(tree):
            return manifests
        _reject_annotations(tree)
    if len(tree.children) == 1 and not tree.images:
        return find_export_manifests(tree.children[0]) if tree.children[0].children else {}
    return {}


def _find_one_hot_tables(tree: DirectoryNode) -> dict[Path, str]:
    return {
        directory.path / ONE_HOT_FILE_NAME: split
        for directory, split in [(tree, ""), *((c, _get_split(c)) for c in tree.children)]
        if directory.path / ONE_HOT_FILE_NAME in directory.other_files
    }


def _get_split(directory: DirectoryNode) -> str:
    return parse_split_name(directory.label) or ""


def _has_class_directories(directory: DirectoryNode) -> bool:
    return any(
        _has_class_directories(child)
        if _get_split(child) or _UNLABELLED_DIRECTORY.fullmatch(child.label)
        else not (_ANNOTATION_DIRECTORY.fullmatch(child.label) and _has_image_directory(directory))
        for child in directory.children
    )


def _has_image_directory(directory: DirectoryNode) -> bool:
    return any(_IMAGE_DIRECTORY.fullmatch(child.label) for child in directory.children)


def _find_manifests(directory: DirectoryNode) -> dict[Path, str]:
    """Return the tables that are named for splits, or else the only table that has labels."""
    tables = [file for file in directory.other_files if file.suffix.lower() in MANIFEST_SUFFIXES]
    named = {
        file: split
        for file in tables
        if (split := parse_split_name(file.stem)) and has_labels(file)
    }
    if "train" in named.values() and len(set(named.values())) == len(named):
        return named
    labelled = [file for file in tables if "submission" not in file.stem and has_labels(file)]
    return {labelled[0]: ""} if len(labelled) == 1 else {}


def _reject_annotations(directory: DirectoryNode) -> None:
    """Raise for the layouts of YOLO, COCO, Pascal VOC and segmentation masks."""
    subdirectories = [*(child.path for child in directory.children), *directory.empty_directories]
    stems = {image.stem for image in directory.images}
    annotations = [
        *(path for path in subdirectories if _ANNOTATION_DIRECTORY.fullmatch(path.name)),
        *(
            file
            for file in directory.other_files
            if file.name.startswith("_annotations.")
            or (file.suffix.lower() in _SIDECAR_SUFFIXES and file.stem in stems)
        ),
    ]
    if annotations and directory.image_count:
        raise create_detection_error(directory.path, f"it has annotations in {annotations[0].name}")
    for child in directory.children:
        _reject_annotations(child)
