"""The copies of a submitted search's data, weights and spec, which are stored in its run."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from lottery.errors import InputError
from lottery.storage import StorageError, run_in_threads, write_atomically
from search.formatting import pluralize
from search.runs.location import RunLocation, create_unwritable_error
from search.runs.state import has_live_driver

INPUTS_DIRECTORY = ".inputs"


class RunInputs:
    """Stores sets of files under a hash of their content, so that none is ever overwritten."""

    def __init__(self, run: RunLocation, print_message: Callable[[str], None]) -> None:
        self._run, self._print_message = run, print_message
        self._is_new = isinstance(run, Path) and not run.exists()
        self._added: list[RunLocation] = []

    def add_files(self, files: Mapping[str, Path | bytes]) -> RunLocation:
        """Store those of `files` that the run lacks, and return the directory that holds them."""
        directory = self._run / INPUTS_DIRECTORY / _hash_files(files)
        if isinstance(directory, Path):
            missing = [name for name in files if not (directory / name).exists()]
        else:
            missing = sorted(files.keys() - directory.list_files().keys())
        if len(missing) > 1:
            self._print_message(f"Copying {pluralize(len(missing), 'file')} to {self._run}")

        def write_file(name: str) -> None:
            content = source.read_bytes() if isinstance(source := files[name], Path) else source
            if isinstance(destination := directory / name, Path):
                destination.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(destination, content, durable=False)
            else:
                destination.write_bytes(content)
            self._added.append(destination)

        try:
            run_in_threads(write_file, missing)
        except StorageError as error:
            raise create_unwritable_error(self._run, error) from error
        return directory

    def delete_added_files(self) -> None:
        """Undo every call of `add_files`, after the submission was refused."""
        if has_live_driver(self._run):  # A simultaneous submission may use the same files.
            return
        added = {str(path): path for path in self._added}
        run_in_threads(lambda name: _delete_file(added[name]), added)
        if isinstance(self._run, Path):
            walk = (self._run / INPUTS_DIRECTORY).walk(top_down=False)
            for directory in [*(parent for parent, _, _ in walk), *[self._run] * self._is_new]:
                with suppress(OSError):
                    directory.rmdir()


def _delete_file(path: RunLocation) -> None:
    if isinstance(path, Path):
        path.unlink(missing_ok=True)
    else:
        path.delete_file()


def _hash_files(files: Mapping[str, Path | bytes]) -> str:
    digest = hashlib.sha256()
    for name, source in sorted(files.items()):
        if os.fsencode(name).decode(errors="replace") != name:
            raise InputError(f"The file name {name!a} is not UTF-8. Rename the file.")
        if isinstance(source, Path):
            with source.open("rb") as file:
                content_digest = hashlib.file_digest(file, "sha256")
        else:
            content_digest = hashlib.sha256(source)
        digest.update(name.encode() + b"\0" + content_digest.digest())
    return digest.hexdigest()[:16]
