"""Kill the driver, a worker or a node of a simulated search at random, and count the lost points.

The cluster is a real Ray on loopback: a head, and two nodes with one logical GPU each.
"""

import argparse
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import workload
from benchmarks.harness.simulated_search import PRUNABLE_COUNT, SOURCE_DIRECTORY
from search.analysis.points import Point
from search.run_layout import JOURNAL_FILE
from search.runs.journal import read_journal, read_points
from search.runs.retention import RetainedPoints
from search.runs.ticket_files import TicketFiles
from search.spec.schema import Spec

SPEC_TABLE = {
    "target": {"data": "simulated"},
    "model": {"name": "resnet18"},
    "space": {"keep_ratio": 0.05, "retrain_lr": {"low": 0.01, "high": 0.3, "log": True}},
    "search": {"sampler": "random"},  # It pauses no chain, so every round is expected.
    "cluster": {"gpus_per_trial": 1, "workers": 2},
}
ROUND_SECONDS = 1
EARLY_KILL_PROBABILITY = 0.25
"""The probability that a kill does not wait for the search to recover from the previous one."""
TIMEOUT_SECONDS = 300
NODE_START_RETRIES = 5


class KilledSearch:
    """A search and its cluster. Each kill is followed by a replacement."""

    def __init__(self, directory: Path, generator: random.Random) -> None:
        from ray.cluster_utils import Cluster

        self._directory, self._generator, self._cluster = directory, generator, Cluster()
        self._add_node(0)
        self._nodes = [self._add_node(1), self._add_node(1)]
        self._driver = self._start_driver({"time": "1d"})

    def kill_driver(self) -> None:
        self._driver.kill()
        self._driver.wait()
        self._driver = self._start_driver({"time": "1d"})

    def kill_worker(self) -> None:
        while not (workers := _list_workers()):
            self._sleep_while_running()
        with suppress(psutil.NoSuchProcess):
            self._generator.choice(workers).kill()

    def kill_node(self) -> None:
        node = self._nodes.pop(self._generator.randrange(len(self._nodes)))
        self._cluster.remove_node(node, allow_graceful=False)
        self._nodes.append(self._add_node(1))

    def wait_for_new_point(self) -> None:
        journal_path, deadline = self._directory / JOURNAL_FILE, time.monotonic() + TIMEOUT_SECONDS
        point_count = len(read_points(journal_path))
        while len(read_points(journal_path)) == point_count:
            if time.monotonic() > deadline:
                sys.exit(f"The search stored no point for {TIMEOUT_SECONDS} s.")
            self._sleep_while_running()

    def complete_started_trials(self) -> None:
        self._driver.kill()
        self._driver.wait()
        trial_count = len(read_journal(self._directory / JOURNAL_FILE)[1])
        self._driver = self._start_driver({"trials": trial_count})
        self._driver.wait(TIMEOUT_SECONDS)

    def close(self) -> None:
        self._driver.kill()
        self._cluster.shutdown()

    def _sleep_while_running(self) -> None:
        if self._driver.poll() is not None:
            sys.exit(f"The driver exited by itself. See {self._directory / 'driver.log'}.")
        time.sleep(1)

    def _add_node(self, gpus: int) -> Any:
        options: dict[str, Any] = {"include_dashboard": False, "include_log_monitor": False}
        if gpus:  # Ray has socket names for only 20 nodes in one directory.
            options["temp_dir"] = tempfile.mkdtemp(dir=os.environ["RAY_TMPDIR"])
        add_node = partial(self._cluster.add_node, num_cpus=gpus, num_gpus=gpus, **options)
        for _ in range(NODE_START_RETRIES):
            with suppress(Exception):  # On a busy machine, Ray times out with this base type.
                return add_node()
        return add_node()

    def _start_driver(self, budget: dict[str, object]) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "benchmarks.harness.simulated_search", self._directory]
        spec_json = json.dumps(SPEC_TABLE | {"budget": budget})
        with (self._directory / "driver.log").open("a") as log:
            arguments = [self._cluster.address, spec_json, ROUND_SECONDS]
            return subprocess.Popen([*map(str, [*command, *arguments])], stdout=log, stderr=log)


def _list_workers() -> list[psutil.Process]:
    workers = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "Trainable" in "".join(process.cmdline()[:1]):  # Ray titles an actor by its class.
                workers.append(process)
    return workers


def count_defects(directory: Path, spec: Spec, seen_points: list[Point]) -> dict[str, int]:
    """Compare the run with the points seen before each kill, and with its trials' whole chains."""
    from benchmarks.harness.simulated import compute_kept_counts, create_synthetic_point

    points, trials = read_journal(directory / JOURNAL_FILE)
    stored = {point.ticket: point for point in points}
    expected_tickets = {
        create_synthetic_point(trial.number, trial.params, index, kept, PRUNABLE_COUNT).ticket
        for trial in trials
        for index, kept in enumerate(
            [PRUNABLE_COUNT, *compute_kept_counts(trial.params, PRUNABLE_COUNT)]
        )
    }
    retained = RetainedPoints(spec.objective, points, keeps_all=False)
    files = TicketFiles(directory).list_tickets()
    return {
        "lost or changed points": len({p.ticket for p in seen_points if stored.get(p.ticket) != p}),
        "missing rounds": len(expected_tickets - stored.keys()),
        "doubled points": len(points) - len(stored),
        "missing tickets": sum(name in retained and name not in files for name in stored),
        "failed or unfinished trials": sum(bool(t.error) or not t.ended for t in trials),
    }


def configure_ray(scratch_directory: str) -> None:
    """Restrict the cluster to loopback and a token, as the private Ray is."""
    Path(scratch_directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    Path(scratch_directory, "ray").mkdir()
    os.environ.update(
        HOME=scratch_directory,
        PYTHONPATH=str(SOURCE_DIRECTORY),
        RAY_TMPDIR=scratch_directory,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_health_check_period_ms="500",
        RAY_worker_niceness="0",
        RAY_enable_worker_prestart="0",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=workload.claim_output_directory, default=workload.DEFAULT_OUTPUT_DIRECTORY
    )
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    spec, generator = Spec.model_validate(SPEC_TABLE), random.Random(options.seed)
    directory = workload.write_spec(spec, options.out.absolute() / "kills").parent
    targets = generator.choices(["driver", "worker", "node"], k=options.kills)
    seen_points: list[Point] = []
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch_directory:
        configure_ray(scratch_directory)
        search = KilledSearch(directory, generator)
        try:
            for index, target in enumerate(targets):
                if not index or generator.random() > EARLY_KILL_PROBABILITY:
                    search.wait_for_new_point()
                time.sleep(generator.uniform(0, 3 * ROUND_SECONDS))
                seen_points += (points := read_points(directory / JOURNAL_FILE))
                print(f"Kill {index + 1}: {target}, at {len(points)} points", flush=True)
                getattr(search, f"kill_{target}")()
            search.complete_started_trials()
        finally:
            search.close()
    points, trials = read_journal(directory / JOURNAL_FILE)
    defects = count_defects(directory, spec, seen_points)
    print(f"{len(points)} points in {len(trials)} trials, after kills of {dict(Counter(targets))}")
    print(", ".join(f"{count} {name}" for name, count in defects.items()))
    sys.exit(any(defects.values()))


if __name__ == "__main__":
    main()
