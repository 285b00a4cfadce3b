"""Deciding when further rounds of a chain are unlikely to reach the front."""

from collections.abc import Sequence

from search.analysis.points import Point
from search.spec.objective import Objective

MIN_SHRINKAGE = 0.3
"""A round must reduce the size by this fraction of the fraction of kept weights that it prunes."""
MIN_SCORE_FRACTION = 0.6
"""A chain must retain this fraction of its best score's margin over chance."""
MAX_DEFICIT_ERRORS, MIN_DEFICIT, DEFICIT_ROUNDS = 2, 0.01, 2
"""A chain may trail the front by this many standard errors, or else for this many rounds."""


def has_saturated(rounds: Sequence[Point], objective: Objective, chance: float) -> bool:
    """Return whether the size has stopped falling, or the score has collapsed.

    The size stalls once unprunable or frozen non-zero weights make up most of it.
    """
    *_, previous, latest = rounds
    pruned_fraction = 1 - latest.keep_ratio / previous.keep_ratio
    shrinkage = 1 - objective.get_size(latest) / max(1, objective.get_size(previous))
    margins = [objective.get_score(point) - chance for point in rounds]
    significant_loss = max(margins) - margins[-1] > 3 * objective.get_standard_error(latest)
    has_collapsed = significant_loss and margins[-1] < MIN_SCORE_FRACTION * max(margins)
    return shrinkage < MIN_SHRINKAGE * pruned_fraction or has_collapsed


def is_trailing(rounds: Sequence[Point], front: Sequence[Point], objective: Objective) -> bool:
    """Return whether the latest rounds are clearly dominated, and the chain is not catching up."""
    deficits = []
    for point in rounds[1:][-DEFICIT_ROUNDS:]:
        size, score = objective.get_size(point), objective.get_score(point)
        best = max(objective.get_score(p) for p in (point, *front) if objective.get_size(p) <= size)
        tolerance = max(MAX_DEFICIT_ERRORS * objective.get_standard_error(point), MIN_DEFICIT)
        deficits.append(best - score - tolerance)
    return len(deficits) == DEFICIT_ROUNDS and min(deficits) > 0 and deficits[-1] > deficits[0] / 2
