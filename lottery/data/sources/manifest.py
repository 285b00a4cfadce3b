"""Lists a manifest: a table whose rows have a path, a label, and optionally a split and a group."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lottery.data.entry import (
    ImageEntry,
    SourceContents,
    normalize_label,
    parse_split_name,
    validate_image_count,
)
from lottery.data.sources.manifest_columns import (
    ManifestColumns,
    create_header_predicates,
    parse_columns,
    parse_format1_columns,
)
from lottery.data.sources.manifest_paths import find_image_files
from lottery.data.sources.tables import (
    CSV_SUFFIXES,
    WORKBOOK_SUFFIXES,
    MissingHeaderError,
    Table,
    read_tables,
)
from lottery.errors import InputError

MANIFEST_SUFFIXES = (*CSV_SUFFIXES, *WORKBOOK_SUFFIXES)

_LocatedEntry = tuple[ImageEntry, Table, int]
"""An entry with the table and the index of the row that it comes from."""


def list_manifest(file: Path, is_format1: bool = False) -> SourceContents:
    return list_manifests({file: ""}, file.parent, is_format1)


def list_manifests(
    default_splits: Mapping[Path, str], root: Path, is_format1: bool = False
) -> SourceContents:
    """List several manifests as one data set, in which names are relative to `root`.

    `default_splits` maps each file to the split of its rows if it has no split column.
    """
    rows: list[_LocatedEntry] = []
    problems: list[str] = []
    subject_header = None
    for file, default_split in default_splits.items():
        for table, columns in _read_manifest(file, is_format1):
            subject_header = subject_header or columns.subject_header
            rows += _list_rows(table, columns, default_split, root, problems, is_format1)
            validate_image_count(len(rows), file)
    _validate_groups(rows, subject_header)
    return SourceContents(_unify_labels(rows), problems, subject_header)


def has_labels(file: Path) -> bool:
    """Return whether a table has a path column and at least one label."""
    try:
        return any(any(columns.labels) for _, columns in _read_manifest(file, is_format1=False))
    except MissingHeaderError:
        return False


def _read_manifest(file: Path, is_format1: bool) -> list[tuple[Table, ManifestColumns]]:
    tables = read_tables(file, create_header_predicates(file))
    parse = parse_format1_columns if is_format1 else parse_columns
    sheets = [(table, columns) for table in tables if (columns := parse(table))]
    if not sheets:
        raise MissingHeaderError(
            f'{file} has no column "label", and no column of 1 and 0 for each class. Rename the '
            f"one that holds the classes. Its columns are: {', '.join(tables[0].header[:20])}."
        )
    if len(sheets) == 1:
        return sheets
    split_sheets = []
    for table, columns in sheets:
        if not (split := parse_split_name(table.sheet_name or "")):
            names = ", ".join(f'"{table.sheet_name}"' for table, _ in sheets)
            raise InputError(
                f"{file} lists images in the sheets {names}. Keep one of them, or name each for "
                "its split: train, val or test."
            )
        splits = columns.splits or [split] * len(table.rows)
        split_sheets.append((table, replace(columns, splits=splits)))
    return split_sheets


def _list_rows(
    table: Table,
    columns: ManifestColumns,
    default_split: str,
    root: Path,
    problems: list[str],
    is_format1: bool,
) -> list[_LocatedEntry]:
    indices = []
    for index, (path, label) in enumerate(zip(columns.paths, columns.labels, strict=True)):
        if not (path and label):
            absent = "label" if path else "path"
            problems.append(f"{table.format_location(index)} has no {absent} and is skipped.")
        elif columns.splits and not columns.splits[index]:
            raise InputError(
                f'{table.format_location(index)}: the split is "", although other rows have one. '
                "Use train, val or test."
            )
        else:
            indices.append(index)
    names = [columns.paths[index].replace("\\", "/") for index in indices]
    splits = [columns.splits[index] if columns.splits else default_split for index in indices]
    literal_files = [table.file.parent / name for name in names]
    files = literal_files if is_format1 else find_image_files(table.file, names, splits)
    rows = []
    for index, name, split, file, literal_file in zip(
        indices, names, splits, files, literal_files, strict=True
    ):
        if file != literal_file or root != table.file.parent:
            name = os.path.relpath(file, root)
        group = normalize_label(columns.groups[index])
        entry = ImageEntry(name, columns.labels[index], split or "train", file, group)
        rows.append((entry, table, index))
    return rows


def _validate_groups(rows: list[_LocatedEntry], subject_header: str | None) -> None:
    first_rows: dict[str, _LocatedEntry] = {}
    for entry, table, index in rows:
        first, first_table, first_index = first_rows.setdefault(entry.group, (entry, table, index))
        if entry.group and first.split != entry.split:
            alternative = subject_header and (
                f' If "{subject_header}" does not identify a subject, rename that column.'
            )
            raise InputError(
                f"{table.format_location(index)} puts the {subject_header or 'group'} "
                f'"{entry.group}" in {entry.split}, and {first_table.format_location(first_index)} '
                f"puts it in {first.split}. Keep a group in one split, or remove the split "
                f"column.{alternative or ''}"
            )


def _unify_labels(rows: list[_LocatedEntry]) -> list[ImageEntry]:
    """Give each class its spelling in the training split. One split may use only one spelling."""
    first_rows: dict[tuple[str, str], _LocatedEntry] = {}
    keys = {label: normalize_label(label) for label in {entry.label for entry, _, _ in rows}}
    for row in rows:
        entry, table, index = row
        first, first_table, first_index = first_rows.setdefault(
            (keys[entry.label], entry.split), row
        )
        if first.label != entry.label:
            raise InputError(
                f'{table.format_location(index)} has the label "{entry.label}", and '
                f'{first_table.format_location(first_index)} has "{first.label}". Spell one class '
                "one way, or give two classes names that differ more."
            )
    spellings: dict[str, str] = {}
    for (key, split), (entry, _, _) in first_rows.items():
        if split == "train" or key not in spellings:
            spellings[key] = entry.label
    return [entry.with_label(spellings[keys[entry.label]]) for entry, _, _ in rows]
