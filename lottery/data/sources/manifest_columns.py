"""Identifies a manifest's columns, and derives each row's path, label, split and group."""

import json
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lottery.data.entry import normalize_label, parse_split_name, split_words
from lottery.data.sources.tables import HeaderPredicate, Table
from lottery.errors import InputError

ONE_HOT_FILE_NAME = "_classes.csv"
"""Roboflow's table of one split: a file name, and then a column for each class."""
COLUMN_ALIASES = {
    "path": ("filepath", "imagepath", "file", "filename", "imagefile", "imagename", "image", "img"),
    "label": ("class", "classname", "category", "target"),
    "split": ("set", "subset", "partition"),
    "group": ("groupid",),
}
"""Alternative headers of each column, in lower case without spaces or punctuation."""
_FALLBACK_ALIASES = {
    "path": (
        *("imagefilename", "imgpath", "imgname", "fname", "photo", "imageurl"),
        *("imageid", "imgid", "fileid", "idcode", "name", "id"),
    ),
    "label": ("choice", "labelname", "classid", "labelid", "diagnosis", "dx", "breed", "species"),
}
"""Headers that count only if no header of `COLUMN_ALIASES` is present, by priority."""
_SPLIT_HEADER_WORDS = {"split", "usage", "use", "phase", "stage", "fold", "dataset", "set", "role"}
_FLAG_HEADER_WORDS = {"is", "in", "for", "use", "set", "split", "flag", "image", "img", "data"}
_HOLDOUT = re.compile(r"h[oe]ld[\W_]?out([\W_]?set)?", re.IGNORECASE)
_BOOLEANS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n"), False),
}
_SUBJECT_HEADER = re.compile(
    r"(id)?(patient|subject|participant|person|individual|donor|leaf|plant|specimen|lesion|animal"
    r"|scene|video|clip|session|slide)s?(id|uu?id|no|nr|num|number|name|code|key|index|idx)?"
    r"|(case|study|series|exam|scan|sequence|seq|track|user|writer|tree|wafer|eye|mouse)"
    r"(instance)?(id|uu?id|no|nr|num|number)"
)
_BOX_HEADERS = {"xmin", "bbox", "x1", "xcenter", "bboxx"}


@dataclass(frozen=True)
class ManifestColumns:
    """The values of a table's rows. `splits` is None if the table assigns no splits."""

    paths: list[str]
    labels: list[str]
    splits: list[str] | None
    groups: list[str]
    subject_header: str | None = None
    """The header of the column that supplies `groups`, unless that column is called group."""


def create_header_predicates(file: Path) -> list[HeaderPredicate]:
    """Return tests for a header row, from the most specific to the least."""
    if file.name == ONE_HOT_FILE_NAME:
        return [lambda cells: len(cells) > 1 and _normalize_header(cells[0]) == "filename"]
    return [
        lambda cells: {"path", "label"} <= _find_named_columns(cells, file).keys(),
        lambda cells: {"path", "label"} <= _find_columns(cells, file).keys(),
        lambda cells: len(cells) > 2 and "path" in _find_columns(cells, file),
    ]


def parse_columns(table: Table) -> ManifestColumns | None:
    """Return the table's values, or None if it has neither a label column nor one-hot columns."""
    no_groups = [""] * len(table.rows)
    if table.file.name == ONE_HOT_FILE_NAME:
        labels = _parse_one_hot_labels(table, range(1, len(table.header)))
        return ManifestColumns(table.get_column(0), labels, None, no_groups)
    indices = _find_columns(table.header, table.file)
    _validate_single_line_cells(table, indices.values())
    unused = [index for index in range(len(table.header)) if index not in indices.values()]
    if "label" in indices:
        cells = enumerate(table.get_column(indices["label"]))
        labels = [_parse_label(cell, table, row_index) for row_index, cell in cells]
    else:
        class_indices = [index for index in unused if _is_one_hot_column(table, index)]
        if len(class_indices) < 2:
            return None
        labels = _parse_one_hot_labels(table, class_indices)
        unused = [index for index in unused if index not in class_indices]
    paths = table.get_column(indices["path"])
    _reject_bounding_boxes(table, paths, labels)
    splits = _find_splits(table, indices.get("split"), unused)
    if "group" in indices and any(groups := table.get_column(indices["group"])):
        return ManifestColumns(paths, labels, splits, groups)
    return ManifestColumns(paths, labels, splits, *_find_subjects(table, unused))


def parse_format1_columns(table: Table) -> ManifestColumns | None:
    """Return the table's values as runs and tickets of format 1 read them."""
    indices = _find_named_columns(table.header, table.file)
    if not {"path", "label"} <= indices.keys():
        return parse_columns(table)
    for index in sorted(set(range(len(table.header))) - set(indices.values())):
        if all(row[index].isalpha() and parse_split_name(row[index]) for row in table.rows):
            indices.setdefault("split", index)
    columns = {name: table.get_column(index) for name, index in indices.items()}
    splits = [parse_split_name(cell) or "" for cell in columns.get("split", ())]
    groups = columns.get("group", [""] * len(table.rows))
    return ManifestColumns(
        columns["path"], columns["label"], splits if any(splits) else None, groups
    )


