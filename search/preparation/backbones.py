"""Preparing a search over backbones. Its schedule is searched, so nothing is timed."""

from collections.abc import Mapping
from functools import cache
from itertools import product

import lottery
from lottery.data import Dataset, read_data_at_sizes, separate_datasets
from lottery.metrics import count_dense_macs
from lottery.network import Network
from lottery.training import Task
from search.preparation.context import (
    PreparedSearch,
    SearchContext,
    create_job,
    create_manifest,
    validate_chain_length,
    validate_rewinds,
)
from search.preparation.granularity import resolve_granularity
from search.preparation.limits import exclude_oversized_backbones
from search.runs.resume import adopt_stored_schedule
from search.spec.backbone_space import add_backbone_defaults, create_recipe, list_network_names
from search.spec.params import Backbone, get_backbone
from search.spec.schedule import fit_image_size
from search.spec.schema import Spec
from search.spec.space import Space

_SOURCE_SIDE = 64
"""The longest side of source images whose size the spec omits."""


def open_networks(spec: Spec) -> dict[str | None, Network]:
    """Load every network that a search over backbones may use, downloading its weights."""
    return {name: open_spec_network(spec, name) for name in list_network_names(spec)}


def open_spec_network(spec: Spec, name: str | None = None) -> Network:
    """Load the value `name` of `space.network`, or else the network of `[model]`."""
    model, name = spec.model, name or spec.model.name
    source = spec.user_code.get(name, name) if name else None
    return lottery.open_network(source, model.weights, model.stem, model.prune_head)


def prepare_backbone_search(spec: Spec, context: SearchContext) -> PreparedSearch:
    networks = open_networks(spec)
    spec = add_backbone_defaults(spec, networks, context.listings["target"])
    if context.stored:
        spec = adopt_stored_schedule(spec, context.stored, context.run_directory)
    space = Space(spec.space)
    sizes = {side: spec.target.size or (side, side) for side in space.list_values("image_size")}
    print_once = cache(context.print_message)
    for network in networks.values():
        for depth_ratio in space.list_values("depth_ratio"):
            truncated = network.truncate_blocks(depth_ratio or network.architecture.depth_ratio)
            validate_chain_length(truncated, space, print_once)
    spec = resolve_granularity(spec, networks.values(), max(sizes.values()))
    class_count = len(context.listings["target"].classes)
    for network, size in product(networks.values(), sizes.values()):
        network.validate_user_code(class_count, size)
    if not context.is_rebuilding:
        spec = exclude_oversized_backbones(
            spec, networks, sizes, class_count, context.print_message
        )
    space = Space(spec.space)
    networks = {name: networks[name] for name in list_network_names(spec)}
    sizes = {side: sizes[side] for side in space.list_values("image_size")}
    macs = {}
    for (name, network), (side, size) in product(networks.items(), sizes.items()):
        with network.architecture.use_code():
            macs[Backbone(name, side)] = count_dense_macs(network.architecture, size)

    if not context.stored:
        context.get_executor()  # The workers start while this process decodes.
    first_network = next(iter(networks.values()))
    targets, source = _decode_datasets(spec, sizes, first_network, context)
    job = create_job(spec, networks, targets, source)
    params = space.get_best_known_params(spec.optimizer)
    recipe = create_recipe(spec.train, first_network, params)
    tasks = {"target": Task(targets[get_backbone(params).image_size], recipe)}
    if job.source:
        tasks["source"] = Task(job.source.data, create_recipe(job.source.recipe, first_network, {}))
    validate_rewinds(space, tasks.get("source", tasks["target"]))
    datasets = {role: task.data for role, task in tasks.items()}
    # The space may gain networks on resuming, so only a fixed one's weights are compared.
    fingerprint = networks[None].fingerprint if None in networks else spec.model.weights
    return PreparedSearch(
        spec=spec,
        manifest=create_manifest(spec, datasets, fingerprint, [], context),
        job=job,
        tasks=tasks,
        screening_macs={b: n for b, n in macs.items() if job.is_screenable(networks[b.network])},
    )


def _decode_datasets(
    spec: Spec,
    sizes: Mapping[int | None, tuple[int, int]],
    network: Network,
    context: SearchContext,
) -> tuple[dict[int | None, Dataset], Dataset | None]:
    """Return the target data at each size and the source data, without overlap in held-out data."""
    listing, source = context.listings["target"], None
    targets = read_data_at_sizes(listing, list(sizes.values()), context.report_decoding("target"))
    if spec.source:
        listing = context.listings["source"]
        size = fit_image_size(listing, _SOURCE_SIDE, is_square=spec.source.train.turns)
        size = spec.source.size or network.architecture.get_nearest_size(size)
        source = lottery.read_data(listing, size, context.report_decoding("source"))
    separated = [separate_datasets(target, source, network.start_card) for target in targets]
    return dict(zip(sizes, (target for target, _ in separated), strict=True)), separated[0][1]
