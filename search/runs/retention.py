"""Deciding which points keep their ticket files."""

from collections.abc import Iterable
from operator import le

from search.analysis.front import compute_front, find_reference
from search.analysis.points import Point
from search.analysis.recommendation import find_defect
from search.spec.objective import Objective


class RetainedPoints:
    """The points that some selection could return, and whose tickets a run therefore keeps.

    These are the baselines, the reference, the front, and each point that no other equals or
    beats in score, in defect and in every cost at once. So any limits find their best ticket.
    """

    def __init__(self, objective: Objective, points: Iterable[Point], *, keeps_all: bool) -> None:
        """`keeps_all` is for a grid, which keeps every ticket, including those of controls."""
        self._objective, self._keeps_all = objective, keeps_all
        self.front: list[Point] = []
        self._non_dominated: dict[str, tuple[float, ...]] = {}
        """The criteria of each non-dominated point, by ticket."""
        self._permanent: set[str] = set()
        self._reference: list[Point] = []
        for point in points:
            self.add_point(point)

    def __contains__(self, ticket: object) -> bool:
        is_listed = any(point.ticket == ticket for point in (*self.front, *self._reference))
        return is_listed or ticket in self._non_dominated or ticket in self._permanent

    def would_retain(self, point: Point) -> bool:
        # A new member of the front is never dominated, so it needs no test of its own.
        is_kept = self._keeps_all or point.is_baseline or self._is_new_reference(point)
        return is_kept or self._is_non_dominated(point)

    def add_point(self, point: Point) -> set[str]:
        """Add `point`, and return the tickets that it displaces, or its own if it is dominated."""
        if self._keeps_all or point.is_baseline:
            self._permanent.add(point.ticket)
        affected = {point.ticket}
        if self._is_new_reference(point):
            affected.update(previous.ticket for previous in self._reference)
            self._reference = [point]
        if self._is_non_dominated(point):
            affected.update(self._non_dominated, (member.ticket for member in self.front))
            criteria = self._get_criteria(point)
            self._non_dominated = {
                ticket: other
                for ticket, other in self._non_dominated.items()
                if not all(map(le, criteria, other, strict=True))
            } | {point.ticket: criteria}
            self.front = compute_front([*self.front, point], self._objective)
        return {ticket for ticket in affected if ticket not in self}

    def _is_new_reference(self, point: Point) -> bool:
        return find_reference([*self._reference, point], self._objective) is point

    def _is_non_dominated(self, point: Point) -> bool:
        if point.control:
            return False
        criteria = self._get_criteria(point)
        return not any(
            all(map(le, other, criteria, strict=True)) for other in self._non_dominated.values()
        )

    def _get_criteria(self, point: Point) -> tuple[float, ...]:
        """Return values to minimize. A legacy point may lack its file, so new ones outrank it."""
        return -self._objective.get_score(point), find_defect(point), point.is_legacy, *point.costs
