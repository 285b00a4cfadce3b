"""The file lock that gives one driver at a time write access to a run directory."""

import fcntl
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from lottery.errors import InputError
from search.run_layout import STOP_FILE
from search.runs.location import has_manifest, list_top_level, validate_run_destination

LOCK_FILE = ".lock"
stop_request = threading.Event()
"""Set once this process has received the request of `lottery stop`."""
_ACQUIRE_SECONDS = 0.5
"""`is_locked` holds the lock for an instant."""
_STOP_POLL_SECONDS = 0.5


@contextmanager
def lock_run(run_directory: Path) -> Iterator[None]:
    """Lock an existing or a new run directory, and send SIGTERM when `lottery stop` asks.

    A directory that was created here is removed again if no manifest was written to it.
    """
    is_new = not run_directory.exists()
    validate_run_destination(run_directory)
    run_directory.mkdir(parents=True, exist_ok=True)
    with hold_lock(run_directory, run_directory):
        try:
            with _watch_stop_file(run_directory / STOP_FILE):
                yield
        finally:
            if is_new and not has_manifest(list_top_level(run_directory)):
                (run_directory / LOCK_FILE).unlink(missing_ok=True)
                with suppress(OSError):
                    run_directory.rmdir()


@contextmanager
def hold_lock(directory: Path, run: object) -> Iterator[None]:
    """Lock `directory` for a search of `run`. The system releases the lock if its owner dies."""
    lock = filelock.FileLock(directory / LOCK_FILE, timeout=_ACQUIRE_SECONDS)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(
            f"Another search is running in {run}. Wait for it, or run `lottery stop`."
        ) from error
    try:
        yield
    finally:
        lock.release()


def is_locked(run_directory: Path) -> bool:
    """Return whether a driver holds the lock. This needs no write permission."""
    try:
        with (run_directory / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError, NotADirectoryError:
        pass
    return False


@contextmanager
def _watch_stop_file(path: Path) -> Iterator[None]:
    """A file, unlike a process ID, also reaches a driver on another node or in a container."""
    has_ended = threading.Event()

    def wait_for_request() -> None:
        while not has_ended.wait(_STOP_POLL_SECONDS):
            if path.exists():
                stop_request.set()
                os.kill(os.getpid(), signal.SIGTERM)
                return

    path.unlink(missing_ok=True)
    threading.Thread(target=wait_for_request, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        path.unlink(missing_ok=True)
