"""The lease that gives one driver at a time write access to a run in object storage.

`pyarrow.fs` has no conditional write, but S3 and GCS list every completed write at once. So each
driver writes an object of its own, with the next generation number, and then lists the others: of
two that race, at least one sees the other and withdraws. The highest generation owns the run.
"""

import random
import re
import secrets
import time
from collections.abc import Callable, Mapping
from functools import cache

from lottery.errors import InputError
from lottery.storage import FileState, RemotePath
from search.errors import SearchFailed

RENEWAL_SECONDS = 3.0
EXPIRY_SECONDS = 20.0

_MAX_CLOCK_SKEW_SECONDS = 900
"""S3 rejects the requests of a client whose clock differs by more."""
_DIRECTORY = ".leases"
_NAME = re.compile(r"(\d{8})-[0-9a-f]{16}")
_CLOCK_FILE = "clock"
_STOP_SUFFIX = ".stop"


class LeaseLost(SearchFailed):
    """Another driver has resumed the run."""


class Lease:
    """An object that its driver rewrites periodically, and empties on release."""

    def __init__(self, run: RemotePath, generation: int) -> None:
        self._run, self._directory, self._generation = run, run / _DIRECTORY, generation
        self.name = f"{generation:08}-{secrets.token_hex(8)}"
        self.predecessor: str | None = None
        """The name of the lease of the driver that last had write access."""

    @classmethod
    def acquire(
        cls, run: RemotePath, abandoned: str | None, print_message: Callable[[str], None]
    ) -> Lease:
        """Take the lease, or raise `InputError` if its holder is alive.

        `abandoned` names a lease whose driver is known to have exited.
        """
        while True:
            files = (run / _DIRECTORY).list_files()
            latest = _find_latest(files)
            if (
                latest
                and latest != abandoned
                and files[latest].size
                and not _wait_for_expiry(run, latest, files[latest], print_message)
            ):
                continue  # Its driver has withdrawn, as after a conflict in its generation.
            lease = cls(run, _get_generation(latest) + 1 if latest else 1)
            lease.renew()
            if not lease._has_conflict(files := lease._directory.list_files()):
                break
            lease.delete()
            time.sleep(random.random())
        lease.predecessor = latest
        for name in files.keys() - {lease.name}:
            if not name.startswith(lease.name):
                (lease._directory / name).delete_file()
        return lease

    def renew(self) -> None:
        (self._directory / self.name).write_bytes(b"held")

    def release(self) -> None:
        (self._directory / self.name).write_bytes(b"")

    def delete(self) -> None:
        (self._directory / self.name).delete_file()

    def verify_ownership(self) -> bool:
        """Raise `LeaseLost` after a takeover. Return whether `lottery stop` has been run."""
        files = self._directory.list_files()
        if _get_generation(_find_latest(files) or self.name) > self._generation:
            raise LeaseLost(f"Another search resumed {self._run} while this one was disconnected.")
        return self.name + _STOP_SUFFIX in files

    def _has_conflict(self, files: Mapping[str, FileState]) -> bool:
        others = filter(_NAME.fullmatch, files.keys() - {self.name})
        return any(_get_generation(name) >= self._generation for name in others)


def find_live_lease(run: RemotePath) -> str | None:
    """Return the name of the lease that a driver holds and has recently renewed."""
    files = (run / _DIRECTORY).list_files()
    if not ((latest := _find_latest(files)) and files[latest].size):
        return None
    age_seconds = time.time() - files[latest].modified_ns / 1e9
    if age_seconds < EXPIRY_SECONDS:
        return latest
    # This machine's clock may be fast, and a reader may lack the permission to sample the server's.
    may_be_live = age_seconds < EXPIRY_SECONDS + _MAX_CLOCK_SKEW_SECONDS
    return latest if may_be_live and _detect_renewal(run, latest, files[latest]) else None


def request_remote_stop(run: RemotePath) -> None:
    if name := find_live_lease(run):
        (run / _DIRECTORY / f"{name}{_STOP_SUFFIX}").write_bytes(b"stop")


def _find_latest(files: Mapping[str, FileState]) -> str | None:
    return max(filter(_NAME.fullmatch, files), default=None)


def _get_generation(name: str) -> int:
    return int(name.partition("-")[0])


def _wait_for_expiry(
    run: RemotePath, name: str, state: FileState, print_message: Callable[[str], None]
) -> bool:
    """Return True once the lease expires or is released, and False if it is deleted.

    Raise `InputError` if it is renewed.
    """
    # The age is measured on the server's clock, from which this machine's may differ.
    directory = run / _DIRECTORY
    (directory / _CLOCK_FILE).write_bytes(b"clock")
    now = directory.list_files().get(_CLOCK_FILE, state)
    wait_seconds = EXPIRY_SECONDS - (now.modified_ns - state.modified_ns) / 1e9
    if wait_seconds > 0:
        print_message(f"Waiting up to {wait_seconds:.0f} s to see if the last search is alive.")
    current = _wait_for_change(run, name, state, wait_seconds)
    if _is_renewal(state, current):
        raise InputError(f"Another search is running in {run}. Wait for it, or run `lottery stop`.")
    return current is not None


@cache  # One command may test the same lease several times.
def _detect_renewal(run: RemotePath, name: str, state: FileState) -> bool:
    return _is_renewal(state, _wait_for_change(run, name, state, 2 * RENEWAL_SECONDS))


def _is_renewal(previous: FileState, current: FileState | None) -> bool:
    return bool(current and current.size and current != previous)


def _wait_for_change(
    run: RemotePath, name: str, state: FileState, timeout: float
) -> FileState | None:
    """Return the state of the lease `name` once it differs from `state`, or after `timeout`."""
    deadline = time.monotonic() + timeout
    while True:
        current = (run / _DIRECTORY).list_files().get(name)
        if current != state or time.monotonic() > deadline:
            return current
        time.sleep(RENEWAL_SECONDS / 4)
