"""Uploading a run directory, in an order that leaves the remote run consistent at any moment."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lottery.storage import FileState, RemotePath, run_in_threads
from search.run_layout import (
    FRONT_CSV,
    JOURNAL_FILE,
    MANIFEST_FILE,
    PENDING_MANIFEST_FILE,
    STATUS_FILE,
    TICKETS_DIRECTORY,
)
from search.runs.location import has_manifest, is_append_only, list_top_level
from search.runs.ticket_files import DETAILS_DIRECTORY

_DEPENDENT_FILES = (JOURNAL_FILE, FRONT_CSV, STATUS_FILE)
"""The files that refer to tickets, in the order of their upload."""
_MANIFEST_FILES = (MANIFEST_FILE, PENDING_MANIFEST_FILE)
_TICKET_PREFIXES = (f"{TICKETS_DIRECTORY}/", f"{DETAILS_DIRECTORY}/")
_DELETABLE_PREFIXES = (*_TICKET_PREFIXES, "tensorboard/", PENDING_MANIFEST_FILE)


@dataclass(frozen=True)
class _Snapshot:
    files: dict[str, FileState]
    contents: dict[str, bytes]
    """The content of each dependent file."""


class RunUploader:
    """Copies the changes of a directory that a search is writing to `remote`."""

    def __init__(
        self, directory: Path, remote: RemotePath, verify_ownership: Callable[[], object]
    ) -> None:
        self._directory, self._remote = directory, remote
        self._verify_ownership = verify_ownership
        local_files = _list_files(directory)
        self._uploaded: dict[str, FileState | None] = {
            name: local_files[name] if _is_uploaded(name, local_files.get(name), state) else None
            for name, state in remote.list_files().items()
            if not name.startswith(".")
        }
        """For each remote file, the state of the local file when it was read, if known."""
        self._obsolete: set[str] = set()

    def upload_changes(self, *, is_final: bool = False) -> None:
        """Upload the tickets, then the journal that names them, and then delete dominated ones."""
        if not has_manifest(list_top_level(self._directory)):
            return
        self._verify_ownership()
        snapshot = self._upload_dependencies()
        self._verify_ownership()
        for name in _DEPENDENT_FILES:
            if name in snapshot.contents and self._uploaded.get(name) != snapshot.files[name]:
                (self._remote / name).write_bytes(snapshot.contents[name])
                self._uploaded[name] = snapshot.files[name]
        others = snapshot.files.keys() - _DEPENDENT_FILES
        self._upload_files(self._select_changed(snapshot.files, others))
        # A deletion waits for one more call, so that erasing the cache does not erase the run.
        absent = self._uploaded.keys() - snapshot.files.keys()
        obsolete = {name for name in absent if name.startswith(_DELETABLE_PREFIXES)}
        if has_manifest(snapshot.files):
            run_in_threads(self._delete_file, obsolete if is_final else obsolete & self._obsolete)
        self._obsolete = obsolete

    def _upload_dependencies(self) -> _Snapshot:
        """Return a snapshot whose manifest and tickets have been uploaded.

        Tickets that arrive meanwhile wait for the next call, or they could starve the journal. A
        new snapshot is taken only if the search deleted a file before it was read.
        """
        while True:
            snapshot = _take_snapshot(self._directory)
            tickets = [name for name in snapshot.files if name.startswith(_TICKET_PREFIXES)]
            for names in (_MANIFEST_FILES, tickets):
                self._upload_files(self._select_changed(snapshot.files, names))
                if self._select_changed(snapshot.files, names):
                    break
            else:
                return snapshot

    def _select_changed(
        self, files: dict[str, FileState], names: Iterable[str]
    ) -> dict[str, FileState]:
        return {n: files[n] for n in names if n in files and self._uploaded.get(n) != files[n]}

    def _upload_files(self, files: dict[str, FileState]) -> None:
        def upload_file(name: str) -> None:
            try:
                content = (self._directory / name).read_bytes()
            except FileNotFoundError:  # The search has just deleted it.
                return
            (self._remote / name).write_bytes(content)
            self._uploaded[name] = files[name]

        run_in_threads(upload_file, files)

    def _delete_file(self, name: str) -> None:
        (self._remote / name).delete_file()
        del self._uploaded[name]


def _take_snapshot(directory: Path) -> _Snapshot:
    """Return the dependent files' contents, and the files that existed with that journal."""
    while True:
        states, contents = {}, {}
        for name in reversed(_DEPENDENT_FILES):
            with suppress(FileNotFoundError):
                states[name] = _get_state(directory / name)
                contents[name] = (directory / name).read_bytes()
        # This listing is brief, so that it fits between two entries of a busy journal.
        tickets = _list_files(directory, TICKETS_DIRECTORY)
        journal = contents.get(JOURNAL_FILE)
        if journal is None or states[JOURNAL_FILE] == _get_state(directory / JOURNAL_FILE):
            break
    if journal:
        contents[JOURNAL_FILE] = journal[: journal.rfind(b"\n") + 1]
    others = {
        name: state
        for name, state in _list_files(directory).items()
        if not name.startswith(TICKETS_DIRECTORY)
    }
    return _Snapshot(others | tickets | states, contents)


def _list_files(directory: Path, subdirectory: str = "") -> dict[str, FileState]:
    """Return the files of a run by relative name, without locks and partial files."""
    files = {}
    for parent, _, names in (directory / subdirectory).walk():
        prefix = "".join(f"{part}/" for part in parent.relative_to(directory).parts)
        for name in names:
            if not (name.startswith(".") or ".lock" in name):
                with suppress(FileNotFoundError):
                    files[prefix + name] = _get_state(parent / name)
    return files


def _get_state(path: Path) -> FileState:
    status = path.stat()
    return FileState(status.st_size, status.st_mtime_ns)


def _is_uploaded(name: str, local: FileState | None, remote: FileState) -> bool:
    # A downloaded file has the remote timestamp. Tickets and events never change at one size.
    is_immutable = name.startswith(TICKETS_DIRECTORY) or is_append_only(name)
    return local == remote or bool(local and is_immutable and local.size == remote.size)
