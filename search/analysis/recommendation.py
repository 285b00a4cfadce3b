"""Recommending one point of a run, from validation scores that are noisy."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from enum import IntEnum

from lottery.tickets import Figures
from search.analysis.front import compute_front
from search.analysis.points import Point
from search.spec.objective import Objective
from search.spec.params import get_backbone

MIN_TOLERANCE = 0.005
_EPSILON = 1e-9


class Defect(IntEnum):
    """The reason not to recommend a ticket, in order of increasing severity."""

    NONE = 0
    MISSES_A_CLASS = 1
    AT_CHANCE = 2

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ") if self else ""


def find_defect(figures: Figures) -> Defect:
    """Return the most severe defect that the validation split shows."""
    if figures.val_at_chance:
        return Defect.AT_CHANCE
    if figures.val_misses_class is None:  # Format 1 may record only the lowest recall.
        return Defect.NONE if figures.val_least_recall else Defect.MISSES_A_CLASS
    return Defect.MISSES_A_CLASS if figures.val_misses_class else Defect.NONE


def recommend_point(points: Collection[Point], objective: Objective) -> Point:
    """Return the smallest point whose confirmed score is within one standard error of the best.

    Only the points with the least severe defect compete. If the result has a defect, it is what
    `export` writes by default, but it is not presented as recommended.
    """
    front_tickets = {point.ticket for point in compute_front(points, objective)}
    candidates = [
        point
        for point in points
        if point.ticket in front_tickets
        or (objective.meets_limits(point) and not (point.control or point.is_legacy))
    ]
    # Of tied points, `compute_front` takes the first, which must be one whose ticket is retained.
    candidates.sort(key=lambda point: (point.ticket not in front_tickets, point.costs))
    defect = min(map(find_defect, candidates))
    front = compute_front((p for p in candidates if find_defect(p) == defect), objective)
    if defect == Defect.AT_CHANCE:  # Without evidence of any skill, size is no reason to choose.
        return front[-1]
    scores = compute_confirmed_scores(front, points, objective)
    best = front[-1]
    # The standard error of a perfect score is 0, although one image's difference is no evidence.
    image_fraction = 1 / best.val_images if best.val_images else 0
    tolerance = max(objective.get_standard_error(best), image_fraction, MIN_TOLERANCE)
    return _select_first_near_best(front, scores, tolerance)


def select_smallest_within(
    points: Collection[Point], objective: Objective, tolerance: float
) -> Point:
    """Return the smallest point whose measured score is within `tolerance` of the best."""
    front = compute_front(points, objective)
    return _select_first_near_best(front, list(map(objective.get_score, front)), tolerance)


def compute_confirmed_scores(
    candidates: Sequence[Point], points: Collection[Point], objective: Objective
) -> list[float]:
    """Return the scores of `candidates`, with each isolated peak lowered towards its neighbours.

    Points reach the front partly by luck. A round that outscores both the previous and the next
    round of its chain counts as the better of the two, less at most one standard error. As with a
    running median of three, a chain whose scores only fall is unchanged.
    """
    rounds = {point.round + offset for point in candidates for offset in (-1, 1)}
    scores: dict[Hashable, list[float]] = defaultdict(list)
    for point in points:
        if point.round in rounds and not point.control:
            scores[_get_round_key(point, point.round)].append(objective.get_score(point))
    confirmed_scores = []
    for point in candidates:
        score = objective.get_score(point)
        if previous_scores := scores[_get_round_key(point, point.round - 1)]:
            neighbour_score = max(previous_scores + scores[_get_round_key(point, point.round + 1)])
            score = min(score, max(neighbour_score, score - objective.get_standard_error(point)))
        confirmed_scores.append(score)
    return confirmed_scores


def _get_round_key(point: Point, round: int) -> Hashable:
    """Return the key of `round` in the chain of `point`. A backbone's chains share round 0."""
    chain = frozenset(point.chain_params.items()) if round else get_backbone(point.params)
    return round, point.replicate, chain


def _select_first_near_best(
    front: Sequence[Point], scores: Sequence[float], tolerance: float
) -> Point:
    min_score = max(scores) - tolerance - _EPSILON
    return next(point for point, score in zip(front, scores, strict=True) if score >= min_score)
