"""The executor that times steps on Ray workers, and runs trials on them with Ray Tune."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ray
import torch
from ray.exceptions import RayError

from lottery.job_limits import count_granted_cores
from lottery.models import Architecture
from lottery.pruning import Settings
from lottery.stages import measure_step_timings
from lottery.training import Recipe, StepTimings, diagnose_gpu
from search.cluster.remote_cache import RemoteCache
from search.cluster.resources import TrialResources
from search.cluster.worker_failures import classify_failure
from search.errors import SearchFailed
from search.execution.chain_runner import ChainJob, ChainRunner
from search.execution.coordinator import TrialCoordinator
from search.execution.tuner import BackgroundTuner
from search.sampling.trial_queue import MAX_ATTEMPTS
from search.spec.schedule import BatchShape


class RayExecutor:
    def __init__(self, tuner: BackgroundTuner) -> None:
        self._tuner, self._pool = tuner, tuner.pool

    @property
    def slot_count(self) -> int:
        return self._pool.slot_count

    @property
    def has_gpus(self) -> bool:
        return bool(self._pool.trial_resources.gpus)

    def measure_timings(
        self,
        architecture: Architecture,
        shape: BatchShape,
        recipe: Recipe,
        settings: Settings,
        get_seconds_left: Callable[[], float],
    ) -> StepTimings | None:
        """Return the slowest worker's timings. All are timed at once, as they train at once."""
        arguments = architecture, shape, recipe, settings, self._pool.trial_resources
        measure = partial(measure_timings_on_worker, *arguments)
        for _ in range(MAX_ATTEMPTS):
            results = self._tuner.call_on_workers(measure, get_seconds_left)
            failures = [classify_failure(error) for error in results if isinstance(error, RayError)]
            if any(failure.is_out_of_memory for failure in failures):
                return None
            if timings := [result for result in results if isinstance(result, StepTimings)]:
                return max(timings, key=lambda timing: timing.train)
        raise SearchFailed(
            f"Timing a training step failed {MAX_ATTEMPTS} times. {failures[0].message}"
        )

    def run_trials(self, job: ChainJob, coordinator: TrialCoordinator) -> None:
        factory = ChainRunnerFactory(job, self._pool.cache, self._pool.trial_resources)
        self._tuner.run_trials(factory, coordinator)


@dataclass(frozen=True)
class ChainRunnerFactory:
    """The inputs of a Ray worker's `ChainRunner`. Ray sends them to each node once."""

    job: ChainJob
    cache: RemoteCache
    resources: TrialResources

    def create_runner(self, on_step: Callable[[], None]) -> ChainRunner:
        runner = ChainRunner(self.job, self.cache, _configure_device(self.resources), on_step)
        if self.resources.gpus:
            runner.prefetches_rounds = True  # A CPU worker may share its cores with the driver.
            if problem := diagnose_gpu():
                runner.warning = f"A worker cannot use its GPU, so it trains on its CPUs. {problem}"
        gc.freeze()  # Otherwise every full collection traverses all of torch's objects.
        return runner


def measure_timings_on_worker(
    architecture: Architecture,
    shape: BatchShape,
    recipe: Recipe,
    settings: Settings,
    resources: TrialResources,
) -> StepTimings:
    device = _configure_device(resources)
    timings = measure_step_timings(
        architecture, shape[:2], shape[2], device, settings=settings, recipe=recipe
    )
    # This process trains next, and sizes its device data by the memory that is free.
    gc.collect()
    torch.cuda.empty_cache()
    return timings


def _configure_device(resources: TrialResources) -> str:
    """Limit this worker to its share of the node's CPUs and GPU, and return the device's name."""
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    torch.set_num_threads(resources.count_threads(node, count_granted_cores()))
    if not resources.gpus or diagnose_gpu():
        return "cpu"
    torch.cuda.set_per_process_memory_fraction(float(resources.gpus))
    return "cuda"
