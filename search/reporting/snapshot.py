"""Snapshots of a running search's throughput and remaining time."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from search.analysis.points import Point, TrialRecord
from search.runs.status import RunClock
from search.runs.store import RunStore

_THROUGHPUT_WINDOW_SECONDS = 20


@dataclass(frozen=True)
class ProgressSnapshot:
    seconds: float
    """The run's elapsed time, over all invocations."""
    seconds_left: float | None
    """The remaining time, or None until it can be estimated."""
    is_estimate: bool
    worker_count: int
    running_trials: list[tuple[TrialRecord, int]]
    """Each running trial, with the index of its current round."""
    images_per_second: float


class ProgressTracker:
    def __init__(self, store: RunStore, clock: RunClock) -> None:
        self._store, self._clock = store, clock
        self._image_counts: deque[tuple[float, int]] = deque()
        """Recent samples of the elapsed seconds and the number of images trained."""
        self._latest_points: dict[int, Point] = {}
        self._training_start: tuple[float, float] | None = None
        """The elapsed seconds and the completed trials when the first trial started."""

    def record_point(self, point: Point) -> None:
        self._latest_points[point.trial] = point

    def take_snapshot(self, running_trials: Collection[int], worker_count: int) -> ProgressSnapshot:
        seconds = self._clock.elapsed_seconds
        trials = [self._store.trials[number] for number in sorted(running_trials)]
        time_limit = max(0, self._store.spec.budget.seconds - seconds)
        estimate = self._estimate_remaining_seconds(trials, seconds)
        seconds_left = min(time_limit, estimate)
        return ProgressSnapshot(
            seconds=seconds,
            seconds_left=seconds_left if seconds_left < math.inf else None,
            is_estimate=estimate < time_limit,
            worker_count=worker_count,
            running_trials=[(trial, self._get_current_round(trial)) for trial in trials],
            images_per_second=self._measure_throughput(seconds),
        )

    def _get_current_round(self, trial: TrialRecord) -> int:
        point = self._latest_points.get(trial.number)
        return point.round + 1 if point else 0

    def _estimate_remaining_seconds(self, trials: list[TrialRecord], seconds: float) -> float:
        """Return the time that the remaining trials will take, or infinity if it is unknown."""
        completed = self._store.ended_count + sum(
            self._estimate_completed_fraction(trial) for trial in trials if not trial.ended
        )
        if trials and not self._training_start:
            self._training_start = seconds, completed
        trial_budget = self._store.spec.budget.trials
        if not (trial_budget and self._training_start):
            return math.inf
        start_seconds, start_completed = self._training_start
        if completed <= start_completed:
            return math.inf
        seconds_per_trial = (seconds - start_seconds) / (completed - start_completed)
        return max(0, trial_budget - completed) * seconds_per_trial

    def _estimate_completed_fraction(self, trial: TrialRecord) -> float:
        if (point := self._latest_points.get(trial.number)) is None:
            return 0
        # Each round keeps the same fraction, so the log of the keep ratio is linear in the round.
        log_ratio = math.log(float(point.params["keep_ratio"]))
        final_log_ratio = math.log(float(trial.params["keep_ratio"]))
        if not (point.round and log_ratio):
            return 0
        round_count = point.round * final_log_ratio / log_ratio
        return min(1, (point.round + 1) / (round_count + 1))

    def _measure_throughput(self, seconds: float) -> float:
        samples = self._image_counts
        samples.append((seconds, self._store.work.images))
        while len(samples) > 2 and samples[1][0] < seconds - _THROUGHPUT_WINDOW_SECONDS:
            samples.popleft()
        (first_seconds, first_count), (_, last_count) = samples[0], samples[-1]
        duration = seconds - first_seconds
        return (last_count - first_count) / duration if duration > 0 else 0
