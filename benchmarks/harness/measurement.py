"""Run lottery-search or the peer in a subprocess, and measure its points and throughput."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from lottery.data import list_data, read_data_at_sizes
from search.analysis.front import compute_hypervolume
from search.run_layout import JOURNAL_FILE, STATUS_FILE
from search.runs.journal import STUDY
from search.spec.parsing import read_spec
from search.spec.space import Space

HYPERVOLUME_NONZERO_RANGE = (10_000, 5_000_000)
"""The edges of the hypervolume's box. The upper one exceeds every default network."""
_POINT_KEYS = ("nonzero", "val_accuracy", "test_accuracy")


@dataclass(frozen=True)
class TimedPoint:
    seconds: float
    """Time from the start of the command to this point."""
    nonzero: int
    val_accuracy: float
    test_accuracy: float


@dataclass(frozen=True)
class Measurement:
    points: list[TimedPoint]
    seconds: float
    images: int
    training_seconds: float
    """Time in training steps, summed over all workers."""
    worker_count: int

    @property
    def images_per_second(self) -> float:
        """The throughput of the machine while every worker is in a training step."""
        return self.worker_count * self.images / self.training_seconds

    @property
    def training_fraction(self) -> float:
        return self.training_seconds / self.worker_count / self.seconds

    def select_best_point(self, max_nonzero: float) -> TimedPoint | None:
        """Return the best point on validation data within `max_nonzero`, if there is one."""
        eligible = (point for point in self.points if point.nonzero <= max_nonzero)
        return max(eligible, key=lambda point: (point.val_accuracy, -point.nonzero), default=None)

    def compute_curve(self, class_count: int) -> list[tuple[float, float]]:
        """Return the elapsed seconds and the hypervolume after each point."""
        points = sorted(self.points, key=lambda point: point.seconds)
        pairs = [(point.nonzero, point.val_accuracy) for point in points]
        return [
            (
                point.seconds,
                compute_hypervolume(pairs[:count], 1 / class_count, *HYPERVOLUME_NONZERO_RANGE),
            )
            for count, point in enumerate(points, start=1)
        ]


def run_peer(spec_path: Path) -> Measurement:
    """Run the peer within the spec's budget. Its time excludes decoding and splitting the data."""
    spec, record = read_spec(str(spec_path)), spec_path.with_name("peer.json")
    sides = Space(spec.space).list_values("image_size")
    datasets = read_data_at_sizes(list_data(spec.target.data), [(side, side) for side in sides])
    data_path = spec_path.with_name("datasets.pickle")
    data_path.write_bytes(pickle.dumps(dict(zip(sides, datasets, strict=True))))
    start_time, seconds = _run_timed(
        ["benchmarks.harness.peer", spec_path, data_path, record], spec_path
    )
    data_path.unlink()
    results = json.loads(record.read_bytes())
    rounds = results["rounds"]
    points = [
        TimedPoint(result["timestamp"] - start_time, *(result[key] for key in _POINT_KEYS))
        for result in rounds
    ]
    images, training = (
        sum(result[key] for result in rounds) for key in ("images", "training_seconds")
    )
    return Measurement(points, seconds, images, training, results["workers"])


def run_product(spec_path: Path) -> Measurement:
    """Run `lottery search`, with the run directory and the caches next to `spec_path`."""
    run = spec_path.with_name("run")
    start_time, seconds = _run_timed(["search", "search", spec_path, "--out", run], spec_path)
    storage = JournalStorage(JournalFileBackend(str(run / JOURNAL_FILE)))
    points = [
        TimedPoint(
            trial.datetime_complete.timestamp() - start_time,
            *(trial.user_attrs[key] for key in _POINT_KEYS),
        )
        for trial in optuna.load_study(study_name=STUDY, storage=storage).trials
        if trial.datetime_complete
    ]
    status = json.loads((run / STATUS_FILE).read_bytes())
    log = (run / "search.log").read_text("utf-8")
    workers = int(log.partition("Workers: ")[2].partition(",")[0])
    return Measurement(points, seconds, status["images"], status["training_seconds"], workers)


def _run_timed(arguments: list[str | Path], spec_path: Path) -> tuple[float, float]:
    """Run `python -m` with empty caches next to `spec_path`. Return its start time and duration."""
    cache = spec_path.with_name("cache").absolute()
    names = ("LOTTERY_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    # Ray's workers import the peer from here.
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = dict.fromkeys(names, str(cache)) | {"PYTHONPATH": os.pathsep.join(paths)}
    sys.stdout.flush()
    start_time = time.time()
    if status := subprocess.call([sys.executable, "-m", *arguments], env=os.environ | variables):
        sys.exit(f"`python -m {arguments[0]}` exited with status {status}.")
    seconds = time.time() - start_time
    shutil.rmtree(cache, ignore_errors=True)
    return start_time, seconds
