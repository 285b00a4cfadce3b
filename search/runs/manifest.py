"""The run's manifest, `run.json`."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from lottery.errors import InputError
from lottery.training import StepTimings
from search.run_layout import MANIFEST_FILE, PENDING_MANIFEST_FILE
from search.runs.integrity import JournalChecker

RUN_FORMAT = 2


class Timing(BaseModel):
    """The measured step times for one batch shape."""

    shape: tuple[int, int, int]
    """The image height, the image width and the batch size."""
    pace: StepTimings


class Manifest(BaseModel):
    """The content of `run.json`, whose presence makes a directory a run."""

    format: int = RUN_FORMAT
    spec: dict[str, Any]
    """The resolved spec, with every default and every fitted value."""
    fingerprints: dict[str, str]
    """A hash of the content behind each key of the spec that holds a path."""
    timings: list[Timing]
    """The measurements that the schedule was fitted to."""
    code_digests: dict[str, str] = {}
    """By reference, the hash of each of the user's objects that any invocation has named."""

    def create_journal_checker(self, run_directory: Path) -> JournalChecker:
        seeds = range(self.spec["seed"], self.spec["seed"] + self.spec["search"]["replicates"])
        return JournalChecker(run_directory, seeds, self.fingerprints.get("target.data"))


def read_manifest(directory: Path) -> Manifest:
    # The pending manifest is deleted after the final one is written.
    for name in (MANIFEST_FILE, PENDING_MANIFEST_FILE, MANIFEST_FILE):
        if (path := directory / name).is_file():
            break
    else:
        raise InputError(f"{directory} is not a run. Give the --out of a `lottery search`.")
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] <= RUN_FORMAT:
            return Manifest(**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or not a search's. Restore it from a copy."
        ) from error
    raise InputError(
        f"{directory} has run format {fields['format']}, and this version reads up to "
        f"{RUN_FORMAT}. Upgrade lottery-search."
    )
