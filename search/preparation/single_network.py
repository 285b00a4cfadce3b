"""Preparing a search of one network, whose image size and epochs are fitted to the time."""

from collections.abc import Callable, Mapping
from pathlib import Path

import lottery
from lottery.data import Dataset, read_format1_data, separate_datasets
from lottery.errors import InputError
from lottery.network import Network
from lottery.training import Recipe, StepTimings, Task
from search.formatting import format_duration
from search.preparation.backbones import open_spec_network
from search.preparation.context import (
    PreparedSearch,
    SearchContext,
    create_job,
    create_manifest,
    validate_chain_length,
    validate_rewinds,
)
from search.preparation.limits import exclude_oversized_backbones
from search.runs.manifest import Manifest, Timing
from search.runs.resume import adopt_stored_schedule
from search.runs.status import RunClock
from search.spec.params import get_settings
from search.spec.schedule import BatchShape, SchedulePlanner, Size, get_image_sizes
from search.spec.schema import Spec
from search.spec.space import Space


def prepare_single_network_search(spec: Spec, context: SearchContext) -> PreparedSearch:
    listings, stored, run_directory = context.listings, context.stored, context.run_directory
    get_executor, clock, print_message = context.get_executor, context.clock, context.print_message
    network = open_spec_network(spec)
    spec = spec.with_network_defaults(network)
    space = Space(spec.space)
    validate_chain_length(network, space, print_message)
    planner = _create_planner(spec, network, context)

    def decode_datasets(sizes: Mapping[str, Size]) -> dict[str, Dataset]:
        for size in sizes.values():
            network.architecture.validate_input_size(size)
        class_count, size = len(listings["target"].classes), sizes["target"]
        network.validate_user_code(class_count, size)
        if not context.is_rebuilding:
            exclude_oversized_backbones(
                spec, {None: network}, {None: size}, class_count, print_message
            )
        if not stored:
            get_executor()  # The workers start while this process decodes.
        return _decode_datasets(sizes, network, context)

    def get_seconds_to_fit() -> float:
        return spec.budget.seconds_to_fit - clock.elapsed_seconds

    if stored:
        spec = _restore_schedule(planner, stored, run_directory, print_message)
        datasets = decode_datasets(get_image_sizes(spec))
    else:
        datasets = decode_datasets(planner.fix_sizes(get_seconds_to_fit))
        spec = planner.fit_schedule(get_seconds_to_fit)
        if planner.timings:
            _validate_time_budget(spec, planner, clock, print_message)

    tasks = {role: Task(datasets[role], recipe) for role, (_, recipe) in spec.tasks.items()}
    validate_rewinds(space, tasks.get("source", tasks["target"]))
    timings = [Timing(shape=shape, pace=timing) for shape, timing in planner.timings.items()]
    return PreparedSearch(
        spec=spec,
        manifest=create_manifest(spec, datasets, network.fingerprint, timings, context),
        job=create_job(spec, {None: network}, {None: datasets["target"]}, datasets.get("source")),
        tasks=tasks,
        compilable_stage_count=len(planner.stage_densities),
    )


def _create_planner(spec: Spec, network: Network, context: SearchContext) -> SchedulePlanner:
    architecture = network.architecture
    settings = get_settings(Space(spec.space).get_best_known_params(spec.optimizer))
    kept_counts = [network.kept_count, *network.compute_kept_counts(settings)]
    stage_densities = [
        (kept_count + network.frozen_nonzero_count) / network.prunable_count
        for round_index, kept_count in enumerate(kept_counts)
        for _ in spec.search.list_round_networks(round_index)
    ] * spec.search.replicates

    def measure_timings(shape: BatchShape, recipe: Recipe) -> StepTimings | None:
        architecture.validate_input_size(shape[:2])
        executor = context.get_executor()
        context.on_worker_wait()
        return executor.measure_timings(
            architecture,
            shape,
            recipe,
            settings,
            lambda: spec.budget.seconds - context.clock.elapsed_seconds,
        )

    return SchedulePlanner(
        spec, context.listings, stage_densities, measure_timings, architecture.get_nearest_size
    )


def _decode_datasets(
    sizes: Mapping[str, Size], network: Network, context: SearchContext
) -> dict[str, Dataset]:
    """Return each role's data, such that nothing is trained on the target's val and test images."""
    is_format1 = context.stored and context.stored.format == 1
    read_data = read_format1_data if is_format1 else lottery.read_data
    datasets = {
        role: read_data(context.listings[role], size, context.report_decoding(role))
        for role, size in sizes.items()
    }
    target, source = separate_datasets(
        datasets["target"], datasets.get("source"), network.start_card
    )
    return datasets | {"target": target} | ({"source": source} if source else {})


def _restore_schedule(
    planner: SchedulePlanner,
    stored: Manifest,
    run_directory: Path,
    print_message: Callable[[str], None],
) -> Spec:
    """Return the planner's spec with the schedule of the stored run."""
    spec = adopt_stored_schedule(planner.spec, stored, run_directory)
    planner.timings = {timing.shape: timing.pace for timing in stored.timings}
    seconds = spec.budget.seconds_to_fit
    if planner.timings and seconds > Spec.model_validate(stored.spec).budget.seconds_to_fit:
        affordable = planner.select_schedule(seconds)
        if planner.estimate_seconds(affordable) > planner.estimate_seconds(spec):
            print_message(
                "This budget allows a longer schedule or larger images, but a run keeps its "
                "schedule. To fit a new one, give --out a new directory."
            )
    return spec


def _validate_time_budget(
    spec: Spec, planner: SchedulePlanner, clock: RunClock, print_message: Callable[[str], None]
) -> None:
    """Report the estimated duration of trial 0, and raise if not even its first stage fits."""
    budget, trial_seconds = spec.budget, planner.estimate_seconds(spec)
    seconds_left = budget.seconds_to_fit - clock.elapsed_seconds
    if budget.time and planner.estimate_seconds(spec, 1) > seconds_left:
        raise InputError(
            f"--time {budget.time} is too short to train one network on these workers. With the "
            "shortest schedule, trial 0 would end at "
            f"{format_duration(clock.elapsed_seconds + trial_seconds)}. Increase --time."
        )
    print_message(f"Fitted the schedule: trial 0 should take {format_duration(trial_seconds)}.")
    if budget.time and trial_seconds > seconds_left:
        print_message("Warning: that exceeds the remaining time. The front will be partial.")
