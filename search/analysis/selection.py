"""Selecting one point of a run: by name, under cost limits, or near the best score."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from lottery.errors import InputError
from lottery.metrics import COSTS, LIMITED_COSTS, Limits, parse_bytes
from search.analysis.front import compute_front
from search.analysis.points import Point
from search.analysis.recommendation import recommend_point, select_smallest_within
from search.analysis.shortfall import describe_shortfall
from search.spec.objective import Objective

_OPTION_NAMES = {cost: cost for cost in COSTS} | {cost: n for n, cost in LIMITED_COSTS.items()}
"""By cost, the name that follows "max" in an option."""


@dataclass(frozen=True)
class TicketSelector:
    """The options of `lottery export` that select a ticket. Without any, the recommended one."""

    within: float | None = None
    """The tolerance below the best validation score, in percentage points."""
    limits: Mapping[str, int] = field(default_factory=dict)
    """The maximum value of each limited cost, by its key in `COSTS`. Limits combine."""
    ticket: str | None = None

    @classmethod
    def from_options(
        cls, within: float | None = None, ticket: str | None = None, **limits: int | str | None
    ) -> TicketSelector:
        """Return the selector for `limits` that are named as options are. None means no limit."""
        costs = {f"max_{name}": cost for cost, name in _OPTION_NAMES.items()}
        if unknown := limits.keys() - costs.keys():
            raise TypeError(f"{min(unknown)} is not a limit. The limits are {', '.join(costs)}.")
        given = {costs[key]: limit for key, limit in limits.items() if limit is not None}
        return cls(within, {cost: _parse_limit(cost, n) for cost, n in given.items()}, ticket)

    @property
    def requires_int8(self) -> bool:
        """Whether a limit applies to the int8 C export."""
        return any(cost.endswith("_bytes") for cost in self.limits)

    @property
    def options(self) -> list[str]:
        """The command-line names of the options that are set."""
        limits = {f"max-{_OPTION_NAMES[cost]}": limit for cost, limit in self.limits.items()}
        values = {"within": self.within, **limits, "ticket": self.ticket}
        return [f"--{name}" for name, value in values.items() if value is not None]

    def select_point(
        self, points: Sequence[Point], retained: Container[str], objective: Objective
    ) -> Point:
        """Return the selected point. `retained` holds the tickets that the run has kept."""
        if sum((self.within is not None, bool(self.limits), self.ticket is not None)) > 1:
            raise InputError(f"{' and '.join(self.options)} each choose a ticket. Give only one.")
        if self.ticket is not None:
            return self._find_named_point(points, retained)
        candidates = [point for point in points if point.ticket in retained and not point.control]
        if not candidates:
            raise InputError("The run has no tickets yet. Let its search run for longer.")
        if self.limits:  # Each replaces the run's limit on the same cost.
            limits = objective.limits.by_cost | dict(self.limits)
            return select_best_under_limits(candidates, objective.with_limits(Limits()), limits)
        if not any(map(objective.meets_limits, candidates)):
            raise InputError(describe_shortfall(points, objective.limits))
        if self.within is None:
            return recommend_point(points, objective)
        if not self.within >= 0:
            raise InputError(f"--within takes percentage points from 0 up, not {self.within}.")
        return select_smallest_within(points, objective, self.within / 100)

    def _find_named_point(self, points: Sequence[Point], retained: Container[str]) -> Point:
        point = next((point for point in points if point.ticket == self.ticket), None)
        if point is None:
            raise InputError(
                f'The run has no ticket "{self.ticket}". `lottery front --all` lists them.'
            )
        if point.ticket not in retained:
            raise InputError(
                f"Ticket {point.ticket} is not stored: a run keeps only the dense reference and "
                "the tickets that no other beats. `search.rebuild_ticket` and `lottery export "
                "--ticket` rebuild it."
            )
        return point


def select_best_under_limits(
    points: Sequence[Point], objective: Objective, limits: Mapping[str, int]
) -> Point:
    """Return the best-scoring point that meets every limit, and of tied ones the smallest."""
    return compute_front(filter_by_limits(points, limits), objective)[-1]


def filter_by_limits(points: Sequence[Point], limits: Mapping[str, int]) -> Sequence[Point]:
    """Return the points that meet every limit. If none does, raise `InputError` with the excess."""
    met_limits = ""
    for cost, limit in limits.items():
        if math.isinf(min_value := min(point.get_cost(cost) for point in points)):
            raise InputError(
                f"No ticket{met_limits} has {cost}: the network has no int8 C export, or an "
                f"earlier version searched it. Omit --max-{_OPTION_NAMES[cost]}."
            )
        if min_value > limit:
            raise InputError(
                f"No ticket{met_limits} has {cost} of {limit:,} or less: the least is "
                f"{min_value:,}, which is {min_value - limit:,} more. Raise the limit, or search "
                "with it."
            )
        points = [point for point in points if point.get_cost(cost) <= limit]
        met_limits += f"{' and' if met_limits else ' with'} {cost} up to {limit:,}"
    return points


def _parse_limit(cost: str, limit: int | str) -> int:
    try:
        return parse_bytes(limit) if cost.endswith("_bytes") else int(limit)
    except ValueError as error:
        raise InputError(f"--max-{_OPTION_NAMES[cost]}: {error}") from error
