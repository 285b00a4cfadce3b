"""The driver's handling of trial events, independent of how the trials are executed."""

from pathlib import Path

from lottery.training import TrainingWork
from search.cluster.worker_failures import WorkerFailure
from search.execution.callbacks import SearchCallbacks
from search.execution.events import RoundResult
from search.runs.environments import get_environment, record_environment
from search.runs.status import RunClock
from search.runs.store import RunStore
from search.sampling.sampler import ChainSampler
from search.sampling.trial_queue import TrialQueue


class TrialCoordinator:
    """Forwards each event to the store, the sampler, the trial queue and the callbacks."""

    def __init__(
        self, store: RunStore, sampler: ChainSampler, clock: RunClock, callbacks: SearchCallbacks
    ) -> None:
        self._store, self._sampler, self._clock = store, sampler, clock
        self.callbacks = callbacks
        record_environment(store.directory, get_environment())
        for point in store.points.values():
            sampler.tell(point)
        self.queue = TrialQueue(store.spec, store, sampler)

    @property
    def run_directory(self) -> Path:
        return self._store.directory

    @property
    def has_points(self) -> bool:
        return bool(self._store.points)

    @property
    def is_out_of_time(self) -> bool:
        return self._clock.elapsed_seconds >= self._store.spec.budget.seconds

    def record_trial_start(self, number: int) -> None:
        self.callbacks.on_trial_start(self._store.trials[number])

    def record_work(self, work: TrainingWork) -> None:
        self._store.work += work

    def record_round(self, result: RoundResult) -> bool:
        """Store `result`, and return whether its trial continues."""
        store, point = self._store, result.point
        is_new = store.add_point(point, result.fetch_ticket, result.details)
        self.callbacks.on_round_result(result, is_new=is_new)
        self.queue.record_round(point.trial, point.round)
        if is_new:
            self._sampler.tell(point)
            if result.environment:
                record_environment(store.directory, result.environment, [point.trial])
        # A trial is not paused at another trial's point, so it can extend a paused chain.
        is_own_point = store.points[point.ticket].trial == point.trial
        if is_own_point and self._sampler.should_pause(point, store.trials):
            store.end_trial(point.trial, None, paused=True)
            self.callbacks.on_trial_pause(point.trial)
            return False
        return True

    def record_preemption(self, number: int) -> None:
        self.queue.requeue_trial(number)
        self.callbacks.on_trial_preemption(number)

    def record_worker_failure(self, number: int, failure: WorkerFailure) -> None:
        """Requeue trial `number`, or end it if it has reached its retry limit."""
        if self.queue.retry_trial(number, with_node=failure.is_node_failure):
            self.callbacks.on_trial_retry(number, failure.message)
        else:
            self.record_trial_end(number, failure.message)

    def record_trial_end(self, number: int, error: str | None) -> None:
        self._store.end_trial(number, error)
        if error:
            self.callbacks.on_trial_failure(number, error)
