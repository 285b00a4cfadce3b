"""The state of a run and its driver, as any process that can read the run sees it."""

import time
from contextlib import suppress
from pathlib import Path

from search.errors import SearchFailed
from search.run_layout import STOP_FILE
from search.runs.lease import find_live_lease, request_remote_stop
from search.runs.location import RunLocation
from search.runs.run_lock import is_locked
from search.runs.status import RunStatus, read_stored_status

_STOP_TIMEOUT_SECONDS = 120
_POLL_SECONDS = 0.5


def has_live_driver(location: RunLocation) -> bool:
    return is_locked(location) if isinstance(location, Path) else bool(find_live_lease(location))


def read_current_status(location: RunLocation) -> RunStatus:
    """Return the status, with the state `running` if a driver is alive, or else `dead`."""
    was_alive = has_live_driver(location)
    status = read_stored_status(location)
    # The second test detects a driver that started after the first.
    if was_alive or (status.state == "running" and has_live_driver(location)):
        return status.model_copy(update={"state": "running", "error": None})
    state = "dead" if status.state == "running" else status.state
    return status.model_copy(update={"state": state, "workers": 0, "busy_workers": 0})


def stop_driver(location: RunLocation) -> None:
    """Ask the run's driver to stop, and wait until it has exited."""
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    while has_live_driver(location):
        if time.monotonic() > deadline:
            raise SearchFailed(
                f"The search in {location} is still running {_STOP_TIMEOUT_SECONDS} s after the "
                "request to stop. End its process, or its Ray job."
            )
        if isinstance(location, Path):
            with suppress(FileNotFoundError):  # A new run's driver removes its empty directory.
                (location / STOP_FILE).touch()
        else:
            request_remote_stop(location)
        time.sleep(_POLL_SECONDS if isinstance(location, Path) else 3 * _POLL_SECONDS)
    if isinstance(location, Path):
        (location / STOP_FILE).unlink(missing_ok=True)
