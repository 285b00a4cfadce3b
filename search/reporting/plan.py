"""The summary that a search prints before its first trial."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from lottery.data import Dataset
from lottery.network import Network
from lottery.training import Task
from search.formatting import format_class_names, get_program_name, pluralize
from search.runs.location import RunLocation
from search.runs.splits_file import SPLITS_FILE
from search.runs.store import RunStore
from search.spec.schema import Spec
from search.spec.space import Space

_MAX_PRINTED_PROBLEMS = 10


def describe_plan(
    store: RunStore, networks: Iterable[Network], tasks: Mapping[str, Task], location: RunLocation
) -> Iterator[str]:
    """Yield lines that describe the data, schedule, network, space and budget."""
    spec = store.spec
    for role, task in tasks.items():
        label = f"{role.title()} data" if spec.source else "Data"
        yield from _describe_data(label, task.data, location)
        yield _describe_schedule(task, Space(spec.space) if role == "target" else None)
    yield from (f"Network: {_describe_network(spec, network)}" for network in networks)
    yield f"Searching: {', '.join(Space(spec.space).varied_names) or 'one setting of each'}"
    limits = [pluralize(spec.budget.trials, "trial")] if spec.budget.trials else []
    if spec.budget.time or not limits:
        limits.append(spec.budget.time or "1h")
    resumed = f", resumed after {pluralize(store.ended_count, 'trial')}" if store.trials else ""
    yield f"Budget: {' or '.join(limits)}{resumed}"
    yield f"Run: {location}"
    if store.journal_problem:
        yield f"Warning: {store.journal_problem}"
    yield f"To watch: {shlex.join([get_program_name(), 'board', str(location)])}"


def _describe_data(label: str, dataset: Dataset, location: RunLocation) -> Iterator[str]:
    yield from (f"Warning: {problem}" for problem in dataset.problems[:_MAX_PRINTED_PROBLEMS])
    if len(dataset.problems) > _MAX_PRINTED_PROBLEMS:
        yield f"All {len(dataset.problems):,} warnings are in {location / SPLITS_FILE}."
    counts = ", ".join(f"{len(split.labels):,} {name}" for name, split in dataset.splits.items())
    class_names = format_class_names(dataset.classes)
    yield f"{label}: {counts} images of {len(dataset.classes)} classes: {class_names}"


def _describe_schedule(task: Task, space: Space | None) -> str:
    size, recipe = f"{task.data.size[0]}×{task.data.size[1]}", task.recipe
    if space and "image_size" in space.dimensions:
        size = " or ".join(map(str, sorted(space.list_values("image_size"))))
    at_first = " at first" * bool(space and "train.epochs" in space.varied_names)
    return (
        f"Schedule: size {size}, epochs {recipe.epochs:g}{at_first}, batch {recipe.batch} "
        f"({pluralize(task.step_count, 'step')} a stage)"
    )


def _describe_network(spec: Spec, network: Network) -> str:
    descriptions = {"imagenet": "ImageNet weights", "none": "random weights"}
    weights = descriptions.get(spec.model.weights, Path(spec.model.weights).name)
    if network.architecture.code and spec.model.weights == "imagenet":
        weights = "its own weights"
    if spec.update and network.start_card:
        weights = f"ticket {network.start_card.ticket}"
    if network.weights_tag:
        weights += f" ({network.weights_tag}, license {network.weights_license or 'unknown'})"
    action = "fine-tune" if spec.update else "prune"
    count = f"{network.kept_count:,} weights"
    return f"{network.architecture.name} from {weights}, with {count} to {action}"
