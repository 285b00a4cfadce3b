"""Submitting a `lottery` command through the Ray Jobs API, and running inside such a job."""

import json
import logging
import os
import shlex
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import lottery
from lottery.errors import InputError
from search.errors import SearchFailed

PACKAGE_DIRECTORIES = (str(Path(lottery.__file__).parent), str(Path(__file__).parents[1]))

_INTERPRETER_VARIABLE = "LOTTERY_PYTHON"
_JOB_ENVIRONMENT = {
    "RAY_JOB_STOP_WAIT_TIME_S": "60",  # `ray job stop` otherwise kills the last upload after 3 s.
    # The job's PATH need not lead to Ray's interpreter. Its supervisor runs this hook; without
    # the variable, `worker_process_setup_hook` would reach only the workers of the job's driver.
    "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": f"{__name__}.export_interpreter",
}


def export_interpreter() -> None:
    os.environ[_INTERPRETER_VARIABLE] = sys.executable


def is_job_address(address: str | None) -> bool:
    return (address or "").lower().startswith(("http://", "https://"))


def read_job_runtime_env() -> dict[str, Any] | None:
    """Return the runtime environment of the Ray job that this process is part of, if any."""
    config = os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR")
    return None if config is None else json.loads(config).get("runtime_env") or {}


def make_path_persistent(path: Path) -> Path:
    """In a Ray job's temporary working directory, resolve `path` from the home directory."""
    return Path.home() / path if "working_dir" in (read_job_runtime_env() or ()) else path


class RayJob:
    """A job on the cluster whose Jobs API is at `address`."""

    def __init__(self, address: str, job_id: str) -> None:
        """Connect and authenticate. The token comes from Ray's own variables and file."""
        self._address, self._id = _validate_address(address), job_id
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # They would override `address`.
            os.environ.pop(name, None)
        from ray.job_submission import JobSubmissionClient

        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        logging.getLogger("ray._private.runtime_env.packaging").setLevel(logging.ERROR)
        with self._translate_errors(InputError):
            self._client = JobSubmissionClient(self._address)
        self._printed_length = 0

    def submit_command(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        working_directory: Path | None,
        shell_prefix: str = "",
    ) -> None:
        """Run `lottery` with this machine's code. Ray logs `variables`, so they hold no secret."""
        runtime_env = {
            "py_modules": list(PACKAGE_DIRECTORIES),
            "excludes": ["__pycache__"],
            "env_vars": _JOB_ENVIRONMENT | dict(variables),
        } | ({"working_dir": str(working_directory)} if working_directory else {})
        command = f'"${{{_INTERPRETER_VARIABLE}:-python}}" -P -m search {shlex.join(arguments)}'
        with self._translate_errors(SearchFailed):
            self._client.submit_job(
                entrypoint=f"echo {self._id}; {shell_prefix}exec {command}",
                submission_id=self._id,
                runtime_env=runtime_env,
            )

    def read_new_output(self) -> str:
        with self._translate_errors(SearchFailed):
            log = self._client.get_job_logs(self._id)
        # The entrypoint prints the ID after Ray's set-up log. One of Ray's lines may come later.
        lines = f"\n{log}".partition(f"\n{self._id}\n")[2].splitlines(keepends=True)
        output = "".join(line for line in lines if not line.startswith("Running entrypoint for"))
        new_output, self._printed_length = output[self._printed_length :], len(output)
        return new_output

    def get_exit_status(self) -> int | None:
        with self._translate_errors(SearchFailed):
            info = self._client.get_job_info(self._id)
        if not info.status.is_terminal():
            return None
        if info.driver_exit_code is None and info.status != "SUCCEEDED":
            raise SearchFailed(f"Ray ended the job {self._id} as {info.status}. {info.message}")
        return info.driver_exit_code or 0

    def terminate(self) -> None:
        with self._translate_errors(SearchFailed):
            self._client.stop_job(self._id)

    @contextmanager
    def _translate_errors(self, error_type: type[Exception]) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError as error:
            raise error_type(
                f"--address {self._address}: the cluster did not accept the token. Set "
                "RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN_PATH to a copy of the cluster's token."
            ) from error
        except (KeyError, OSError, RuntimeError) as error:
            raise error_type(
                f"--address {self._address}: a request to Ray's Jobs API failed. Check the tunnel "
                f"or port-forward, and that the head runs the dashboard. {error}"
            ) from error


def _validate_address(address: str) -> str:
    if "@" in address or "?" in address:  # The message omits what may be a credential.
        raise InputError("--address has credentials or a query. Use RAY_AUTH_TOKEN_PATH instead.")
    try:
        parts = urlsplit(address)
        port = parts.port or (443 if parts.scheme == "https" else 80)
        # Ray's client has no timeout.
        socket.create_connection((parts.hostname or "", port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"--address {address}: cannot connect ({error}). Open the tunnel or port-forward to "
            "port 8265 of the cluster's head."
        ) from error
    return parts.geturl()