def _normalize_header(header: str) -> str:
    return re.sub(r"[\W_]", "", header.lower())


def _find_named_columns(header: list[str], file: Path) -> dict[str, int]:
    keys = [_normalize_header(cell) for cell in header]
    indices: dict[str, int] = {}
    for name, aliases in COLUMN_ALIASES.items():
        plurals = (f"{alias}s" for alias in (name, *aliases))
        accepted = [name] if name in keys else [*aliases, *plurals]
        matches = [index for index, key in enumerate(keys) if key in accepted]
        if len(matches) > 1:
            raise _create_ambiguity_error(file, header[matches[0]], header[matches[1]], name)
        if matches:
            indices[name] = matches[0]
    return indices


def _find_columns(header: list[str], file: Path) -> dict[str, int]:
    keys, indices = list(map(_normalize_header, header)), _find_named_columns(header, file)
    for name, aliases in _FALLBACK_ALIASES.items():
        matches = [keys.index(alias) for alias in aliases if alias in keys]
        if matches and name not in indices:
            if name == "label" and len(matches) > 1:
                raise _create_ambiguity_error(file, header[matches[0]], header[matches[1]], name)
            indices[name] = matches[0]
    return indices


def _create_ambiguity_error(file: Path, first: str, second: str, name: str) -> InputError:
    return InputError(
        f'{file}: the columns "{first}" and "{second}" could both be the {name}. Call just one of '
        f'them "{name}".'
    )


def _validate_single_line_cells(table: Table, column_indices: Collection[int]) -> None:
    for row_index, row in enumerate(table.rows):
        if any("\n" in row[index] for index in column_indices):
            raise InputError(
                f"{table.format_location(row_index)}: a cell contains a line break. Remove it, "
                "and close every quote."
            )


def _parse_label(cell: str, table: Table, row_index: int) -> str:
    """Return the label in a cell, which is JSON if Label Studio has several values for it."""
    value = None
    if cell.startswith(("{", "[{")):
        with suppress(ValueError, RecursionError):
            value = json.loads(cell)
    match value:
        case {"choices": [choice]}:
            return str(choice)
        case {"choices": [first, second, *_]}:
            raise _create_multi_label_error(table, row_index, first, second)
        case [dict(), *_]:
            raise create_detection_error(table.format_location(row_index), "its label is a region")
    return cell


def _parse_boolean(cell: str) -> bool | None:
    return _BOOLEANS.get(normalize_label(cell))


def _is_one_hot_column(table: Table, index: int) -> bool:
    header, cells = table.header[index], table.get_column(index)
    is_flag = split_words(header)[:1] == ["is"] and _parse_flag_header(header)
    return bool(header) and not is_flag and _is_mostly_boolean(cells)


def _is_mostly_boolean(cells: list[str]) -> bool:
    return 2 * sum(_parse_boolean(cell) is not None for cell in cells) > sum(map(bool, cells))


def _parse_one_hot_labels(table: Table, class_indices: Collection[int]) -> list[str]:
    labels = []
    for row_index, row in enumerate(table.rows):
        names = []
        for index in class_indices:
            if (is_set := _parse_boolean(row[index] or "0")) is None:
                raise _create_flag_error(table, row_index, index)
            if is_set and table.header[index] != "Unlabeled":
                names.append(table.header[index])
        if len(names) > 1:
            raise _create_multi_label_error(table, row_index, *names[:2])
        labels.append(names[0] if names else "")
    return labels


def _create_flag_error(table: Table, row_index: int, index: int) -> InputError:
    return InputError(
        f'{table.format_location(row_index)}: the column "{table.header[index]}" has '
        f'"{table.rows[row_index][index]}". Use 1 or 0, or true or false.'
    )


def _create_multi_label_error(table: Table, row_index: int, first: str, second: str) -> InputError:
    return InputError(
        f'{table.format_location(row_index)} has the labels "{first}" and "{second}". This is '
        "multi-label data, and a classifier needs one class per image. Keep one label in each row."
    )


def create_detection_error(location: object, evidence: str) -> InputError:
    return InputError(
        f"{location} is object detection or segmentation data: {evidence}. A classifier needs one "
        "class per image. Export the data for classification, or crop each object into a "
        "directory for its class."
    )


def _reject_bounding_boxes(table: Table, paths: list[str], labels: list[str]) -> None:
    boxes = [header for header in table.header if _normalize_header(header) in _BOX_HEADERS]
    if boxes and len(set(zip(paths, labels, strict=True))) > len(set(paths)):
        evidence = f'it has the column "{boxes[0]}", and images with several labels'
        raise create_detection_error(table.file, evidence)


