"""Lists an image directory: one subdirectory per class, optionally nested with splits."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from lottery.data.entry import ImageEntry, SourceContents, find_class, parse_split_name
from lottery.data.sources.directory_tree import DirectoryNode, scan_directory
from lottery.data.sources.exports import find_export_manifests
from lottery.data.sources.manifest import list_manifests
from lottery.errors import InputError

ClassDirectory = tuple[str, str, DirectoryNode]
"""A split name, a class label, and the directory that holds their images."""


def list_directory(root: Path, is_format1: bool = False) -> SourceContents:
    """Return the labelled images under `root`, and warnings about the files that are skipped."""
    tree = scan_directory(root, ignore_dangling_links=is_format1)
    if not is_format1 and (manifests := find_export_manifests(tree)):
        return list_manifests(manifests, root)
    top_level = _unwrap_directory(tree)
    if not top_level.children:
        contents = "images but no subdirectories" if top_level.images else "no images"
        raise InputError(
            f"{root} has {contents}. Put each class's images in a subdirectory of its own, or give "
            "a CSV file with their paths and labels."
        )
    problems: list[str] = []
    class_directories = _parse_class_split_layout(top_level) or _parse_split_class_layout(
        top_level, problems
    )
    prefix_length = len(os.path.join(root, ""))  # noqa: PTH118 (`relative_to` is slow)
    entries = [
        ImageEntry(str(path)[prefix_length:], label, split, path)
        for split, label, directory in class_directories
        for path in directory.iter_images()
    ]
    if skipped := set(tree.iter_images()).difference(entry.source for entry in entries):
        problems.append(
            f"{len(skipped)} image(s), such as {min(skipped)}, are in no class of a split and "
            "are skipped."
        )
    if others := [
        path for _, _, directory in class_directories for path in directory.unsupported_files
    ]:
        problems.append(
            f"{len(others)} file(s), such as {others[0]}, are not read. If they are images, save "
            "them as .jpg or .png."
        )
    problems += [
        f"{path} has no images, so it is not used as a split."
        for path in top_level.empty_directories
        if parse_split_name(path.name) and _get_split_name(top_level.children[0])
    ]
    return SourceContents(entries, problems)


def _unwrap_directory(directory: DirectoryNode, classes: Collection[str] = ()) -> DirectoryNode:
    """Descend through directories whose only child is a directory, as unpacked archives have."""
    if len(directory.children) == 1:
        (only_child,) = directory.children
        is_split = _get_split_name(only_child) not in (
            None,
            _get_split_name(directory),
        ) and not _has_split_directories(only_child)
        if only_child.children and not find_class(only_child.label, classes) and not is_split:
            return _unwrap_directory(only_child, classes)
    return directory


def _parse_class_split_layout(top_level: DirectoryNode) -> list[ClassDirectory]:
    """Parse the layout `cat/train`, `cat/test`. Return an empty list for any other layout."""
    for child in top_level.children:
        child_names = [_get_split_name(directory) for directory in child.children]
        is_mixed = child.images and not _has_split_directories(child)
        if is_mixed or _get_split_name(child) or None in child_names or "train" not in child_names:
            return []
    return [
        (str(_get_split_name(directory)), child.label, directory)
        for child in top_level.children
        for directory in child.children
    ]


def _parse_split_class_layout(
    top_level: DirectoryNode, problems: list[str]
) -> list[ClassDirectory]:
    """Parse the layout `train/cat`, `test/cat`, or `cat` without splits."""
    splits = _find_split_directories(top_level)
    train = _unwrap_directory(splits["train"][0])
    classes = {child.label for child in train.children}
    problems += [f"{path} has no images and is not a class." for path in train.empty_directories]
    problems += _validate_class_directories(train)
    class_directories = []
    for split, directories in splits.items():
        for directory in (
            [train] if split == "train" else [_unwrap_directory(f, classes) for f in directories]
        ):
            for child in directory.children:
                if (label := find_class(child.label, classes)) is None:
                    raise InputError(
                        f'{directory.path} has a class "{child.label}" that {train.path} lacks. '
                        "Add it there, or remove it."
                    )
                class_directories.append((split, label, child))
    return class_directories


def _validate_class_directories(train: DirectoryNode) -> list[str]:
    """Raise if the children of `train` cannot be classes; return warnings if they may not be."""
    classes, warnings = {child.label for child in train.children}, []
    for child in train.children:
        has_class_directories = (
            len(classes & {directory.label for directory in child.children} - {child.label}) > 1
        )
        if (
            nested_kind := "classes"
            if has_class_directories
            else "splits" * _has_split_directories(child)
        ):
            raise InputError(
                f"{child.path} would be a class, but it holds {nested_kind} of its own, and the "
                "directories beside it do not match. Give it alone as the data, or move what does "
                "not belong."
            )
    child_names = {
        frozenset(directory.label for directory in child.children) for child in train.children
    }
    if len(child_names) == 1 and len(shared := next(iter(child_names))) > 1:
        warnings.append(
            f'Every class has the same subdirectories, such as "{min(shared)}". If those are your '
            f"classes, search one level deeper, such as {train.children[0].path}."
        )
    elif frozenset() in child_names:
        warnings += [
            f"{child.path} counts as one class. If its subdirectories are your classes, search it."
            for child in train.children
            if len(child.children) > 1 and not child.images
        ]
    spellings = Counter(" ".join(name.casefold().split()) for name in classes)
    return warnings + [
        f'{count} classes are called "{name}", up to case or spaces. Merge them if they are one.'
        for name, count in sorted(spellings.items())
        if count > 1
    ]


def _has_split_directories(directory: DirectoryNode) -> bool:
    child_names = {_get_split_name(child) for child in directory.children} - {None}
    return "train" in child_names and len(child_names) > 1


def _get_split_name(directory: DirectoryNode) -> str | None:
    return parse_split_name(directory.label)


def _find_split_directories(top_level: DirectoryNode) -> dict[str, list[DirectoryNode]]:
    """Map each split name to the directories that contain its class directories."""
    by_split: dict[str | None, list[DirectoryNode]] = defaultdict(list)
    for child in top_level.children:
        by_split[_get_split_name(child)].append(child)
    others = by_split.pop(None, [])
    splits = {str(split): directories for split, directories in by_split.items()}
    nested = Counter(
        split for split, directories in splits.items() for f in directories if f.children
    )
    if others and not nested:  # Classes may be called "train" or "test tube".
        return {"train": [top_level]}

    if len(splits.get("train", ())) != 1 or not nested["train"] or (others and len(splits) == 1):
        names = ", ".join(child.label for child in top_level.children)
        raise InputError(
            f"{top_level.path} holds {names}, which could be splits or classes. It should hold "
            "either a subdirectory for each class, or one train directory (and val and test, if "
            "you have them) with those subdirectories inside."
        )
    return splits
