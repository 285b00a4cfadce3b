"""Deciding when failed trials end a search."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from search.analysis.points import Point, TrialRecord

MAX_FAILED_TRIALS = 3
"""An invocation stops starting trials after this many have failed, if none has succeeded."""


class FailurePolicy:
    """Evaluates live views of a run's trials and points, which the store keeps updating."""

    def __init__(self, trials: Sequence[TrialRecord], points: Mapping[str, Point]) -> None:
        self._trials, self._points = trials, points
        self._initial_point_count = len(points)
        self._errors: list[str | None] = []
        """The error, or None, of each trial that has ended in this invocation."""

    @property
    def has_reached_limit(self) -> bool:
        """Whether `MAX_FAILED_TRIALS` trials have ended in this invocation, all with errors."""
        new_points = islice(self._points.values(), self._initial_point_count, None)
        has_enough_trials = len(self._errors) >= MAX_FAILED_TRIALS
        return has_enough_trials and self._has_only_failures(self._errors, new_points)

    @property
    def common_failure(self) -> str | None:
        """The latest error's first line, if the limit is reached or every trial has failed."""
        errors = self._errors
        if not self.has_reached_limit:
            errors = [t.error for t in self._trials if t.ended and not t.is_screening]
            if not (errors and self._has_only_failures(errors, self._points.values())):
                return None
        return str(errors[-1]).partition("\n")[0]

    def record_trial_end(self, error: str | None) -> None:
        self._errors.append(error)

    def _has_only_failures(self, errors: Iterable[str | None], points: Iterable[Point]) -> bool:
        """An unfinished trial that has reached a pruned point counts as a success."""
        return all(errors) and not any(
            point.round and not self._trials[point.trial].ended for point in points
        )
