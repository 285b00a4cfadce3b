"""Passing a torch `Dataset`, tensors or decoded data to the process that searches."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lottery.data import Dataset, Listing, write_snapshot
from lottery.errors import InputError
from lottery.storage import RemotePath
from search.runs.inputs import RunInputs
from search.runs.location import RunLocation, parse_run_location, validate_run_destination
from search.runs.manifest import read_manifest

DATA_DIRECTORY = ".data"
"""Where a run keeps its snapshot. A directory with only hidden entries can still become a run."""


@contextmanager
def store_data_object(data: object, run_directory: str | Path) -> Iterator[RunLocation]:
    """Yield the path of a snapshot of `data`, which stays only if the run then refers to it."""
    from lottery.data import list_objects  # It imports torch.

    listing = list_objects(data)
    validate_run_destination(run_path := parse_run_location(run_directory))
    if not isinstance(run_path, Path):
        with _upload_snapshot(listing, run_path) as uri:
            yield uri
        return
    directory, is_new_run = run_path.resolve() / DATA_DIRECTORY, not run_path.exists()
    earlier_paths = set(directory.glob("*"))
    path = write_snapshot(listing.entries, listing.classes, directory)
    try:
        yield path
    finally:
        if path not in earlier_paths and _read_data_path(run_path) != path:
            path.unlink(missing_ok=True)
            with suppress(OSError):
                directory.rmdir()
                if is_new_run:
                    run_path.rmdir()


@contextmanager
def _upload_snapshot(listing: Listing, run: RemotePath) -> Iterator[RunLocation]:
    inputs = RunInputs(run, lambda message: None)
    with tempfile.TemporaryDirectory() as directory:
        path = write_snapshot(listing.entries, listing.classes, Path(directory))
        uri = inputs.add_files({path.name: path}) / path.name
    try:
        yield uri
    except InputError:
        inputs.delete_added_files()
        raise


def get_size_assignments(data: object) -> list[str]:
    """Return the `--set` argument for the `size` that decoded data was given, if it was."""
    if not isinstance(data, Dataset):
        return []
    is_default = data.provenance and data.provenance.listing.default_size == data.size
    return [] if is_default else [f"target.size={json.dumps(data.size)}"]


def _read_data_path(run_directory: Path) -> Path | None:
    with suppress(InputError):
        return Path(read_manifest(run_directory).spec["target"]["data"])
    return None
