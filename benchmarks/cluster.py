"""Measure the GPU utilisation that one driver sustains, with the real Tune, sampler, store and
cache, and logical GPUs that sleep through each round.
"""

import argparse
import json
import os
import sys
import threading
import time

from benchmarks.harness import workload
from benchmarks.harness.simulated_search import SOURCE_DIRECTORY, run_simulated_search
from search.runs.status import RunClock
from search.runs.store import RunStore
from search.spec.schema import Spec

SPEC = Spec.model_validate(
    {
        "target": {"data": "simulated"},
        "model": {"name": "resnet18"},
        "space": {"retrain_lr": {"low": 0.01, "high": 0.3, "log": True}},  # An infinite space.
        "budget": {"time": "1d"},
    }
)
WARMUP_ROUNDS = 2
"""Rounds to wait, after every worker has a trial, before the measurement starts."""


class UtilizationMeter(threading.Thread):
    """Waits until all workers train, measures, and then expires the run's time budget."""

    def __init__(self, store: RunStore, clock: RunClock, options: argparse.Namespace) -> None:
        super().__init__(daemon=True)
        self._store, self._clock, self._options = store, clock, options

    def run(self) -> None:
        store, options = self._store, self._options
        while len(store.trials) - store.ended_count < options.gpus:
            time.sleep(0.1)
        self._print_result(f"Every worker has a trial after {self._clock.elapsed_seconds:.0f} s.")
        time.sleep(WARMUP_ROUNDS * options.round)
        for _ in range(options.spans):
            before = self._read_counters()
            time.sleep(options.seconds)
            seconds, trained, cpu, points, trials = (
                current - previous
                for current, previous in zip(self._read_counters(), before, strict=True)
            )
            self._print_result(
                f"{trained / seconds / options.gpus:.1%} busy, up to point {len(store.points):,}. "
                f"{points / seconds:.1f} points and {trials / seconds:.1f} trials a second took "
                f"{cpu / seconds:.0%} of a core in the driver."
            )
        self._clock.previous_seconds = SPEC.budget.seconds

    def _print_result(self, text: str) -> None:
        gpus, seconds = self._options.gpus, self._options.round
        print(f"{gpus} GPUs at {seconds:g} s a round: {text}", file=sys.__stdout__, flush=True)

    def _read_counters(self) -> tuple[float, ...]:
        store = self._store
        return (
            time.time(),
            store.work.seconds,
            time.process_time(),
            len(store.points),
            store.ended_count,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=workload.claim_output_directory, default=workload.DEFAULT_OUTPUT_DIRECTORY
    )
    parser.add_argument("--gpus", type=int, default=64)
    parser.add_argument("--round", type=float, default=5, help="duration of a round in seconds")
    parser.add_argument("--seconds", type=float, default=120, help="duration of a measured span")
    parser.add_argument("--spans", type=int, default=1)
    parser.add_argument("--bytes", type=float, default=4, help="bytes stored for each kept weight")
    options = parser.parse_args()

    def start_meter(store: RunStore, clock: RunClock) -> None:
        UtilizationMeter(store, clock, options).start()

    directory = workload.write_spec(SPEC, options.out.absolute() / "cluster").parent
    os.environ["RAY_OVERRIDE_RESOURCES"] = json.dumps({"GPU": options.gpus})
    os.environ["PYTHONPATH"] = str(SOURCE_DIRECTORY)
    run_simulated_search(SPEC, directory, options.round, options.bytes, on_start=start_meter)


if __name__ == "__main__":
    main()
