"""Locating the ticket that `search --from` updates."""

from pathlib import Path

from lottery.errors import InputError
from lottery.storage import fetch_file
from search.runs.location import is_directory
from search.runs.run import Run


def fetch_start_ticket(location: str) -> Path:
    """Return the ticket file at `location`, or that which `export` selects from the run there."""
    if is_directory(location):
        run = Run(location)
        return run.fetch_ticket(run.pick().ticket)
    if not (path := fetch_file(location)).exists():
        raise InputError(f"--from {location} does not exist. Give a run or a .safetensors ticket.")
    if path.suffix.lower() in (".onnx", ".c"):
        raise InputError(f"--from {location} is an export. Give its run or .safetensors ticket.")
    return path