def _parse_split_cell(cell: str) -> str | None:
    cell = unicodedata.normalize("NFKC", cell)  # East Asian input methods type full-width letters.
    return "test" if _HOLDOUT.fullmatch(cell) else parse_split_name(cell)


def _find_splits(table: Table, named_index: int | None, unused: list[int]) -> list[str] | None:
    """Return each row's split from a column of split names or from flags, such as is_valid."""
    if named_index is not None and any(table.get_column(named_index)):
        return _parse_split_column(table, named_index)
    candidates = {
        table.header[index]: _parse_split_column(table, index)
        for index in unused
        if _is_split_column(table, index)
    }
    if not candidates:
        return _parse_flag_columns(table, unused)
    (first_header, splits), *others = candidates.items()
    for header, other_splits in others:
        if other_splits != splits:
            raise _create_ambiguity_error(table.file, first_header, header, "split")
    return splits


def _is_split_column(table: Table, index: int) -> bool:
    cells = [cell for cell in table.get_column(index) if cell]
    # Paths and sentences may contain the name of a split too.
    names = {
        cell: split
        for cell in set(cells)
        if re.fullmatch(r"[^\W\d_]+([ _-][^\W\d_]+)?", cell) and (split := _parse_split_cell(cell))
    }
    name_count = sum(cell in names for cell in cells)
    if _SPLIT_HEADER_WORDS.intersection(split_words(table.header[index])):
        return 2 * name_count > len(cells) or len(set(names.values())) > 1
    return 2 * name_count > (len(cells) if len(set(names.values())) > 1 else len(table.rows))


def _parse_split_column(table: Table, index: int) -> list[str]:
    """Return each row's split, or an empty string where the cell names none."""
    cells = table.get_column(index)
    splits = {cell: _parse_split_cell(cell) or "" for cell in set(cells)}
    for row_index, cell in enumerate(cells):
        if cell and not splits[cell]:
            raise InputError(
                f'{table.format_location(row_index)}: the split is "{cell}" in the column '
                f'"{table.header[index]}". Use train, val or test.'
            )
    return [splits[cell] for cell in cells]


def _parse_flag_header(header: str) -> str | None:
    """Return the split that a header such as "is_valid" marks, or None."""
    words = [word for word in split_words(header) if word not in _FLAG_HEADER_WORDS]
    return _parse_split_cell("".join(words))


def _parse_flag_columns(table: Table, unused: list[int]) -> list[str] | None:
    flags: dict[str, list[bool]] = {}
    for index in unused:
        split = _parse_flag_header(table.header[index])
        if not split or not _is_mostly_boolean(cells := table.get_column(index)):
            continue
        values = list(map(_parse_boolean, cells))
        is_empty_false = False not in values
        for row_index, value in enumerate(values):
            if value is None and (cells[row_index] or not is_empty_false):
                raise _create_flag_error(table, row_index, index)
        true_count = values.count(True)
        if split == "val" and len(values) > true_count > len(values) / 2:
            raise InputError(
                f'{table.file}: the column "{table.header[index]}" is true in {true_count} of '
                f"{len(values)} rows, so it may mark either validation images or usable ones. "
                'Replace it with a column "split" of train, val and test, or remove it.'
            )
        if 0 < true_count < len(values):
            flags[split] = list(map(bool, values))
    if not flags:
        return None
    remainder = next((split for split in ("train", "test", "val") if split not in flags), "")
    splits = []
    for row_index in range(len(table.rows)):
        names = [split for split, is_set in flags.items() if is_set[row_index]]
        if len(names) > 1:
            raise InputError(
                f"{table.format_location(row_index)} is marked as both {names[0]} and {names[1]}. "
                "Keep an image in one split."
            )
        splits.append(names[0] if names else remainder)
    return splits


def _is_subject_header(header: str) -> bool:
    words = split_words(header)
    # An identifier may have a qualifier, as in anonymized_patient_id.
    starts = range(max(1, len(words) - 1))
    return any(_SUBJECT_HEADER.fullmatch("".join(words[start:])) for start in starts)


def _find_subjects(table: Table, unused: list[int]) -> tuple[list[str], str | None]:
    """Return each row's subject, and the header of the column that contains all other subjects."""
    columns = {
        table.header[index]: list(map(normalize_label, cells))
        for index in unused
        if _is_subject_header(table.header[index]) and any(cells := table.get_column(index))
    }
    if not columns:
        return [""] * len(table.rows), None
    outer_header, *inner_headers = sorted(columns, key=lambda header: len(set(columns[header])))
    groups = columns[outer_header]
    for header in inner_headers:
        pairs = list(zip(columns[header], groups, strict=True))
        outer_by_inner = {inner: outer for inner, outer in pairs if inner and outer}
        if any(inner and outer and outer_by_inner[inner] != outer for inner, outer in pairs):
            raise _create_ambiguity_error(table.file, outer_header, header, "group")
        groups = [
            outer or outer_by_inner.get(inner, inner and f"{header} {inner}")
            for inner, outer in pairs
        ]
    return groups, outer_header
