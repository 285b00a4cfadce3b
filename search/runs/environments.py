"""The run's record of the library versions and the devices that produced its points."""

import platform
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from lottery.storage import write_atomically

ENVIRONMENTS_FILE = "environments.json"
_PACKAGES = ("lottery-search", "torch", "torchvision", "timm", "numpy", "pillow", "ray", "optuna")


class Environment(BaseModel):
    """The software and the hardware of a process."""

    versions: dict[str, str]
    """By package name, with "python" and, on a GPU, "cuda" and "cudnn"."""
    device: str | None = None
    """The model of the GPU or CPU that trains. It is None for the driver, which only decodes."""
    threads: int | None = None
    """The number of threads on a CPU, which affects rounding."""
    trials: list[int] = []
    """The trials that recorded points in this environment."""

    def list_differences(self, other: Environment) -> list[str]:
        """Describe each value in which `other`, the later environment, differs."""
        old, new = (e.versions | e.model_dump(include={"device", "threads"}) for e in (self, other))
        return [
            f"{name} was {old.get(name)} and is {new.get(name)}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]


_ENVIRONMENTS = TypeAdapter(list[Environment])


def get_environment(device: str | None = None) -> Environment:
    """Describe this process. `device` is "cpu", "cuda", or None if the process trains nothing."""
    if device is None:
        return Environment(versions=_get_versions())
    import torch

    if device == "cpu":
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        name += f" ({torch.backends.cpu.get_cpu_capability()})"
        return Environment(versions=_get_versions(), device=name, threads=torch.get_num_threads())
    gpu_versions = {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return Environment(
        versions=_get_versions() | gpu_versions, device=torch.cuda.get_device_name(device)
    )


def read_environments(run_directory: Path) -> list[Environment]:
    """Return the recorded environments. A run of the first version has none."""
    try:
        return _ENVIRONMENTS.validate_json((run_directory / ENVIRONMENTS_FILE).read_bytes())
    except FileNotFoundError, ValidationError:
        return []


def record_environment(
    run_directory: Path, environment: Environment, trials: Iterable[int] = ()
) -> None:
    """Add `environment` to the run's file unless it is there, and add `trials` to its entry."""
    entries = read_environments(run_directory)
    previous_content = _ENVIRONMENTS.dump_json(entries, indent=1)
    entry = next((entry for entry in entries if not entry.list_differences(environment)), None)
    if entry is None:
        entries.append(entry := environment.model_copy())
    entry.trials = sorted({*entry.trials, *trials})
    if (content := _ENVIRONMENTS.dump_json(entries, indent=1)) != previous_content:
        write_atomically(run_directory / ENVIRONMENTS_FILE, content)


@cache
def _get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):  # A worker may have only the source.
            versions[package] = metadata.version(package)
    return versions
