"""Timing the real training step on this machine."""

import statistics
import time
from itertools import pairwise

import numpy as np

from lottery.data.dataset import Dataset, Split
from lottery.data.pixels import Size
from lottery.models.architecture import Architecture
from lottery.models.weights import Weights
from lottery.pruning.rounds import prune_weights
from lottery.pruning.settings import CHOICES, Settings
from lottery.stages.cache import create_untrained_stage
from lottery.training.hardware import select_device
from lottery.training.recipe import Recipe
from lottery.training.step_timings import StepTimings
from lottery.training.trainer import Task, Trainer

_SPARSE_KEEP_RATIOS = (0.25, 0.04, 0.004)
_TIMING_SCHEDULE = {"epochs": 10_000, "lr": 1e-3, "warmup": 0.1}
"""These do not affect the time of a step, and keep training on noise from diverging."""


def measure_step_timings(
    architecture: Architecture,
    size: Size,
    batch: int,
    device: str | None = None,
    seconds: float = 1,
    settings: Settings = Settings(),  # noqa: B008 (It is immutable.)
    recipe: Recipe = Recipe(),  # noqa: B008
) -> StepTimings:
    """Time training with `recipe` on random images, for about `seconds` or at least a few steps."""
    with architecture.use_code():
        return _measure_timings(architecture, size, batch, device, seconds, settings, recipe)


def _measure_timings(
    architecture: Architecture,
    size: Size,
    batch: int,
    device: str | None,
    seconds: float,
    settings: Settings,
    recipe: Recipe,
) -> StepTimings:
    rng, image_count = np.random.default_rng(0), max(64, batch)
    images = rng.integers(256, size=(image_count, *size, 3), dtype=np.uint8)
    noise = Split(images, rng.integers(2, size=image_count), [])
    # Several batches, because the start of an epoch synchronizes the host with a GPU.
    copy_count = 16 if select_device(device).type == "cuda" else 1
    repeated = Split(np.tile(images, (copy_count, 1, 1, 1)), np.tile(noise.labels, copy_count), [])
    data = Dataset(["a", "b"], {"train": repeated, "val": noise})
    timestamps: list[float] = []
    trainer = Trainer(
        architecture,
        Task(data, recipe.model_copy(update={"batch": batch, **_TIMING_SCHEDULE})),
        device,
        on_step=lambda: timestamps.append(time.perf_counter()),
    )

    def time_steps(start: Weights, step_count: int) -> float:
        timestamps.clear()
        # The first step is a warm-up, or captures the CUDA graph.
        trainer.train_stage(start, 0, stop_step=step_count + 1)
        # A GPU runs asynchronously and synchronizes only at some steps, so it needs the mean.
        durations = [later - earlier for earlier, later in pairwise(timestamps)]
        return statistics.mean(durations) if trainer.is_on_gpu else statistics.median(durations)

    start = trainer.architecture.create_initial_weights(2, 0)
    step_count = max(2, round(seconds / max(time_steps(start, 1), seconds / 400)))
    step_seconds = time_steps(start, step_count)

    trainer.score_split(start, "val")
    score_start = time.perf_counter()
    trainer.score_split(start, "val")
    score_end = time.perf_counter()
    pruned = [start]
    # Only the density of the result matters, so the user's functions need not run on noise.
    methods = settings.model_dump(include={"allocation", "freeze"})
    settings = Settings(**{key: name for key, name in methods.items() if name in CHOICES[key]})
    for ratio in _SPARSE_KEEP_RATIOS:
        kept_count = max(round(start.kept_count * ratio), len(start.layers))
        weights = prune_weights(start, pruned[-1], kept_count, settings, 0)
        pruned.append(create_untrained_stage(weights).weights)
    stage_seconds = time.perf_counter() - score_end
    sparse_timings = [
        (ratio, min(1, time_steps(weights, max(2, step_count // 4)) / step_seconds))
        for ratio, weights in zip(_SPARSE_KEEP_RATIOS, pruned[1:], strict=True)
        if not trainer.is_on_gpu
    ]
    return StepTimings(
        step_seconds / batch,
        (score_end - score_start) / image_count,
        stage_seconds,
        tuple(reversed(sparse_timings)),
    )
