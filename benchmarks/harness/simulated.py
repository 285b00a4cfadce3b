"""A job that sleeps instead of training and reports synthetic scores, without torch."""

import hashlib
import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from lottery import Settings
from lottery.training import TrainingWork
from search.analysis.points import Point
from search.cluster.remote_cache import RemoteCache
from search.execution.events import RoundResult, TrialEnded
from search.spec.params import Params

_STEP_SECONDS = 0.25
"""Duration of a simulated step. A trial can be stopped between two steps."""


@dataclass(frozen=True)
class SimulatedJob:
    cache: RemoteCache
    prunable: int
    seconds: float
    """Duration of one round."""
    bytes_per_weight: float
    """Stored bytes per kept weight, in a stage and in a ticket."""

    def create_runner(self, on_step: Callable[[], None]) -> SimulatedRunner:
        return SimulatedRunner(self, on_step)


class SimulatedRunner:
    """Calls the cache as a chain does: for the stage, then for each of its two scores."""

    warning: str | None = None
    prefetches_rounds = True

    def __init__(self, job: SimulatedJob, on_step: Callable[[], None]) -> None:
        self._job, self._on_step, self.work = job, on_step, TrainingWork()
        self._dense_stage: bytes | None = None

    def run_trial(self, number: int, params: Params) -> Iterator[RoundResult | TrialEnded]:
        prunable = self._job.prunable
        for index, kept in enumerate([prunable, *compute_kept_counts(params, prunable)]):
            point = create_synthetic_point(number, params, index, kept, prunable)
            if index:
                stage = self._get_or_train_stage(point.ticket, kept)
            else:
                stage = self._dense_stage = self._dense_stage or self._get_or_train_stage(
                    point.ticket, kept
                )
            for split in "01":
                if self._job.cache.get(point.ticket + split) is None:
                    self._job.cache.put(point.ticket + split, bytes(300))
            yield RoundResult(point, partial(bytes, stage), CURVES)
        yield TrialEnded()

    def _get_or_train_stage(self, key: str, kept: int) -> bytes:
        if (stage := self._job.cache.get(key)) is None:
            self._simulate_training()
            stage = bytes(int(kept * self._job.bytes_per_weight))
            self._job.cache.put(key, stage)
        return stage

    def _simulate_training(self) -> None:
        step_count = math.ceil(self._job.seconds / _STEP_SECONDS)
        step_seconds = self._job.seconds / step_count
        for _ in range(step_count):
            time.sleep(step_seconds)
            self.work += TrainingWork(1, step_seconds)  # Excess sleep is idle time.
            self._on_step()


CURVES = {"target": [(step, 1.0, 0.1) for step in range(1, 101)]}


def compute_kept_counts(params: Params, prunable: int) -> list[int]:
    return Settings.model_validate(params).compute_kept_counts(prunable, prunable, layer_count=1)


def create_synthetic_point(
    number: int, params: Params, index: int, kept: int, prunable: int
) -> Point:
    """Return a point whose scores decrease with its density, at a rate set by `params`."""
    params = params | {"keep_ratio": kept / prunable}
    ticket = hashlib.sha256(repr(params if index else None).encode()).hexdigest()[:12]
    slope = 0.01 + 0.005 * abs(math.log(float(params["retrain_lr"]) / 0.1))
    slope += 0.005 * (params["rewind"] != "end")
    score = 0.9 - slope * math.log(prunable / kept) + random.Random(ticket).gauss(0, 0.01)
    size = kept + prunable // 1000
    return Point.model_validate(
        dict(
            **{
                f"{s}_{m}": score
                for s in ("val", "test")
                for m in ("accuracy", "balanced_accuracy")
            },
            **dict.fromkeys(("val_accuracy_error", "val_balanced_accuracy_error"), 0.01),
            **dict.fromkeys(("nonzero", "trainable", "macs"), size),
            **{"parameters": prunable, "test_interval": (0, 1), "source_accuracy": None},
            val_least_recall=score,
            **{"ticket": ticket, "trial": number, "round": index, "replicate": 0, "params": params},
        )
    )
