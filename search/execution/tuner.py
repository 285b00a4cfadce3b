"""Ray Tune, run in a background thread so that its workers start while the driver prepares."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import ray
from ray import tune
from ray.exceptions import OutOfMemoryError, RayError
from threadpoolctl import threadpool_limits

from search.cluster.connection import RAY_LOG, redirect_output
from search.cluster.worker_pool import WorkerPool
from search.errors import SearchFailed
from search.execution.coordinator import TrialCoordinator
from search.execution.events import RunnerFactory
from search.execution.searcher import ChainSearcher, NoPriorityScheduler
from search.execution.trainable import ChainTrainable, Worker
from search.execution.tune_callbacks import CoordinatorCallback, SearchEnded

_POLL_SECONDS = 0.1


class BackgroundTuner:
    """Starts a worker for each slot at once. The workers wait for `run_trials`."""

    def __init__(self, pool: WorkerPool, preloaded_modules: Sequence[str] = ()) -> None:
        self.pool, self._preloaded_modules = pool, preloaded_modules
        self._searcher = ChainSearcher(lambda: pool.slot_count)
        self._callback = CoordinatorCallback(self._searcher, pool)
        self._tuning = ThreadPoolExecutor(1).submit(self._run_until_done)

    def call_on_workers[Result](
        self, function: Callable[[], Result], get_seconds_left: Callable[[], float]
    ) -> list[Result | RayError]:
        """Call `function` concurrently on the workers that have started, once there is one.

        Return each worker's result or error. A worker whose call fails is replaced.
        """

        def wait_until(condition: Callable[[], object]) -> None:
            while not condition():
                if wait([self._tuning], _POLL_SECONDS).done:
                    self._tuning.result()
                if get_seconds_left() <= 0:
                    raise self._create_timeout_error()

        def call_workers(workers: dict[str, Worker], function: Callable[[], Any]) -> list[Any]:
            calls = [worker.actor.call_function.remote(function) for worker in workers.values()]
            wait_until(lambda: not ray.wait(calls, num_returns=len(calls), timeout=0)[1])
            return [*map(_get_result_or_error, calls)]

        with redirect_output(self.pool.scratch_directory / RAY_LOG):
            workers: dict[str, Worker] = {}
            # An empty call returns after a worker's imports, during which others start.
            while not workers or self._searcher.workers.keys() - workers.keys():
                wait_until(lambda: self._searcher.workers)
                call_workers(workers := dict(self._searcher.workers), tuple)
            results = call_workers(workers, function)
        for trial_id, result in zip(workers, results, strict=True):
            if isinstance(result, RayError):
                self._searcher.release_worker(trial_id)
        return results

    def run_trials(self, runner_factory: RunnerFactory, coordinator: TrialCoordinator) -> None:
        """Run trials until the budget is spent, the space is exhausted, or every trial fails."""
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_output(coordinator.run_directory / RAY_LOG),
            threadpool_limits(1, "blas"),  # Idle BLAS threads would spin on the workers' cores.
        ):
            try:
                self._callback.set_job(runner_factory, coordinator)
                self._tuning.result()
            finally:
                self.close()
        if not (coordinator.has_points or self._callback.has_loaded_job):
            raise self._create_timeout_error()

    def close(self) -> None:
        """Stop Tune, and return once it can no longer write to the run."""
        self._callback.is_cancelled = True
        wait([self._tuning])

    def _run_until_done(self) -> None:
        while not self._callback.is_done:
            try:
                self._create_tuner().fit()
            except SearchEnded:
                break
            except tune.TuneError as error:  # It wraps the callback's errors, such as a full disk.
                raise error.__context__ or error from None
            except RuntimeError as error:
                # Tune stops all workers and raises this when Ray kills one for memory.
                if not isinstance(error.__cause__, RayError):
                    raise
                self._requeue_trials()
        if self._searcher.has_reached_start_failure_limit:
            raise SearchFailed(f"No worker could start. {self._callback.last_start_error}")

    def _requeue_trials(self) -> None:
        """Requeue every running chain. Only those that ran out of memory count a failure."""
        for trial_id in list(self._searcher.trial_numbers):
            worker = self._searcher.workers.get(trial_id)
            result = _get_result_or_error(worker.actor.step.remote()) if worker else None
            error = result if isinstance(result, OutOfMemoryError) else None
            self._callback.record_worker_error(trial_id, error)

    def _create_tuner(self) -> tune.Tuner:
        trainable = tune.with_parameters(ChainTrainable, preloaded_modules=self._preloaded_modules)
        resources = tune.PlacementGroupFactory([self.pool.trial_resources.bundle])
        return tune.Tuner(
            tune.with_resources(trainable, resources),
            tune_config=tune.TuneConfig(
                search_alg=self._searcher,
                scheduler=NoPriorityScheduler(),  # type: ignore[no-untyped-call]
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                name=self.pool.scratch_directory.name,
                storage_path=str(self.pool.scratch_directory / "tune"),
                callbacks=[self._callback],
                stop=self._callback,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )

    def _create_timeout_error(self) -> SearchFailed:
        return SearchFailed(
            f"The time budget expired before a worker with {self.pool.trial_resources} was ready. "
            "Increase --time."
        )


def _get_result_or_error(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        return error
