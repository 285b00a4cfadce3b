"""Sentences about a run's limits, and about how far a network is from meeting them."""

from collections.abc import Collection, Mapping

from lottery.metrics import COSTS, Limits
from search.analysis.points import Point


def describe_limits(limits: Limits) -> str:
    return ", ".join(f"{limit:,} {COSTS[cost].label}" for cost, limit in limits.by_cost.items())


def describe_excess(costs: Mapping[str, int | None], limits: Limits) -> str:
    """Return each of `costs` that exceeds its limit, with the difference."""
    parts = []
    for cost, limit in limits.by_cost.items():
        if (value := costs[cost]) is None:
            return "no int8 C export, to which limits on RAM and flash apply"
        if value > limit:
            parts.append(
                f"{value:,} {COSTS[cost].label}, which is {value - limit:,} "
                f"({value / limit - 1:,.1%}) over the limit of {limit:,}"
            )
    return ", and ".join(parts)


def describe_shortfall(points: Collection[Point], limits: Limits) -> str:
    """Return the sentences that say how far the nearest of `points` is from meeting `limits`."""
    candidates = [point for point in points if not point.control] or points
    nearest = min(candidates, key=lambda point: limits.compute_max_ratio(vars(point)))
    return (
        f"No network meets the limits. The nearest, from trial {nearest.trial}, has "
        f"{describe_excess(vars(nearest), limits)}. Raise the limit, or search for longer, with a "
        "lower keep_ratio or with smaller images."
    )
