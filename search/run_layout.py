"""The names of the files in a run directory."""

from pathlib import Path

MANIFEST_FILE = "run.json"
PENDING_MANIFEST_FILE = "pending.json"
"""The manifest of a detached search that waits for a worker before it can fit its schedule."""
STATUS_FILE = "status.json"
STOP_FILE = ".stop"
JOURNAL_FILE = "journal.log"
SPEC_FILE = "spec.toml"
FRONT_CSV = "front.csv"
TICKETS_DIRECTORY = "tickets"

JOB_ID_VARIABLE = "LOTTERY_JOB_ID"
"""Set for a search that another process launches. That process awaits its value in the status."""


def get_ticket_path(ticket: str) -> str:
    """Return the path of a ticket's file, relative to the run directory."""
    return f"{TICKETS_DIRECTORY}/{ticket}.safetensors"


def is_run_directory(path: Path) -> bool:
    return (path / MANIFEST_FILE).is_file() and (path / JOURNAL_FILE).is_file()
