"""The connection to a private Ray or a cluster. Do not import Ray before `open_connection`."""

import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from lottery.errors import InputError
from search.cluster.jobs import PACKAGE_DIRECTORIES, read_job_runtime_env
from search.errors import SearchFailed

RAY_LOG = "ray.log"

_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",  # Otherwise a Ray job may not have its own py_modules.
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, workers would start in another project.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # A search resumes from the run's journal.
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # Otherwise workers start one at a time.
}

# By default, Ray retries an address that has no cluster for 15 minutes.
_CONNECT_TIMEOUTS = {"RAY_NUM_REDIS_GET_RETRIES": "1", "RAY_py_gcs_connect_timeout_s": "10"}

OPENMP_SPIN_COUNT = 10_000
"""The iterations for which a waiting OpenMP thread spins before it sleeps. At the default of
300,000, it occupies the core that a preempted thread of the same worker needs."""

_WORKER_ENVIRONMENT = {
    "GOMP_SPINCOUNT": str(OPENMP_SPIN_COUNT),
    # By default, glibc returns large freed blocks to the kernel, so each step has page faults.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**32 - 1),
}

_SCRATCH_PREFIX = "lot-"
_MAX_SOCKET_PATH_BYTES = 107
_SUPERVISOR_SCRIPT = Path(__file__).with_name("ray_supervisor.py")


@dataclass(frozen=True)
class Connection:
    address: str | None
    """The cluster's address, or None for a private Ray."""
    scratch_directory: Path
    _supervisor_output: IO[str]

    def join_cluster(self) -> None:
        """Make this process a Ray driver."""
        if self.address:
            self._join_external_cluster(self.address)
        else:
            variables = _WORKER_ENVIRONMENT | {"HOME": str(Path.home())}
            self._initialize_ray(self._wait_for_private_address(), {"env_vars": variables})

    def _wait_for_private_address(self) -> str:
        for line in self._supervisor_output:
            tag, _, value = line.strip().partition(" ")
            if tag == "address":
                return value
            if tag == "error":
                raise SearchFailed(
                    "Ray could not start. If the machine is overloaded, repeat the command. "
                    f"Ray's error: {value}"
                )
        raise SearchFailed("Ray was killed during its start-up.")

    def _join_external_cluster(self, address: str) -> None:
        from ray.exceptions import RayError

        job_modules = (read_job_runtime_env() or {}).get("py_modules", [])
        runtime_env = {
            "py_modules": [*PACKAGE_DIRECTORIES, *job_modules],
            "excludes": ["__pycache__"],
            "env_vars": _WORKER_ENVIRONMENT,
        }
        try:
            self._initialize_ray(address, runtime_env)
        except (ConnectionError, RayError, RuntimeError) as error:
            raise InputError(
                f"--address {address}: cannot join the cluster. Run the command on one of its "
                f"nodes, where `ray status` succeeds. Ray's error: {error}"
            ) from error

    def _initialize_ray(self, address: str, runtime_env: dict[str, Any]) -> None:
        import ray

        sigterm_handler = signal.getsignal(signal.SIGTERM)
        try:
            # Workers put the driver's working directory first on `sys.path`, where a `search.py`
            # would shadow this package.
            with chdir(self.scratch_directory):
                ray.init(
                    address,
                    namespace="lottery-search",
                    runtime_env=runtime_env,
                    log_to_driver=False,
                    logging_level=logging.CRITICAL,
                )
        except SystemExit:  # Raised by the SIGTERM handler that `ray.init` installs.
            signal.signal(signal.SIGTERM, sigterm_handler)
            signal.raise_signal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, sigterm_handler)


@contextmanager
def open_connection(address: str | None) -> Iterator[Connection]:
    """Yield a connection to `address`. For None, run a private Ray in the background meanwhile.

    Inside a Ray job, None means the job's cluster.
    """
    if address is None and read_job_runtime_env() is not None:
        address = os.environ.get("RAY_ADDRESS", "auto")
    if address is not None:
        _validate_address(address)
    variables = _CONNECT_TIMEOUTS if address else _create_private_environment()
    with _set_environment(_RAY_ENVIRONMENT | variables):
        scratch_directory = create_scratch_directory(holds_sockets=not address)
        options = [] if address else ["--ray"]
        with subprocess.Popen(
            [sys.executable, "-P", _SUPERVISOR_SCRIPT, scratch_directory, *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=scratch_directory,
            start_new_session=True,
        ) as supervisor:
            assert supervisor.stdin
            assert supervisor.stdout
            try:
                yield Connection(address, scratch_directory, supervisor.stdout)
            finally:
                with suppress(BrokenPipeError):
                    os.write(supervisor.stdin.fileno(), b"shutdown")
                if ray := sys.modules.get("ray"):
                    ray.shutdown()


@contextmanager
def redirect_output(log_path: Path) -> Iterator[None]:
    """Append `sys.stdout` and `sys.stderr` to `log_path`. Ray prints at every log level."""
    with (
        log_path.open("a", 1, "utf-8", "replace") as file,
        redirect_stdout(file),
        redirect_stderr(file),
    ):
        yield


def create_scratch_directory(*, holds_sockets: bool) -> Path:
    """Create a directory in RAY_TMPDIR. TMPDIR is not used, as it is often too long for sockets."""
    value = os.environ.get("RAY_TMPDIR") or "/tmp"
    parent = Path(value).absolute()
    session = f"session_YYYY-MM-DD_hh-mm-ss_ffffff_{os.getpid()}"
    socket_suffix = f"/{_SCRATCH_PREFIX}XXXXXXXX/ray/{session}/sockets/plasma_store"
    length, max_length = len(bytes(parent)), _MAX_SOCKET_PATH_BYTES - len(socket_suffix)
    if holds_sockets and length > max_length:
        raise InputError(
            f"RAY_TMPDIR={value}: its absolute path has {length} bytes, and the limit is "
            f"{max_length}, because Ray's socket paths in it may have {_MAX_SOCKET_PATH_BYTES}. "
            "Set it to a shorter directory, or unset it to use /tmp."
        )
    try:
        return Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
    except OSError as error:
        raise InputError(
            f"RAY_TMPDIR={value}: cannot create a directory there ({error.strerror}). Set "
            "RAY_TMPDIR to an existing, writable directory; the default is /tmp."
        ) from error


def _validate_address(address: str) -> None:
    host, _, port = address.rpartition(":")
    if "://" in address:
        raise InputError(
            f"--address: {address.partition(':')[0]}:// is not supported. Give http://HEAD:8265 to "
            "submit a job, or run the command on a node of the cluster, with --address auto."
        )
    if address == "auto":
        return
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(f'--address should be "auto" or host:port, not "{address}".')
    try:  # Ray would retry for many minutes.
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"--address {address}: cannot connect ({error}). Give the address that "
            "`ray start --head` printed."
        ) from error


def _create_private_environment() -> dict[str, str]:
    if "ray" in sys.modules:
        raise RuntimeError("Ray is already imported, so it cannot be restricted to loopback.")
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this means loopback only.
        "RAY_worker_niceness": "0",  # At the default niceness, any busy process starves workers.
        "RAY_enable_worker_prestart": "0",  # Prestarted workers lack the runtime environment.
        "RAY_prestart_worker_first_driver": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "PYTHONUSERBASE": site.getuserbase(),  # The supervisor changes HOME.
    }


@contextmanager
def _set_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)
