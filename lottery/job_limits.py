"""The cores and memory that a container or a Slurm job grants this process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP_FILE, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILE_BY_CONTROLLER = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""In version 2 of cgroups, which names no controller, and in version 1."""


def count_granted_cores() -> int:
    """Return the minimum of the CPU affinity, the container's quota and Slurm's count."""
    import joblib

    slurm_count = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    core_count: int = joblib.cpu_count()
    return min(core_count, int(slurm_count or core_count))


def get_granted_memory() -> int:
    """Return the bytes of the host's memory, or of any lower cgroup or Slurm limit."""
    cpu_count = int(os.environ.get("SLURM_CPUS_ON_NODE") or 0)
    slurm_mebibytes = int(os.environ.get("SLURM_MEM_PER_NODE") or 0) or cpu_count * int(
        os.environ.get("SLURM_MEM_PER_CPU") or 0
    )
    limits = [psutil.virtual_memory().total, slurm_mebibytes * 2**20, *_read_cgroup_limits()]
    return int(min(filter(None, limits)))


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and its ancestors. Slurm sets an ancestor's."""
    for line in _MEMBERSHIP_FILE.read_text().splitlines() if _MEMBERSHIP_FILE.exists() else ():
        _, controller, name = line.split(":", 2)
        if file_name := _LIMIT_FILE_BY_CONTROLLER.get(controller):
            group = Path(name.lstrip("/"))
            for directory in (group, *group.parents):
                with suppress(OSError, ValueError):  # No limit is a missing file, or "max".
                    yield int((_CGROUP_ROOT / controller / directory / file_name).read_text())
