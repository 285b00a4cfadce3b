"""The process that owns a search's scratch directory and private Ray, and removes both afterwards.

It is a session leader, and cleans up when its standard input closes, even if the driver is killed.
"""

import logging
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from lottery.job_limits import count_granted_cores, get_granted_memory

_OBJECT_STORE_FRACTION = 0.3
_DRIVER_LOST_MESSAGE = (
    b"Error: the search was killed, or Ray's head was lost. The same command resumes.\n"
)


def get_granted_resources() -> dict[str, Any]:
    """Return the resource arguments of `ray.init` that respect CPU affinity and a Slurm job."""
    has_gpus = os.environ.keys() & {"CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE"}
    return {
        "num_cpus": count_granted_cores(),
        "num_gpus": 0 if "SLURM_JOB_ID" in os.environ and not has_gpus else None,
    }


def _start_ray(scratch_directory: Path) -> str:
    # Unless this file in HOME names a provider, Ray queries the cloud metadata addresses.
    (scratch_directory / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    os.environ["HOME"] = os.environ["RAY_TMPDIR"] = str(scratch_directory)
    # Ray's default is this fraction of a container's or host's memory, but not of a Slurm job's.
    max_bytes = int(_OBJECT_STORE_FRACTION * get_granted_memory())
    os.environ.setdefault("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(max_bytes))
    import ray

    ray.init(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.CRITICAL,
        **get_granted_resources(),
    )
    address: str = ray.get_runtime_context().gcs_address
    return address


def _serve_ray(scratch_directory: Path) -> None:
    """Start Ray, print its address, and block: Ray exits with the process that started it."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    try:
        print("address", _start_ray(scratch_directory), flush=True)
    except Exception as error:
        print("error", *str(error).split(), flush=True)
    threading.Event().wait()


def _kill_session_members() -> None:
    while members := _list_session_members():
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        time.sleep(0.02)


def _list_session_members() -> list[psutil.Process]:
    """Return the other live processes of the session that this process leads."""
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            is_member = os.getsid(process.pid) == os.getpid() != process.pid
            if is_member and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def main() -> None:
    scratch_directory = Path(sys.argv[1])
    if "--ray" in sys.argv and not os.fork():
        _serve_ray(scratch_directory)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process of a job.
    os.close(sys.stdout.fileno())
    # A driver writes before a normal exit. When Ray's head is lost, Ray kills the driver silently.
    if not sys.stdin.read():
        with suppress(OSError):
            os.write(sys.stderr.fileno(), _DRIVER_LOST_MESSAGE)
    _kill_session_members()
    shutil.rmtree(scratch_directory, ignore_errors=True)


if __name__ == "__main__":
    main()
