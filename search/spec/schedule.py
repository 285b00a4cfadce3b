"""Fitting the image size, epochs and batch size that a spec omits to the time budget."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lottery.data import Listing
from lottery.errors import InputError
from lottery.training import Recipe, StepTimings
from search.spec.limited_space import fit_sides_to_limits
from search.spec.schema import Spec

if TYPE_CHECKING:  # It imports torch.
    from lottery.training import Task

Size = tuple[int, int]
BatchShape = tuple[int, int, int]
"""The image height, the image width and the batch size."""
Schedule = tuple[int, float]
"""The longest image side and the number of epochs."""

SCHEDULES: list[Schedule] = [
    *((224, epochs) for epochs in (30, 20, 15, 10)),
    *((side, 10) for side in (192, 160, 128, 96, 64)),
    *((64, epochs) for epochs in (8, 7, 6, 5, 4, 3.5, 3, 2.5, 2.25, 2, 1.8, 1.6, 1.4, 1.25, 1.1)),
    *((64, epochs / 100) for epochs in (100, 90, 80, 70, 60, 50, 40, 30, 25, 20, 15, 10, 5, 2, 1)),
]
"""The candidates, best first: the epochs fall to 10, then the size falls, then the epochs again."""
FIRST_TIMED_SCHEDULE = (64, 1.0)
"""This is close to what a CPU selects, so a CPU usually needs only one timing."""
MIN_STEPS_BY_BATCH_SIZE = {128: 400, 64: 100, 32: 0}
"""Each batch size needs this many steps in a stage. Below 64, the default rates are too noisy."""
MAX_TIME_FRACTION = 0.9
"""The fraction of the remaining time that trial 0 may use. The rest is a margin for slowdowns."""
TRIAL_START_SECONDS = 3
"""The approximate delay between the timing and the first step of trial 0."""
MIN_SECONDS_TO_COMPILE = 180
"""Compiling takes about 30 s and saves a quarter of the training time on a GPU."""
GPU_PIXELS_PER_SECOND = 2e8
"""The approximate training throughput of a ResNet-18 on a fast GPU."""
_SIDE_STEP = 32
"""A square that does not fit in memory shrinks to a multiple of this side."""


@dataclass
class SchedulePlanner:
    """Selects the best schedule under which trial 0 completes in time, from measured steps."""

    spec: Spec
    listings: Mapping[str, Listing]
    stage_densities: Sequence[float]
    """The fraction of the weights that each stage of trial 0 and its replicates computes with."""
    measure_timings: Callable[[BatchShape, Recipe], StepTimings | None]
    """Times a training step, or returns None if it does not fit in memory."""
    get_nearest_size: Callable[[Size], Size] = lambda size: size
    """Returns the nearest image size that the network accepts."""
    timings: dict[BatchShape, StepTimings] = field(default_factory=dict)
    sizes: dict[str, Size] = field(default_factory=dict)
    """The image size by role, after `fix_sizes`."""
    out_of_memory_pixels: float = math.inf
    """The pixel count of the smallest batch that did not fit in a worker's memory."""

    def fix_sizes(self, get_seconds_left: Callable[[], float]) -> dict[str, Size]:
        """Fix the image sizes, so that the epochs can be fitted to the time left after decoding."""
        largest = get_image_sizes(self._apply_schedule(SCHEDULES[0]))
        smallest = get_image_sizes(self._apply_schedule(SCHEDULES[-1]))
        self.sizes = (
            largest if largest == smallest else get_image_sizes(self.fit_schedule(get_seconds_left))
        )
        return self.sizes

    def fit_schedule(self, get_seconds_left: Callable[[], float]) -> Spec:
        """Return the spec with the best schedule that fits, after timing that schedule's step.

        Timing starts with small images, so a slow machine never runs a long step.
        """
        spec = self._apply_schedule(FIRST_TIMED_SCHEDULE)
        cheapest = self._apply_schedule(SCHEDULES[-1])
        if cheapest == self._apply_schedule(SCHEDULES[0]):
            return spec
        while True:
            if self.timings:
                spec = self.select_schedule(get_seconds_left())
            # If both roles have one shape, the source's recipe is timed: it trains the rounds.
            shapes = self._get_batch_shapes(spec)
            recipes = {shape: spec.tasks[role][1] for role, shape in shapes.items()}
            untimed_shapes = recipes.keys() - self.timings.keys()
            if not untimed_shapes:
                return spec
            shape = min(untimed_shapes)
            if timings := self.measure_timings(shape, recipes[shape]):
                self.timings[shape] = timings
            elif spec == cheapest:
                raise InputError(
                    f"A batch of {shape[2]} images of {shape[0]}×{shape[1]} does not fit in a "
                    "worker's memory. Lower train.batch or target.size."
                )
            else:
                self.out_of_memory_pixels, spec = math.prod(shape), cheapest

    def select_schedule(self, seconds: float) -> Spec:
        """Return the spec with the best schedule that is estimated to fit, or else the cheapest."""
        max_seconds = MAX_TIME_FRACTION * (seconds - TRIAL_START_SECONDS)
        specs = map(self._apply_schedule, SCHEDULES)
        fitting = (spec for spec in specs if self.estimate_seconds(spec) <= max_seconds)
        return next(fitting, self._apply_schedule(SCHEDULES[-1]))

    def estimate_seconds(self, spec: Spec, stage_count: int | None = None) -> float:
        """Estimate the duration of trial 0, or of its first `stage_count` stages.

        The time of an untimed batch shape is scaled from the nearest timed one.
        """
        total_seconds = 0.0
        for role, shape in self._get_batch_shapes(spec).items():
            if math.prod(shape) >= self.out_of_memory_pixels:
                return math.inf
            timed_shape = min(self.timings, key=lambda timed: _compute_distance(timed, shape))
            timings, split_sizes = self.timings[timed_shape], self.listings[role].split_sizes
            trained_images = spec.tasks[role][1].epochs * split_sizes["train"]
            scored_images = split_sizes["test"] + (split_sizes["val"] if role == "target" else 0)
            scale = shape[0] * shape[1] / (timed_shape[0] * timed_shape[1])
            image_seconds = trained_images * timings.train + scored_images * timings.score
            dense_seconds = scale * image_seconds + timings.stage
            densities = self.stage_densities[:stage_count]
            total_seconds += dense_seconds * sum(map(timings.get_relative_time, densities))
        return total_seconds

    def _apply_schedule(self, schedule: Schedule) -> Spec:
        (side, epochs), spec = schedule, self.spec
        for role, (data, recipe) in self.spec.tasks.items():
            listing = self.listings[role]
            if role == "target":
                (side,) = fit_sides_to_limits([side], spec.limits)
            size = (
                data.size
                or self.sizes.get(role)
                or self.get_nearest_size(fit_image_size(listing, side, is_square=recipe.turns))
            )
            role_epochs = recipe.epochs if "epochs" in recipe.model_fields_set else epochs
            image_count = role_epochs * listing.split_sizes["train"]
            batch_size = next(
                batch_size
                for batch_size, min_steps in MIN_STEPS_BY_BATCH_SIZE.items()
                if image_count / batch_size >= min_steps
            )
            spec = spec.with_schedule(role, size, epochs, batch_size)
        return spec

    def _get_batch_shapes(self, spec: Spec) -> dict[str, BatchShape]:
        shapes = {}
        for role, size in get_image_sizes(spec).items():
            image_count = max(2, self.listings[role].split_sizes["train"])
            shapes[role] = (*size, spec.tasks[role][1].get_batch_size(image_count))
        return shapes


