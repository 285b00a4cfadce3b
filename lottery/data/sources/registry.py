"""The kinds of data source. Listing, error messages, help and spec parsing read this registry."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from lottery.data.entry import SourceContents
from lottery.data.sources.directory import list_directory
from lottery.data.sources.directory_tree import validate_link
from lottery.data.sources.manifest import list_manifest
from lottery.data.sources.named_datasets import NAMED_DATASETS, list_published_directory
from lottery.data.sources.remote import fetch_data
from lottery.data.sources.snapshot import SNAPSHOT_SUFFIX, list_snapshot
from lottery.data.sources.tables import CSV_SUFFIXES, WORKBOOK_SUFFIXES
from lottery.errors import InputError
from lottery.storage.files import expand_user
from lottery.storage.remote import is_uri, restore_uris

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")


@dataclass(frozen=True)
class DataSource:
    description: str | None
    """A noun phrase for help text and error messages, or None if users never create one."""
    accepts: Callable[[str], bool]
    """Whether a location, as the user gives it, is a source of this kind."""
    list_contents: Callable[[str, bool], SourceContents]
    """Lists a location. The flag selects the reading of runs and tickets of format 1."""


def _get_path(location: str) -> Path:
    return expand_user(location).absolute()


def _is_file_with_suffix(location: str, suffixes: tuple[str, ...]) -> bool:
    return location.lower().endswith(suffixes) and _get_path(location).is_file()


def _list_directory(location: str, is_format1: bool) -> SourceContents:
    published = list_published_directory(path := _get_path(location))
    return list_directory(path, is_format1) if published is None else SourceContents(published)


def _list_manifest(location: str, is_format1: bool) -> SourceContents:
    return list_manifest(_get_path(location), is_format1)


def _list_archive(location: str, is_format1: bool) -> SourceContents:
    from lottery.data.sources.archive import unpack_archive

    directory = str(unpack_archive(_get_path(location)))
    try:
        contents = _list_directory(directory, is_format1)
    except InputError as error:
        raise InputError(str(error).replace(directory, location)) from error
    problems = [problem.replace(directory, location) for problem in contents.problems]
    return replace(contents, problems=problems)


def _list_remote(uri: str, is_format1: bool) -> SourceContents:
    location = str(fetch_data(uri))
    if (source := find_data_source(location)) is None:
        raise InputError(f"{uri} is another kind of file. Give {describe_data_sources()}.")
    try:
        contents = source.list_contents(location, is_format1)
    except InputError as error:
        raise InputError(restore_uris(str(error))) from error
    return replace(contents, problems=list(map(restore_uris, contents.problems)))


DATA_SOURCES = {
    "directory": DataSource(
        "an image directory",
        lambda location: bool(location) and _get_path(location).is_dir(),
        _list_directory,
    ),
    "csv": DataSource(
        "a CSV manifest",
        lambda location: _is_file_with_suffix(location, CSV_SUFFIXES),
        _list_manifest,
    ),
    "workbook": DataSource(
        "a workbook (.xlsx, .xls, .ods)",
        lambda location: _is_file_with_suffix(location, WORKBOOK_SUFFIXES),
        _list_manifest,
    ),
    "archive": DataSource(
        "a zip or tar archive",
        lambda location: _is_file_with_suffix(location, ARCHIVE_SUFFIXES),
        _list_archive,
    ),
    "snapshot": DataSource(
        None,
        lambda location: _is_file_with_suffix(location, (SNAPSHOT_SUFFIX,)),
        lambda location, is_format1: list_snapshot(_get_path(location)),
    ),
    "remote": DataSource("an s3:// or gs:// URI of one of these", is_uri, _list_remote),
    "named": DataSource(
        f"a named set ({', '.join(NAMED_DATASETS)})",
        NAMED_DATASETS.__contains__,
        lambda name, is_format1: SourceContents(NAMED_DATASETS[name]()),
    ),
}
"""The first entry that accepts a location reads it, so a path takes precedence over a name."""


def find_data_source(location: str) -> DataSource | None:
    """Return the kind of source at `location`, or None. A dangling link raises `InputError`."""
    source = next((source for source in DATA_SOURCES.values() if source.accepts(location)), None)
    if source is None:
        for path in (_get_path(location), *_get_path(location).parents):
            validate_link(path)
    return source


def describe_data_sources() -> str:
    """Return the kinds of source as a phrase: "an image directory, ... or a named set"."""
    *others, last = filter(None, (source.description for source in DATA_SOURCES.values()))
    return f"{', '.join(others)} or {last}"
