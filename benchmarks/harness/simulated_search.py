"""A search with the real Tune, sampler, store and cache, whose workers sleep instead of training.

Usage: python -m benchmarks.harness.simulated_search DIRECTORY ADDRESS SPEC_JSON ROUND_SECONDS
"""

import gc
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from search.cluster.connection import open_connection
from search.reporting.progress import ProgressReporter
from search.runs.manifest import Manifest
from search.runs.status import RunClock
from search.runs.store import RunStore
from search.sampling.sampler import ChainSampler
from search.spec.schema import Spec

PRUNABLE_COUNT = 11_166_912
"""That of a ResNet-18."""
SOURCE_DIRECTORY = Path(__file__).parents[2]
"""The workers need this on their PYTHONPATH."""


def run_simulated_search(
    spec: Spec,
    directory: Path,
    round_seconds: float,
    bytes_per_weight: float,
    address: str | None = None,
    on_start: Callable[[RunStore, RunClock], None] = lambda store, clock: None,
) -> None:
    """Start or resume the run in `directory`, on the Ray at `address` or a private one."""
    os.environ["LOTTERY_CACHE"] = str(directory / "cache")
    gc.set_threshold(50_000)  # As the command does.
    with open_connection(address) as connection:
        from benchmarks.harness.simulated import SimulatedJob
        from search.cluster.worker_pool import WorkerPool
        from search.execution.coordinator import TrialCoordinator
        from search.execution.tuner import BackgroundTuner
        from search.reporting.monitor import Monitor

        manifest = Manifest(spec=spec.to_table(), fingerprints={}, timings=[])
        store = RunStore(directory, spec, manifest, {})
        clock = RunClock(directory, time.monotonic())
        progress = ProgressReporter(clock)
        progress.set_log_directory(directory)
        connection.join_cluster()
        pool = WorkerPool(spec.cluster, connection, progress.print_message)
        job = SimulatedJob(pool.cache, PRUNABLE_COUNT, round_seconds, bytes_per_weight)
        on_start(store, clock)
        with closing(Monitor(store, clock, progress)) as monitor:
            coordinator = TrialCoordinator(store, ChainSampler(spec, 10), clock, monitor)
            BackgroundTuner(pool).run_trials(job, coordinator)


def main() -> None:
    directory, address, spec_json, round_seconds = sys.argv[1:]
    spec = Spec.model_validate_json(spec_json)
    run_simulated_search(spec, Path(directory).absolute(), float(round_seconds), 0.001, address)


if __name__ == "__main__":
    main()
