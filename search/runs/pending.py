"""The state of a detached search that waits for its first worker, before it has a manifest.

An autoscaler may take minutes to start that worker, so `--detach` returns before then.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lottery.storage import write_atomically
from search.run_layout import JOB_ID_VARIABLE, MANIFEST_FILE, PENDING_MANIFEST_FILE
from search.runs.manifest import Manifest
from search.runs.status import RunStatus, describe_error, read_stored_status, write_status
from search.spec.schema import Spec


def publish_pending_run(run_directory: Path, spec: Spec) -> None:
    """Make a new, detached run readable. Unlike a manifest, this binds no later search."""
    if JOB_ID_VARIABLE in os.environ and not (run_directory / MANIFEST_FILE).exists():
        manifest = Manifest(spec=spec.to_table(), fingerprints={}, timings=[])
        write_atomically(run_directory / PENDING_MANIFEST_FILE, manifest.model_dump_json().encode())
        write_status(run_directory, RunStatus(seconds=0))


@contextmanager
def track_pending_run(run_directory: Path) -> Iterator[None]:
    """If the block has published the run and then raises, record that in the status."""
    try:
        yield
    except (KeyboardInterrupt, Exception) as error:
        job_id = os.environ.get(JOB_ID_VARIABLE)
        if job_id and read_stored_status(run_directory).job == job_id:
            if isinstance(error, Exception):
                status = RunStatus(state="failed", seconds=0, error=describe_error(error))
            else:
                status = RunStatus(state="interrupted", seconds=0)
            write_status(run_directory, status)
        raise
