"""The Pareto front of validation score against size, and its hypervolume."""

import math
from collections.abc import Collection, Iterable

from search.analysis.points import Point
from search.spec.objective import Objective


def compute_front(points: Iterable[Point], objective: Objective) -> list[Point]:
    """Return the non-dominated points, smallest first. The earliest wins a tie.

    Controls and points that exceed the objective's limits are excluded.
    """
    front, best_score = [], -math.inf
    points = filter(objective.meets_limits, points) if objective.limits else points
    for point in sorted(points, key=lambda p: (objective.get_size(p), -objective.get_score(p))):
        if objective.get_score(point) > best_score and not point.control:
            front.append(point)
            best_score = objective.get_score(point)
    return front


def find_reference(points: Iterable[Point], objective: Objective) -> Point | None:
    """Return the most accurate dense network. The smallest, then the earliest, wins a tie."""
    dense = (point for point in points if point.is_dense)
    return max(dense, key=lambda p: (objective.get_score(p), -objective.get_size(p)), default=None)


def select_listed_points(
    points: Collection[Point], required: Iterable[Point | None], objective: Objective
) -> list[Point]:
    """Return the `required` points, the reference and the baselines among `points`."""
    tickets = {p.ticket for p in (*required, find_reference(points, objective)) if p}
    listed = (point for point in points if point.is_baseline or point.ticket in tickets)
    return sorted(listed, key=objective.get_size)


def compute_hypervolume(
    points: Iterable[tuple[float, float]], chance: float, smallest: float, largest: float
) -> float:
    """Return the fraction of a reference box that the (size, score) `points` dominate.

    The box spans the scores from `chance` to 1, and the log sizes from `smallest` to `largest`.
    """
    area, best_score = 0.0, chance
    for size, score in sorted(points):
        if score > best_score and size < largest:
            area += (score - best_score) * math.log(largest / max(size, smallest))
            best_score = score
    return area / ((1 - chance) * math.log(largest / smallest))
