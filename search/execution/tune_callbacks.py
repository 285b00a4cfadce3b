"""The Tune callbacks that forward results and errors to the coordinator, and end the search."""

import pickle
import threading
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayError
from ray.tune.experiment import Trial

from search.cluster.worker_failures import NODE_FAILURE, classify_failure
from search.cluster.worker_pool import WorkerPool
from search.execution.coordinator import TrialCoordinator
from search.execution.events import RoundResult, RunnerFactory, TrialEnded
from search.execution.searcher import ChainSearcher
from search.execution.trainable import EVENT_KEY, WORK_KEY, JobLoaded, Worker

_IDLE_POLL_SECONDS = 0.1
"""The interval between the results of workers that wait for the job."""


class SearchEnded(BaseException):
    """Exits Tune immediately. Its normal shutdown waits for each worker and reads each trial."""


class CoordinatorCallback(tune.Callback, tune.Stopper):
    """Runs in Tune's thread. Until `set_job` is called, it only records the workers that start."""

    def __init__(self, searcher: ChainSearcher, pool: WorkerPool) -> None:
        self._searcher, self._pool = searcher, pool
        self._has_job = threading.Event()
        self.is_cancelled = self.has_loaded_job = False
        self.last_start_error = ""
        """The cause of the most recent failure to start a worker."""

    @property
    def is_done(self) -> bool:
        is_out_of_time = self._has_job.is_set() and self._coordinator.is_out_of_time
        return self.is_cancelled or is_out_of_time or self._searcher.is_done

    def set_job(self, runner_factory: RunnerFactory, coordinator: TrialCoordinator) -> None:
        self._load_runner_factory = partial(ray.get, ray.put(runner_factory))
        self._coordinator, self._searcher.queue = coordinator, coordinator.queue
        self._has_job.set()

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Record `result`, and return whether to stop its trial.

        Tune calls its stopper before `on_trial_result`, so results are recorded here.
        """
        searcher = self._searcher
        event = result.pop(EVENT_KEY)  # Otherwise Tune retains a reference to every ticket.
        if trial_id not in searcher.trial_numbers:  # Its worker has been released.
            return False
        if WORK_KEY in result:
            self._coordinator.record_work(result.pop(WORK_KEY))
        number = searcher.trial_numbers.get(trial_id)
        match event:
            case Worker():
                searcher.workers[trial_id] = event
                if self._has_job.wait(_IDLE_POLL_SECONDS):
                    event.actor.load_job.remote(self._load_runner_factory)
            case JobLoaded(warning=warning):
                self.has_loaded_job = True
                if warning:
                    self._coordinator.callbacks.on_warning(warning)
                if number is not None:  # Tune gave this trial a new worker.
                    self._coordinator.record_preemption(number)
                self._start_next_chain(trial_id, is_first=True)
            case RoundResult() if not self._record_round(event):
                return self._start_next_chain(trial_id)
            case TrialEnded(error=error) if number is not None:
                self._coordinator.record_trial_end(number, error)
                return self._start_next_chain(trial_id)
        return False

    def stop_all(self) -> bool:
        return False

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        if path := trial.pickled_error_file:
            error = pickle.loads(Path(path).read_bytes())
        else:  # Tune keeps only the text of other errors, whose summary follows a header line.
            error = RayError(*Path(trial.error_file).read_text().splitlines()[1:2])
        self.record_worker_error(trial.trial_id, error)

    def record_worker_error(self, trial_id: str, error: Exception | None) -> None:
        """Requeue the chain of a lost worker. `error` is None if another worker caused the loss."""
        searcher = self._searcher
        is_released = trial_id not in searcher.trial_numbers
        number, worker = searcher.trial_numbers.get(trial_id), searcher.workers.get(trial_id)
        searcher.release_worker(trial_id)
        if is_released or (worker and not self._has_job.is_set()):  # As when a timing fails.
            return
        if error is None:
            if number is not None:
                self._coordinator.record_preemption(number)
            return
        failure = classify_failure(error, worker.node_id if worker else None)
        if number is not None:
            self._coordinator.record_worker_failure(number, failure)
            return
        searcher.record_failed_start()
        if failure.message != self.last_start_error:
            self._pool.print_message(f"Warning: A worker could not start. {failure.message}")
        self.last_start_error = failure.message

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if self.is_done:
            raise SearchEnded
        self._pool.report_waiting(not (self._searcher.workers or self._searcher.running_numbers))
        if self._has_job.is_set():
            numbers = self._searcher.running_numbers
            self._coordinator.callbacks.on_heartbeat(numbers, self._pool.slot_count)

    def __getstate__(self) -> None:
        """Pickle no state: Tune would copy every point into a checkpoint that is never restored."""

    def _record_round(self, result: RoundResult) -> bool:
        """Record `result`, and return whether its trial keeps its worker."""
        number = result.point.trial
        try:
            continues = self._coordinator.record_round(result)
        except RayError:  # The ticket could not be fetched from the worker's node.
            self._coordinator.record_worker_failure(number, NODE_FAILURE)
            return False
        if continues and len(self._searcher.running_numbers) > self._pool.slot_count:
            self._coordinator.record_preemption(number)
            return False
        return continues

    def _start_next_chain(self, trial_id: str, *, is_first: bool = False) -> bool:
        """Give the worker of `trial_id` a chain and return True, or release it."""
        searcher = self._searcher
        del searcher.trial_numbers[trial_id]
        if self._coordinator.is_out_of_time or not (trial := searcher.take_trial()):
            searcher.release_worker(trial_id)
            return False
        self._coordinator.record_trial_start(trial.number)
        (searcher.start_first_chain if is_first else searcher.queue_next_chain)(trial_id, trial)
        return True
