"""Simulated searches with failing workers, on one private Ray.

Usage: python -m tests.support.fault_injection DIR SCENARIO...

Each scenario writes its run to DIR/<scenario>. If it fails, its error goes to `error.txt` there.
"""

import json
import os
import signal
import sys
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

SHORT_CHAINS = {"prune_rate": 0.5, "keep_ratio": 0.125}
# Each scenario has its spec, and the fault of each trial. Memory is last: it is released slowly.
SCENARIOS = {
    "timing": ({"cluster": {"workers": 2}, "budget": {"trials": 1}}, ["record-thread"]),
    "missing-package": ({"budget": {"trials": 1}}, ["missing-package"]),
    "paused": ({"budget": {"trials": 8}}, []),
    "timeout": ({"space": SHORT_CHAINS, "budget": {"time": "6s"}}, []),
    "retries": ({"space": SHORT_CHAINS, "budget": {"trials": 3}}, ["killed-once", "memory-error"]),
    "node-memory": (
        {"space": SHORT_CHAINS, "budget": {"trials": 2}, "cluster": {"workers": 2}},
        ["node-memory-once", "blocked-once"],
    ),
}


@dataclass
class PointClock:
    """A clock that advances by one second for each stored point."""

    store: object

    @property
    def elapsed_seconds(self):
        return len(self.store.points)


def get_thread_identity():
    return [os.getpid(), threading.get_native_id()]


def call_before_job(tuner, directory):
    """Call the workers as a timing does, with a call that fails on one. Record what they return."""
    import ray

    cache = tuner.pool.cache

    def call_on_workers(function):
        return tuner.call_on_workers(function, lambda: 1)

    def fail_once():
        if cache.put("fa11", b"") is None:
            raise MemoryError
        return get_thread_identity()

    while len(first_threads := call_on_workers(get_thread_identity)) < 2:
        pass
    results = call_on_workers(fail_once)
    while len(later_threads := call_on_workers(get_thread_identity)) < 2:
        pass
    report = {
        "first_threads": first_threads,
        "surviving_threads": [r for r in results if not isinstance(r, ray.exceptions.RayError)],
        "later_threads": later_threads,
        "is_preloaded": call_on_workers(lambda: "wave" in sys.modules),
        "spin_counts": call_on_workers(lambda: os.getenv("GOMP_SPINCOUNT")),
    }
    (directory / "calls.json").write_text(json.dumps(report))


def create_faulty_job(faults, cache, prunable_count, directory):
    from benchmarks.harness.simulated import SimulatedJob, SimulatedRunner

    def is_first_occurrence(fault):
        return cache.put(fault.encode().hex(), b"") is None

    def inject_fault(fault):
        if fault == "record-thread":  # It also waits until the worker without a trial is released.
            import ray

            (directory / "thread.json").write_text(json.dumps(get_thread_identity()))
            while ray.available_resources().get("CPU") != 0.5:
                time.sleep(0.1)
        if fault == "killed-once" and is_first_occurrence(fault):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "memory-error":
            raise MemoryError
        if fault == "blocked-once" and is_first_occurrence(fault):
            time.sleep(300)
        if fault == "node-memory-once" and is_first_occurrence(fault):
            while cache.get(b"blocked-once".hex()) is None:
                time.sleep(0.1)
            _allocations = [b"1" * 10**9 for _ in range(11)]  # Ray interrupts this.
            time.sleep(60)

    class FaultyRunner(SimulatedRunner):
        def run_trial(self, number, params):
            for index, event in enumerate(super().run_trial(number, params)):
                if index == 2 and number < len(faults):
                    inject_fault(faults[number])
                yield event

    class FaultyJob(SimulatedJob):
        def create_runner(self, on_step):
            if "missing-package" in faults:
                import a_missing_package  # noqa: F401
            return FaultyRunner(self, on_step)

    return FaultyJob(cache, prunable_count, 0.01, 0.01)


def run_scenario(name, directory, connection):
    from search.cluster.worker_pool import WorkerPool
    from search.errors import SearchFailed
    from search.execution.coordinator import TrialCoordinator
    from search.execution.tuner import BackgroundTuner
    from search.reporting.monitor import Monitor
    from search.reporting.progress import ProgressReporter
    from search.sampling.sampler import ChainSampler
    from tests.support.samples import open_store, open_tiny_network

    spec, faults = SCENARIOS[name]
    directory.mkdir()
    store = open_store(directory, **{"cluster": {"workers": 1}} | spec)
    network = open_tiny_network()
    clock, sampler = PointClock(store), ChainSampler(store.spec, 10)
    progress = ProgressReporter(clock)
    progress.set_log_directory(directory)
    pool = WorkerPool(store.spec.cluster, connection, progress.print_message)
    tuner = BackgroundTuner(pool, ["wave"])
    if name == "timing":
        call_before_job(tuner, directory)
    job = create_faulty_job(faults, pool.cache, network.prunable_count, directory)
    try:
        with closing(Monitor(store, clock, progress)) as monitor:
            tuner.run_trials(job, TrialCoordinator(store, sampler, clock, monitor))
    except SearchFailed as error:
        (directory / "error.txt").write_text(str(error))


def remove_placement_groups():
    """Release the workers of a finished scenario. A real search releases them by disconnecting."""
    import ray
    from ray.util.placement_group import PlacementGroup

    for group_id in ray.util.placement_group_table():
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))


def main():
    from search.cluster.connection import open_connection

    directory, *names = sys.argv[1:]
    with open_connection(None) as connection:
        connection.join_cluster()
        for name in names:
            run_scenario(name, Path(directory, name), connection)
            remove_placement_groups()


if __name__ == "__main__":
    main()
