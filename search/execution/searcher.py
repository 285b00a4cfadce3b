"""The Tune searcher, which keeps one Tune trial on each worker slot."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import ray
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from search.analysis.points import TrialRecord
from search.execution.trainable import Worker
from search.sampling.trial_queue import MAX_ATTEMPTS, TrialQueue

RESTART_BACKOFF_SECONDS = 30
"""The delay before a worker that failed to start is replaced, if other workers are running."""


class ChainSearcher(Searcher):
    """Suggests the next chain for a worker that is free, and an empty config for an empty slot.

    A trial with an empty config receives its chain once its worker has loaded the job. Waiting for
    the data or a node, or a node that fails to start workers, therefore consumes no chain.
    """

    def __init__(self, get_slot_count: Callable[[], int]) -> None:
        super().__init__()
        self._get_slot_count = get_slot_count
        self.queue: TrialQueue | None = None
        """None until the search has been prepared."""
        self.trial_numbers: dict[str, int | None] = {}
        """The number of each live Tune trial by its ID, or None until it has a chain."""
        self.workers: dict[str, Worker] = {}
        """The worker of each live Tune trial by its ID, once that has started."""
        self._next_chains: deque[tuple[TrialRecord, Worker]] = deque()
        self._failed_start_count = 0
        """The consecutive failed starts while no chain was running."""
        self._backoff_deadlines: deque[float] = deque()

    @property
    def running_numbers(self) -> list[int]:
        numbers = [number for number in list(self.trial_numbers.values()) if number is not None]
        return numbers + [trial.number for trial, _ in self._next_chains]

    @property
    def has_reached_start_failure_limit(self) -> bool:
        has_workers = bool(self.workers or self._next_chains)
        return self._failed_start_count >= MAX_ATTEMPTS and not has_workers

    @property
    def is_done(self) -> bool:
        if self.has_reached_start_failure_limit and not self.trial_numbers:
            return True
        return self._remaining_count <= 0 and not self.running_numbers

    @property
    def _remaining_count(self) -> float:
        return self.queue.remaining_count if self.queue else math.inf

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        if self._next_chains:
            trial, self.workers[trial_id] = self._next_chains.popleft()
            return self._assign_chain(trial_id, trial)
        deadlines = self._backoff_deadlines
        while deadlines and (deadlines[0] < time.monotonic() or not self.workers):
            deadlines.popleft()
        used_slot_count = len(self.trial_numbers) + len(deadlines)
        if (
            used_slot_count >= self._get_slot_count()
            or used_slot_count - len(self.running_numbers) >= self._remaining_count
            or self.has_reached_start_failure_limit
        ):
            return None
        self.trial_numbers[trial_id] = None
        return {}

    def take_trial(self) -> TrialRecord | None:
        """Return the trial for a free worker, or None if that worker is not needed."""
        assert self.queue
        has_free_slot = len(self.running_numbers) < self._get_slot_count()
        return self.queue.take_trial() if has_free_slot else None

    def start_first_chain(self, trial_id: str, trial: TrialRecord) -> None:
        self._failed_start_count = 0
        self.workers[trial_id].actor.reset_config.remote(self._assign_chain(trial_id, trial))

    def queue_next_chain(self, trial_id: str, trial: TrialRecord) -> None:
        """Make `trial` the next suggestion, for the worker of `trial_id`, which is ending."""
        self._next_chains.append((trial, self.workers.pop(trial_id)))

    def release_worker(self, trial_id: str) -> None:
        """Forget a Tune trial, and kill its worker. Tune would keep an idle one, and its GPU."""
        self.trial_numbers.pop(trial_id, None)
        if worker := self.workers.pop(trial_id, None):
            ray.kill(worker.actor)

    def record_failed_start(self) -> None:
        self._failed_start_count += not self.running_numbers
        self._backoff_deadlines.append(time.monotonic() + RESTART_BACKOFF_SECONDS)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """Do nothing: the sampler has been told of each round."""

    def save(self, checkpoint_path: str) -> None:
        """Save nothing: a search resumes from its journal, never from Tune's checkpoint."""

    def __getstate__(self) -> None:
        """Pickle no state, for the same reason as `save`."""

    def _assign_chain(self, trial_id: str, trial: TrialRecord) -> dict[str, Any]:
        self.trial_numbers[trial_id] = trial.number
        return {"number": trial.number, "params": trial.params}


class NoPriorityScheduler(FIFOScheduler):
    """Lets a free worker run the Tune trial that was suggested for it.

    By default, Tune gives the worker to its oldest pending trial, and kills the worker that was
    starting for that trial.
    """

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        return None
