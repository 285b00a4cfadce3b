"""The run's status file, with the time and the training work summed over all invocations."""

import os
import time
from pathlib import Path
from traceback import format_exception

from pydantic import BaseModel, ValidationError

from lottery.errors import InputError
from lottery.storage import write_atomically
from search.errors import SearchFailed
from search.run_layout import JOB_ID_VARIABLE, STATUS_FILE
from search.runs.location import RunLocation


class RunStatus(BaseModel):
    """The content of `status.json`."""

    state: str = "running"
    trials: int = 0
    """The number of trials that have ended."""
    seconds: float
    images: int = 0
    training_seconds: float = 0
    workers: int = 0
    busy_workers: int = 0
    error: str | None = None
    """Why the search failed."""
    job: str | None = None
    """The ID of a detached search, which is also that of its Ray job."""


class RunClock:
    """Counts the seconds that a run has used, over all invocations."""

    def __init__(self, run_directory: Path, start_time: float) -> None:
        """`start_time` is the value of `time.monotonic` when this invocation started."""
        self.previous_seconds = read_stored_status(run_directory).seconds
        self._start_time = start_time

    @property
    def elapsed_seconds(self) -> float:
        return self.previous_seconds + time.monotonic() - self._start_time


def read_stored_status(location: RunLocation) -> RunStatus:
    """Return the content of the status file, or zeros without one. A killed run is `running`."""
    path = location / STATUS_FILE
    try:
        return RunStatus.model_validate_json(path.read_bytes())
    except FileNotFoundError, NotADirectoryError:
        return RunStatus(seconds=0)
    except ValidationError as error:
        raise InputError(f"{path} is damaged. Delete it to count time from zero.") from error


def describe_error(error: Exception) -> str:
    """Return the text for `RunStatus.error`. A detached search has no other place for it."""
    is_expected = isinstance(error, InputError | SearchFailed | OSError)
    text = str(error) if is_expected else "".join(format_exception(error))
    return text.encode(errors="backslashreplace").decode()  # A file name may not be UTF-8.


def write_status(run_directory: Path, status: RunStatus) -> None:
    status = status.model_copy(update={"job": os.environ.get(JOB_ID_VARIABLE)})
    write_atomically(run_directory / STATUS_FILE, status.model_dump_json().encode())
