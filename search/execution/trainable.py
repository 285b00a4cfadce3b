"""The Tune trainable, which runs on each worker. Importing this does not load torch.

Ray evaluates the annotations of its methods, so their names must be imported at run time.
"""

import gc
import importlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray import tune

from lottery.training import TrainingWork
from search.execution.events import RoundResult, Runner, RunnerFactory, TrialEnded

EVENT_KEY, WORK_KEY = "event", "work"
_HEARTBEAT_SECONDS = 2
_FETCH_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Worker:
    """The event of a worker that has no job yet, with which the driver can call it."""

    actor: Any
    node_id: str


@dataclass(frozen=True)
class JobLoaded:
    warning: str | None


type _Event = JobLoaded | RoundResult | TrialEnded


class _Cancelled(Exception):
    """Stops the chain of a trial that has ended."""


class ChainTrainable(tune.Trainable):
    """Runs one chain for each Tune trial, and reports each round as a result.

    It computes in one background thread, so that reporting never blocks training. A second thread
    would start its own OpenMP thread pool.
    """

    def setup(  # type: ignore[override]
        self, config: dict[str, Any], preloaded_modules: Sequence[str]
    ) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._thread.submit(_preload_modules, preloaded_modules)
        self._runner: Runner | None = None
        self._next_event: Future[_Event] | None = None
        self._events: Iterator[RoundResult | TrialEnded] = iter(())
        self._reported_work, self._is_cancelling = TrainingWork(), False

    def call_function(self, function: Callable[[], Any]) -> Any:
        return self._thread.submit(function).result()

    def load_job(self, load_runner_factory: Callable[[], RunnerFactory]) -> None:
        def create_runner() -> JobLoaded:
            self._runner = load_runner_factory().create_runner(self._raise_if_cancelling)
            return JobLoaded(self._runner.warning)

        self._next_event = self._thread.submit(create_runner)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Cancel the previous chain, and start the one in `new_config`."""
        self._is_cancelling = True
        wait([self._next_event] if self._next_event else [])
        self._is_cancelling = False
        assert self._runner
        self._events = self._runner.run_trial(new_config["number"], new_config["params"])
        self._next_event = self._thread.submit(self._compute_next_event)
        return True

    def step(self) -> dict[str, Any]:
        if not (self._runner or self._next_event):
            context = ray.get_runtime_context()
            return {EVENT_KEY: Worker(context.current_actor, context.get_node_id())}
        event = None
        self._next_event = self._next_event or self._thread.submit(self._compute_next_event)
        if wait([self._next_event], _HEARTBEAT_SECONDS).done:
            event, self._next_event = self._next_event.result(), None
        if not self._runner:
            return {EVENT_KEY: event}
        work = self._runner.work - self._reported_work
        self._reported_work += work
        if isinstance(event, RoundResult) and self._runner.prefetches_rounds:
            self._next_event = self._thread.submit(self._compute_next_event)
        return {EVENT_KEY: event, WORK_KEY: work}

    def _compute_next_event(self) -> _Event:
        event = next(self._events)
        if isinstance(event, TrialEnded):
            return event
        # The ticket stays in this node's object store unless the driver fetches it.
        return replace(event, fetch_ticket=partial(_fetch_bytes, ray.put(event.fetch_ticket())))

    def _raise_if_cancelling(self) -> None:
        if self._is_cancelling:
            raise _Cancelled


def _preload_modules(names: Sequence[str]) -> None:
    """Import `names`. A failed import is reported on the module's next use."""
    gc.disable()  # Collections would take a sixth of the import time.
    try:
        for name in names:
            importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _fetch_bytes(reference: Any) -> bytes:
    content: Any = ray.get(reference, timeout=_FETCH_TIMEOUT_SECONDS)
    return bytes(content)
