"""Starting a search in another process: on this machine for `--detach`, or as a Ray job."""

import os
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import tomli_w
import typer

from lottery.data import collect_data_files, list_data
from lottery.errors import InputError
from lottery.storage import is_uri
from lottery.user_code import write_user_code
from search.cli.output import print_message
from search.cluster.jobs import RayJob
from search.errors import SearchFailed
from search.formatting import get_program_name
from search.run_layout import JOB_ID_VARIABLE, SPEC_FILE
from search.runs.inputs import RunInputs
from search.runs.location import RunLocation, validate_run_destination
from search.runs.start_ticket import fetch_start_ticket
from search.runs.status import read_stored_status
from search.spec.parsing import iter_path_entries
from search.spec.schema import Spec
from search.spec.user_code import CODE_VARIABLE

_POLL_SECONDS = 0.5
_USER_CODE_FILE = "user_code.pickle"


class _Process(Protocol):
    def read_new_output(self) -> str: ...

    def get_exit_status(self) -> int | None: ...

    def terminate(self) -> None: ...


class _DetachedProcess:
    """A `lottery` command in a session of its own, so that it outlives the terminal."""

    def __init__(self, arguments: Sequence[str], job_id: str) -> None:
        with tempfile.NamedTemporaryFile("ab") as file:
            self._output = Path(file.name).open(encoding="utf-8", errors="replace")  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "search", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=os.environ | {JOB_ID_VARIABLE: job_id, "PYTHONIOENCODING": "utf-8"},
                start_new_session=True,
            )

    def read_new_output(self) -> str:
        return self._output.read()

    def get_exit_status(self) -> int | None:
        return self._process.poll()

    def terminate(self) -> None:
        self._process.terminate()
        self._process.wait()


def detach_search(arguments: Sequence[str], location: RunLocation) -> None:
    """Start `lottery` with `arguments`, and return once it has accepted its input."""
    process = _DetachedProcess(arguments, job_id := _create_job_id())
    if (exit_status := _wait_for_acceptance(process, job_id, location)) is not None:
        raise typer.Exit(exit_status if exit_status > 0 else 1)
    _print_follow_up(location)


def submit_search(spec: Spec, location: RunLocation, address: str, *, detach: bool) -> None:
    """Run the search as a Ray job. Return once it is accepted if `detach`, or else finished."""
    location = location.absolute() if isinstance(location, Path) else location
    validate_run_destination(location)
    job, inputs = RayJob(address, job_id := _create_job_id()), RunInputs(location, print_message)
    table = _copy_inputs(spec, inputs)
    spec_file = inputs.add_files({SPEC_FILE: tomli_w.dumps(table).encode()}) / SPEC_FILE
    with tempfile.TemporaryDirectory() as directory:
        variables = {JOB_ID_VARIABLE: job_id}
        if spec.user_code:  # It is executed, so it travels through Ray and not through the bucket.
            write_user_code(Path(directory, _USER_CODE_FILE), spec.user_code)
            variables[CODE_VARIABLE] = _USER_CODE_FILE
        job.submit_command(
            ["search", str(spec_file), f"--out={location}"],
            variables,
            Path(directory) if spec.user_code else None,
            _build_visibility_check(spec_file, location),
        )
    print_message(f"Submitted the Ray job {job_id}.")
    if (exit_status := _wait_for_acceptance(job, job_id, location)) is not None:
        if exit_status == 2:
            inputs.delete_added_files()
            raise InputError("The cluster refused the search, for the reason above.")
        if exit_status == 0:
            raise SearchFailed(f"The Ray job {job_id} ended without a status in {location}.")
    elif detach:
        return _print_follow_up(location)
    else:
        try:
            exit_status = _relay_output(job, lambda: False, 4 * _POLL_SECONDS)
        except KeyboardInterrupt, SearchFailed:
            _print_follow_up(location, "Unless the cluster has failed, the search continues.")
            raise
    if exit_status:
        raise SearchFailed(f"The Ray job {job_id} exited with status {exit_status}.")


def _create_job_id() -> str:
    return f"lottery-{secrets.token_hex(6)}"


def _copy_inputs(spec: Spec, inputs: RunInputs) -> dict[str, Any]:
    """Copy the local files that `spec` names to the run. Return a spec that names the copies."""
    # The kind of search depends on which keys are given, so defaults stay omitted.
    table = spec.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    table["space"] = {key: spec.space[key] for key in spec.space if key in spec.listed_dimensions}
    sources = []
    for section, key in iter_path_entries(table):
        if is_uri(location := section[key]):
            continue
        if key == "data":
            name, files = collect_data_files(list_data(location))
        else:
            path = fetch_start_ticket(location) if key == "ticket" else Path(location)
            if not path.is_file():
                raise InputError(f"{location} is not a file. Give a .safetensors file.")
            name, files = path.name, {path.name: path}
        sources.append((section, key, name, files))
    for section, key, name, files in sources:  # Nothing is written until all are valid.
        section[key] = str(inputs.add_files(files) / name)
    return table


def _build_visibility_check(spec_file: RunLocation, location: RunLocation) -> str:
    """Return a shell command that fails if the cluster does not share the run's file system."""
    if not isinstance(spec_file, Path):
        return ""
    message = (
        f"Error: --out {location} is not on storage that the cluster's head shares with this "
        "machine. Give an s3:// or gs:// URI."
    )
    test, report = shlex.join(["test", "-f", str(spec_file)]), shlex.join(["echo", message])
    return f"{test} || {{ {report}; exit 2; }}; "


def _wait_for_acceptance(process: _Process, job_id: str, location: RunLocation) -> int | None:
    """Return None once the run's status names `job_id`, or the status of an earlier exit."""

    def is_accepted() -> bool:
        try:
            return read_stored_status(location).job == job_id
        except InputError, OSError:  # The search reports a damaged file or a lasting outage.
            return False

    try:
        return _relay_output(process, is_accepted, _POLL_SECONDS)
    except KeyboardInterrupt:
        process.terminate()
        raise


def _relay_output(process: _Process, condition: Callable[[], bool], interval: float) -> int | None:
    """Print the output of `process` until `condition` holds, or return its exit status."""
    while True:
        exit_status, is_met = process.get_exit_status(), condition()
        print(process.read_new_output(), end="", file=sys.stderr, flush=True)
        if is_met or exit_status is not None:
            return None if is_met else exit_status
        time.sleep(interval)


def _print_follow_up(location: RunLocation, message: str = "The search is running.") -> None:
    print_message(f"{message} To follow it, or to interrupt it:")
    for command in ("status", "stop"):
        print_message(f"  {shlex.join([get_program_name(), command, str(location)])}")
