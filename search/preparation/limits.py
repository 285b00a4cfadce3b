"""Excluding, before any training, the networks and image sizes that cannot meet the limits."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import product
from typing import Any

from lottery.errors import InputError
from lottery.network import Network
from lottery.pruning import CHOICES, Settings
from lottery.stages import estimate_smallest_costs
from search.analysis.shortfall import describe_excess
from search.spec.schedule import Size
from search.spec.schema import Spec
from search.spec.space import Space

Costs = Mapping[str, int | None]

_MAX_RATIO = 1.1
"""The smallest network is an estimate, so it may exceed the limits by this factor."""


def exclude_oversized_backbones(
    spec: Spec,
    networks: Mapping[str | None, Network],
    sizes: Mapping[int | None, Size],
    class_count: int,
    print_message: Callable[[str], None],
) -> Spec:
    """Return `spec` without the networks, sizes and granularities that cannot meet its limits.

    Raise `InputError` if none remains, or if a network lacks the cost to minimize.
    """
    space, limits = Space(spec.space), spec.limits
    sides, granularities = sorted(sizes, key=sizes.__getitem__), space.list_values("granularity")

    @cache
    def estimate_costs(name: str | None, side: int | None, granularity: str | None) -> Costs:
        estimates = _iter_estimates(networks[name], sizes[side], granularity, class_count, space)
        return min(estimates, key=limits.compute_max_ratio)

    def can_fit(*choices: Iterable[Any]) -> bool:
        ratios = (limits.compute_max_ratio(estimate_costs(*c)) for c in product(*choices))
        return any(ratio <= _MAX_RATIO for ratio in ratios)

    for name in networks if spec.objective.size.endswith("_bytes") else ():
        if estimate_costs(name, sides[0], granularities[0])[spec.objective.size] is None:
            raise InputError(
                f"objective.size: {spec.objective.size} is that of the int8 C export, which "
                f"{networks[name].architecture.name} does not have. Use another size or network."
            )
    if not limits:
        return spec
    if not (names := [name for name in networks if can_fit([name], sides[:1], granularities)]):
        nearest = min(
            product(networks, sides[:1], granularities),
            key=lambda choice: limits.compute_max_ratio(estimate_costs(*choice)),
        )
        height, width = sizes[sides[0]]
        raise InputError(
            f"No network can meet the limits. Pruned as far as the space allows, "
            f"{networks[nearest[0]].architecture.name} at {height}×{width} has "
            f"{describe_excess(estimate_costs(*nearest), limits)}. Raise the limit, or use a lower "
            "keep_ratio, smaller images or another network."
        )
    granularities = [value for value in granularities if can_fit(names, sides[:1], [value])]
    while not can_fit(names, sides[-1:], granularities):
        sides.pop()
    remaining = {}
    for key, kept in (("network", names), ("image_size", sides), ("granularity", granularities)):
        if excluded := [value for value in space.list_values(key) if value not in kept]:
            remaining[key] = [value for value in space.list_values(key) if value in kept]
            print_message(f"Skipping {key} {', '.join(map(str, excluded))}: over the limits.")
    return spec.model_copy(update={"space": spec.space | remaining})


def _iter_estimates(
    network: Network, size: Size, granularity: str | None, class_count: int, space: Space
) -> Iterator[Costs]:
    """Yield the smallest network's costs for each allocation of `space` that affects them."""
    depth_ratios = filter(None, space.list_values("depth_ratio"))
    network = network.truncate_blocks(min(depth_ratios, default=network.architecture.depth_ratio))
    *_, kept_count = network.kept_count, *network.compute_kept_counts(space.get_longest_chain())
    allocations = space.list_values("allocation")
    if not set(allocations) <= set(CHOICES["allocation"]):  # The user's may act as any of them.
        allocations = list(CHOICES["allocation"])
    for allocation in allocations[:1] if granularity == "channel" else allocations:
        settings = Settings(allocation=allocation, granularity=granularity or "weight")
        with network.architecture.use_code(), network.architecture.translate_size_errors(size):
            costs = estimate_smallest_costs(
                network.architecture, network.body, size, class_count, settings, kept_count
            )
        yield costs
