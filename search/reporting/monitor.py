"""The callbacks that update a running search's status file, log, terminal and TensorBoard."""

import math
import time
from collections.abc import Collection
from contextlib import suppress

from search.analysis.points import TrialRecord
from search.execution.callbacks import SearchCallbacks
from search.execution.events import RoundResult
from search.formatting import format_assignments
from search.reporting.progress import ProgressReporter
from search.reporting.snapshot import ProgressTracker
from search.reporting.tensorboard.writer import TensorBoardWriter
from search.runs.status import RunClock
from search.runs.store import RunStore

_REFRESH_SECONDS = 1


class Monitor(SearchCallbacks):
    def __init__(self, store: RunStore, clock: RunClock, progress: ProgressReporter) -> None:
        self._store, self._progress = store, progress
        self._tensorboard = TensorBoardWriter(store, progress.warn_once)
        self._tracker = ProgressTracker(store, clock)
        self._refresh_time = -math.inf

    def on_trial_start(self, trial: TrialRecord) -> None:
        self._progress.log_message(f"Trial {trial.number}: {format_assignments(trial.params)}")

    def on_round_result(self, result: RoundResult, *, is_new: bool) -> None:
        point, objective = result.point, self._store.spec.objective
        if is_new:
            control = f", control {point.control}" if point.control else ""
            self._progress.log_message(
                f"  trial {point.trial} round {point.round:>2}: {objective.get_size(point):>11,} "
                f"{objective.size}, validation {objective.get_score(point):.2%}{control}"
            )
        self._tracker.record_point(point)
        self._tensorboard.add_point(point, result.curves)

    def on_trial_pause(self, number: int) -> None:
        self._progress.log_message(
            f"  trial {number} is paused: further rounds are unlikely to help"
        )

    def on_trial_preemption(self, number: int) -> None:
        self._progress.log_message(f"  trial {number} is requeued to release its worker")

    def on_trial_retry(self, number: int, reason: str) -> None:
        self._progress.print_message(
            f"Trial {number} lost its worker and will be retried. {reason}"
        )

    def on_trial_failure(self, number: int, error: str) -> None:
        summary, _, traceback = error.partition("\n")
        self._progress.print_message(f"Trial {number} failed. {summary}")
        self._progress.print_traceback_once(traceback)

    def on_warning(self, message: str) -> None:
        self._progress.warn_once(message)

    def on_heartbeat(self, running_trials: Collection[int], worker_count: int) -> None:
        if time.monotonic() < self._refresh_time + _REFRESH_SECONDS:
            return
        self._refresh_time = time.monotonic()
        snapshot = self._tracker.take_snapshot(running_trials, worker_count)
        self._store.write_status(
            "running", snapshot.seconds, workers=worker_count, busy_workers=len(running_trials)
        )
        self._progress.show_snapshot(snapshot, self._store)
        self._tensorboard.write_snapshot(snapshot)

    def close(self) -> None:
        self._progress.stop_display()
        with suppress(OSError):  # The final write of the status file reports a full disk.
            self._tensorboard.write_snapshot(self._tracker.take_snapshot((), 0), now=True)
