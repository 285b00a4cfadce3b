"""A search from start to end."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from lottery.data import Listing
from lottery.storage import is_disk_full
from search.analysis.shortfall import describe_shortfall
from search.errors import SearchFailed
from search.execution.coordinator import TrialCoordinator
from search.execution.executor import Executor, ExecutorFactory
from search.formatting import format_duration, pluralize
from search.preparation.context import PreparedSearch, SearchContext
from search.preparation.dispatch import prepare_search
from search.reporting.monitor import Monitor
from search.reporting.progress import ProgressReporter
from search.reporting.tensorboard.plot_writer import PlotWriter
from search.runs.code_edits import list_retriable_trials, validate_code_edits
from search.runs.location import RunLocation
from search.runs.pending import publish_pending_run, track_pending_run
from search.runs.run_lock import lock_run
from search.runs.status import RunClock, describe_error
from search.runs.store import RunStore
from search.sampling.sampler import ChainSampler
from search.spec.schedule import should_compile
from search.spec.schema import Spec


def run_search(
    spec: Spec,
    listings: Mapping[str, Listing],
    run_directory: Path,
    start_executor: ExecutorFactory,
    start_time: float,
    location: RunLocation | None = None,
) -> None:
    """Start or resume the run in `run_directory`, which may be the working copy of `location`.

    `start_time` is from `time.monotonic`.
    """
    with _translate_disk_full(run_directory), lock_run(run_directory):
        clock = RunClock(run_directory, start_time)
        progress = ProgressReporter(clock)
        # The executor starts on first use, so that most input errors do not wait for Ray.
        get_executor = cache(lambda: start_executor(spec.cluster, progress.print_message))

        context = SearchContext(
            listings=listings,
            run_directory=run_directory,
            get_executor=get_executor,
            clock=clock,
            print_message=progress.print_message,
            on_worker_wait=lambda: publish_pending_run(run_directory, spec),
        )
        edited = validate_code_edits(spec, context.stored, run_directory) if context.stored else []
        with track_pending_run(run_directory):
            prepared = prepare_search(spec, context)
        from search.reporting.plan import describe_plan  # It imports torch.

        store = RunStore(run_directory, prepared.spec, prepared.manifest, prepared.datasets)
        progress.set_log_directory(run_directory)
        networks = prepared.job.networks.values()
        for line in describe_plan(store, networks, prepared.tasks, location or run_directory):
            progress.print_message(line)
        if edited:
            numbers = list_retriable_trials(store.trials, spec, edited)
            store.reopen_trials(numbers, clock.previous_seconds)
            trial_count = pluralize(len(numbers), "failed trial")
            retries = f", so {trial_count} will run again" if numbers else ""
            progress.print_message(f"The code of {', '.join(edited)} has changed{retries}.")

        if spec.budget.is_spent(store.ended_count, clock.previous_seconds):
            progress.print_message(
                "The budget is spent. A larger --time or --trials extends the run."
            )
            with _track_status(store, lambda: clock.previous_seconds):
                # The previous driver may have been killed before it wrote its final plots.
                PlotWriter(store, progress.warn_once).update_plots(now=True)
        else:
            with _track_status(store, lambda: clock.elapsed_seconds):
                _run_trials(prepared, store, get_executor(), clock, progress)


def _run_trials(
    prepared: PreparedSearch,
    store: RunStore,
    executor: Executor,
    clock: RunClock,
    progress: ProgressReporter,
) -> None:
    spec = prepared.spec
    job, network = prepared.job, next(iter(prepared.job.networks.values()))
    if stage_count := prepared.compilable_stage_count:
        stages_per_worker = stage_count * (spec.budget.trials or math.inf) / executor.slot_count
        seconds_left = spec.budget.seconds - clock.elapsed_seconds
        compile = should_compile(prepared.tasks.values(), stages_per_worker, seconds_left)
        job = replace(job, compile=compile)
    sampler = ChainSampler(
        spec,
        len(prepared.datasets["target"].classes),
        optimizer=prepared.tasks.get("source", prepared.tasks["target"]).recipe.optimizer,
        # The sampler skips parameters that prune nothing, which are all that an update has.
        start_keep_ratio=math.inf if spec.update else network.kept_count / network.prunable_count,
        screening_macs=prepared.screening_macs,
    )
    with closing(Monitor(store, clock, progress)) as monitor:
        executor.run_trials(job, TrialCoordinator(store, sampler, clock, monitor))
    if not (spec.budget.is_spent(store.ended_count, clock.elapsed_seconds) or store.common_failure):
        progress.print_message("The search space is exhausted.")


@contextmanager
def _track_status(store: RunStore, get_seconds: Callable[[], float]) -> Iterator[None]:
    """Write the run's state before and after the block, and raise if the run has no result."""
    state, message = "failed", None
    store.write_status("running", get_seconds())
    try:
        yield
        if store.common_failure:
            raise SearchFailed(f"Every trial failed. {store.common_failure}")
        if not store.points:
            raise SearchFailed(
                f"The time budget of {format_duration(store.spec.budget.seconds)} expired before "
                "round 0 completed. Increase --time."
            )
        if store.spec.limits and not store.front:
            raise SearchFailed(describe_shortfall(store.points.values(), store.spec.limits))
        state = "finished"
    except KeyboardInterrupt:
        state = "interrupted"
        raise
    except Exception as error:
        message = describe_error(error)
        raise
    finally:
        store.write_status(state, get_seconds(), error=message)


@contextmanager
def _translate_disk_full(run_directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise SearchFailed(
            f"The disk is full: cannot write {error.filename or run_directory}. The stored results "
            "are intact. Free some space, then run the same command to resume."
        ) from error
