"""Reading a run that may be in object storage, through a local copy in the cache."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import filelock

from lottery.errors import InputError
from lottery.storage import (
    FileState,
    RemotePath,
    delete_other_files,
    expand_user,
    is_uri,
    validate_path_length,
)
from search.run_layout import (
    FRONT_CSV,
    JOURNAL_FILE,
    MANIFEST_FILE,
    PENDING_MANIFEST_FILE,
    STATUS_FILE,
    TICKETS_DIRECTORY,
)

_MAX_RETRIES = 10
_INDEX_FILES = (MANIFEST_FILE, PENDING_MANIFEST_FILE, STATUS_FILE, FRONT_CSV, JOURNAL_FILE)
"""The files that `Run` reads. The journal is last, as it must not be older than the others."""

type RunLocation = Path | RemotePath


def parse_run_location(run: str | Path | RemotePath) -> RunLocation:
    if is_uri(run):
        return RemotePath.parse_uri(str(run))
    if run == "":
        raise InputError("The run's path is empty. Check for an unset shell variable.")
    validate_path_length(path := expand_user(str(run)))
    return path


def is_directory(location: str | Path) -> bool:
    """Return whether `location` may be a run: a local directory, or a URI that names no file."""
    if is_uri(location):
        return not RemotePath.parse_uri(str(location)).get_file_state()
    return Path(location).is_dir()


def fetch_run(run: str | Path | RemotePath) -> Path:
    """Return the directory of a local run, or a complete, up-to-date copy of a remote one."""
    location = parse_run_location(run)
    if isinstance(location, Path):
        return location
    download_run(location, location.local_copy)
    return location.local_copy


def fetch_run_files(location: RunLocation, *names: str) -> Path:
    """Return the directory of a local run, or a copy of a remote one with `names` up to date."""
    if isinstance(location, Path):
        return location
    for name in names:
        _update_copy(location, name, (location / name).get_file_state(), location.local_copy)
    return location.local_copy


def fetch_run_index(remote: RemotePath) -> set[str]:
    """Update the local copy of the files that list a run's points. Return its stored tickets."""
    files = download_run(remote, remote.local_copy, is_index_only=True)
    return {Path(name).stem for name in files if name.startswith(f"{TICKETS_DIRECTORY}/")}


def download_run(
    remote: RemotePath, directory: Path, *, is_index_only: bool = False
) -> dict[str, FileState]:
    """Copy a run whose tickets match its journal, even during a search. Return its files."""
    if not has_manifest(list_top_level(remote)):
        raise InputError(f"{remote} is not a run. Give the --out of a `lottery search`.")
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory / ".download.lock"):
        for _ in range(_MAX_RETRIES):
            with suppress(FileNotFoundError):  # The search has deleted a listed file.
                files = _download_files(remote, directory, is_index_only)
                # The search deletes a ticket only after it has extended the journal.
                before, after = files.get(JOURNAL_FILE), (remote / JOURNAL_FILE).get_file_state()
                if (before and before.size) == (after and after.size):
                    return files
        return _download_files(remote, directory, is_index_only)


def validate_run_destination(location: RunLocation) -> bool:
    """Return whether `location` is a run. Raise `InputError` if it holds anything else."""
    if has_manifest(names := list_top_level(location)):
        return True
    if isinstance(location, Path):
        is_file = location.exists() and not location.is_dir()
    else:
        is_file, names = location.get_file_state() is not None, names or list(location.list_files())
    if is_file or not all(name.startswith(".") for name in names):
        raise InputError(
            f"{location} exists and is not a run. Give --out a new or empty directory."
        )
    return False


def create_unwritable_error(location: RunLocation, cause: OSError) -> InputError:
    return InputError(
        f"--out {location} is not writable. Check that the bucket exists, and this machine's "
        f"credentials. {cause}"
    )


def list_top_level(location: RunLocation) -> list[str]:
    if isinstance(location, Path):
        return [path.name for path in location.iterdir()] if location.is_dir() else []
    return list(location.list_files(recursive=False))


def is_append_only(name: str) -> bool:
    return "/events.out.tfevents." in name


def has_manifest(names: Collection[str]) -> bool:
    return MANIFEST_FILE in names or PENDING_MANIFEST_FILE in names


def _update_copy(remote: RemotePath, name: str, state: FileState | None, directory: Path) -> None:
    if state:
        remote.download_files({name: state}, directory)
    else:
        (directory / name).unlink(missing_ok=True)


def _download_files(
    remote: RemotePath, directory: Path, is_index_only: bool
) -> dict[str, FileState]:
    files = remote.list_files(recursive=False)
    for name in _INDEX_FILES:
        _update_copy(remote, name, files.get(name), directory)
    if is_index_only:
        tickets = (remote / TICKETS_DIRECTORY).list_files()
        delete_other_files(directory / TICKETS_DIRECTORY, tickets)
        return files | {f"{TICKETS_DIRECTORY}/{name}": state for name, state in tickets.items()}
    others = {
        name: state
        for name, state in remote.list_files().items()
        if not name.startswith(".") and name not in _INDEX_FILES
    }
    # TensorBoard keeps an event file open, and would not notice its replacement.
    events = {name: state for name, state in others.items() if is_append_only(name)}
    remote.download_files(events, directory, append=True)
    remote.download_files({name: others[name] for name in others.keys() - events}, directory)
    files = {name: files[name] for name in _INDEX_FILES if name in files} | others
    delete_other_files(directory, files)
    return files
