"""The interface through which the driver runs work. Importing this loads neither Ray nor torch."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Protocol

from lottery.models import import_timm_without_dynamo
from search.cluster.connection import open_connection

if TYPE_CHECKING:
    from lottery.models import Architecture
    from lottery.pruning import Settings
    from lottery.training import Recipe, StepTimings
    from search.execution.chain_runner import ChainJob
    from search.execution.coordinator import TrialCoordinator
    from search.spec.schedule import BatchShape
    from search.spec.schema import ClusterSpec

_WORKER_MODULES = ("search.execution.ray_executor", "lottery.chain")
"""The modules that a worker imports while the driver prepares the search."""


class Executor(Protocol):
    """The workers that time training steps and run trials."""

    @property
    def slot_count(self) -> int:
        """The number of trials that run concurrently."""

    @property
    def has_gpus(self) -> bool:
        """Whether each trial reserves a GPU, or a fraction of one."""

    def measure_timings(
        self,
        architecture: Architecture,
        shape: BatchShape,
        recipe: Recipe,
        settings: Settings,
        get_seconds_left: Callable[[], float],
    ) -> StepTimings | None:
        """Time a training step on the workers that will train, or return None if out of memory."""

    def run_trials(self, job: ChainJob, coordinator: TrialCoordinator) -> None:
        """Run the trials of `coordinator.queue` until none remains or the time expires."""


type ExecutorFactory = Callable[[ClusterSpec, Callable[[str], None]], Executor]
"""A function that starts an executor, given the spec's `cluster` and a message callback."""


@contextmanager
def open_ray_backend(address: str | None) -> Iterator[ExecutorFactory]:
    """Yield the factory of executors on the Ray at `address`, or on a private one for None."""
    with open_connection(address) as connection, ExitStack() as cleanup:

        def start_executor(cluster: ClusterSpec, print_message: Callable[[str], None]) -> Executor:
            if not address:  # The private Ray takes as long to start.
                importlib.import_module("torch")
            from search.cluster.worker_pool import WorkerPool
            from search.execution.tuner import BackgroundTuner

            connection.join_cluster()
            pool = WorkerPool(cluster, connection, print_message)
            tuner = cleanup.enter_context(closing(BackgroundTuner(pool, _WORKER_MODULES)))
            # Last, so that the workers import the training code while this process does.
            import_timm_without_dynamo()
            # The driver only measures networks. More threads would spin while the cores are busy.
            importlib.import_module("torch").set_num_threads(1)
            from search.execution.ray_executor import RayExecutor

            return RayExecutor(tuner)

        yield start_executor
