"""The inputs and the result of preparing a search, and the steps that every kind shares."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from lottery.data import Dataset, Listing, list_data
from lottery.pruning import Settings
from search.execution.executor import Executor
from search.formatting import create_decoding_reporter
from search.run_layout import MANIFEST_FILE
from search.runs.manifest import RUN_FORMAT, Manifest, Timing, read_manifest
from search.runs.resume import validate_same_content
from search.runs.status import RunClock
from search.spec.params import EPOCHS_KEY, Backbone
from search.spec.schema import Spec
from search.spec.space import Choice, Space
from search.spec.user_code import list_worker_references

if TYPE_CHECKING:  # The driver starts the workers before it imports torch.
    from lottery.network import Network
    from lottery.training import Task
    from search.execution.chain_runner import ChainJob


@dataclass(frozen=True, kw_only=True)
class SearchContext:
    """What preparing a search reads besides its spec. Preparing writes nothing to the run."""

    listings: Mapping[str, Listing]
    """The data of each role: "target", and "source" if the spec has one."""
    run_directory: Path
    get_executor: Callable[[], Executor]
    clock: RunClock
    print_message: Callable[[str], None]
    on_worker_wait: Callable[[], None] = lambda: None
    """Called before preparation blocks on a worker, whose node may not have started yet."""
    is_rebuilding: bool = False
    """Whether only one stored point is computed again. That point may exceed the limits."""

    @cached_property
    def stored(self) -> Manifest | None:
        """The manifest of the run that is resumed."""
        is_run = (self.run_directory / MANIFEST_FILE).exists()
        return read_manifest(self.run_directory) if is_run else None

    def report_decoding(self, role: str) -> Callable[[int, int], None]:
        """Print that the data of `role` is being decoded, and return a progress callback."""
        self.print_message(f"Decoding {len(self.listings[role].entries):,} {role} images")
        return create_decoding_reporter(self.print_message)


@dataclass(frozen=True, kw_only=True)
class PreparedSearch:
    """The validated inputs of a search's trials."""

    spec: Spec
    """The spec with its defaults and its fitted schedule."""
    manifest: Manifest
    job: ChainJob
    tasks: Mapping[str, Task]
    """The task of each role in a chain with the best known parameters."""
    compilable_stage_count: int = 0
    """The stages of that chain's trial that one compiled step would serve. A backbone has too
    few to repay its compilation."""
    screening_macs: Mapping[Backbone, int] = field(default_factory=dict)
    """The multiply-adds of each network and image size that can be screened."""

    @property
    def datasets(self) -> dict[str, Dataset]:
        return {role: task.data for role, task in self.tasks.items()}


def list_spec_data(spec: Spec, run_directory: Path) -> dict[str, Listing]:
    """List the data of each role. A stored run of format 1 is listed as it was then."""
    is_run = os.path.isfile(run_directory / MANIFEST_FILE)  # noqa: PTH113 (it never raises)
    is_format1 = is_run and read_manifest(run_directory).format == 1
    return {
        role: list_data(task.data, is_format1=is_format1) for role, (task, _) in spec.tasks.items()
    }


def create_job(
    spec: Spec,
    networks: Mapping[str | None, Network],
    targets: Mapping[int | None, Dataset],
    source: Dataset | None,
) -> ChainJob:
    from lottery.training import Task
    from search.execution.chain_runner import ChainJob

    space = Space(spec.space)
    rewind, epochs = space.dimensions["rewind"], space.dimensions.get(EPOCHS_KEY)
    return ChainJob(
        networks=networks,
        targets=targets,
        recipe=spec.train,
        source=Task(source, spec.source.train) if source and spec.source else None,
        depth_ratios=space.list_values("depth_ratio"),
        searches_backbones=spec.has_backbone_dimensions,
        seeds=range(spec.seed, spec.seed + spec.search.replicates),
        controls=spec.search.controls,
        rewinds=rewind.values if isinstance(rewind, Choice) else [],
        user_code={name: spec.user_code[name] for name in list_worker_references(spec)},
        limits=spec.limits,
        approach_epochs=min(epochs.extremes) if epochs and spec.limits and not source else None,
    )


def create_manifest(
    spec: Spec,
    datasets: Mapping[str, Dataset],
    weights_fingerprint: str,
    timings: list[Timing],
    context: SearchContext,
) -> Manifest:
    """Return the run's manifest. Raise `InputError` if the inputs differ from a stored run's."""
    fingerprints = {f"{role}.data": dataset.identity for role, dataset in datasets.items()}
    fingerprints["update.ticket" if spec.update else "model.weights"] = weights_fingerprint
    if context.stored:
        validate_same_content(fingerprints, datasets, context.stored, context.run_directory)
    run_format = context.stored.format if context.stored else RUN_FORMAT
    digests = {reference: code.digest for reference, code in spec.user_code.items()}
    return Manifest(
        format=run_format,
        spec=spec.to_table(),
        fingerprints=fingerprints,
        timings=timings,
        code_digests=(context.stored.code_digests if context.stored else {}) | digests,
    )


def validate_chain_length(
    network: Network, space: Space, print_message: Callable[[str], None]
) -> None:
    """Raise `InputError` if the longest chain is impossible, and warn if it has no round."""
    if not network.compute_kept_counts(space.get_longest_chain()):
        print_message(
            "Warning: nothing will be pruned, as no value of space.keep_ratio is below the "
            f"network's initial keep ratio of {network.kept_count / network.prunable_count:.3g}."
        )


def validate_rewinds(space: Space, pruning_task: Task) -> None:
    """Raise `InputError` if a rewind step of `space` is past the end of a stage."""
    for rewind in space.dimensions["rewind"].extremes:
        Settings(rewind=rewind).get_rewind_step(pruning_task.step_count)