def should_compile(tasks: Iterable[Task], stage_count: float, seconds_left: float) -> bool:
    """Return whether `torch.compile` saves time on a GPU that trains up to `stage_count` stages."""
    pixels = sum(task.step_count * task.recipe.batch * math.prod(task.data.size) for task in tasks)
    return min(seconds_left, stage_count * pixels / GPU_PIXELS_PER_SECOND) >= MIN_SECONDS_TO_COMPILE


def fit_image_size(listing: Listing, max_side: int, *, is_square: bool) -> Size:
    """Return the largest size up to `max_side` at which the images fit in memory."""
    size = listing.get_size_within(max_side)
    if not is_square:
        return size
    side = max(size)
    while side > _SIDE_STEP and not listing.fits_in_memory((side, side)):
        side = (side - 1) // _SIDE_STEP * _SIDE_STEP
    return side, side


def get_image_sizes(spec: Spec) -> dict[str, Size]:
    return {role: data.size for role, (data, _) in spec.tasks.items() if data.size}


def _compute_distance(shape: BatchShape, other: BatchShape) -> tuple[float, int]:
    """Return a sort key: the log ratio of the image areas, then the batch size difference."""
    return abs(math.log(shape[0] * shape[1] / (other[0] * other[1]))), abs(shape[2] - other[2])
