"""The queue that assigns trials to free workers and limits their retries."""

import math
from collections import Counter, deque

from search.analysis.points import TrialRecord
from search.runs.store import RunStore
from search.sampling.sampler import ChainSampler
from search.spec.params import get_backbone
from search.spec.schema import Spec
from search.spec.space import Space

MAX_ATTEMPTS = 3
"""Maximum worker failures in one round before the trial fails."""
MAX_NODE_FAILURES = 10
"""Maximum node failures in one round. It is higher, as a trial rarely causes a spot node's loss."""


class TrialQueue:
    """Yields unfinished trials first, then new ones from the sampler, within `budget.trials`."""

    def __init__(self, spec: Spec, store: RunStore, sampler: ChainSampler) -> None:
        self._store, self._sampler, space = store, sampler, Space(spec.space)
        self._pending = deque(
            trial for trial in store.trials if not trial.ended and _is_in_space(trial, space)
        )
        self._remaining_budget = (spec.budget.trials or math.inf) - store.ended_count
        self._is_space_exhausted = False
        self._last_rounds: dict[int, int] = {}
        """The highest round reached, by trial number."""
        self._failure_counts: Counter[tuple[int, int | None, bool]] = Counter()
        """The failures by trial number, last round, and whether the node failed."""

    @property
    def remaining_count(self) -> float:
        """An upper bound on the number of trials that `take_trial` will still return."""
        if self._store.has_reached_failure_limit:
            return 0
        available = len(self._pending) if self._is_space_exhausted else math.inf
        return min(self._remaining_budget, available)

    def take_trial(self) -> TrialRecord | None:
        if self.remaining_count <= 0:
            return None
        if self._pending:
            trial = self._pending.popleft()
        elif params := self._sampler.ask(self._store.trials):
            trial = self._store.start_trial(params)
        else:
            self._is_space_exhausted = True
            return None
        self._remaining_budget -= not trial.is_screening
        return trial

    def requeue_trial(self, number: int) -> None:
        """Return a trial to the queue. Its next worker continues from the last cached stage."""
        self._pending.append(self._store.trials[number])
        self._remaining_budget += not self._store.trials[number].is_screening

    def record_round(self, number: int, round: int) -> None:
        self._last_rounds[number] = max(round, self._last_rounds.get(number, 0))

    def retry_trial(self, number: int, *, with_node: bool = False) -> bool:
        """Requeue a trial whose worker failed, or return False if it has reached its limit.

        `with_node` means that the worker's whole node failed.
        """
        key = (number, self._last_rounds.get(number), with_node)
        self._failure_counts[key] += 1
        can_retry = self._failure_counts[key] < (MAX_NODE_FAILURES if with_node else MAX_ATTEMPTS)
        if can_retry:
            self.requeue_trial(number)
        return can_retry


def _is_in_space(trial: TrialRecord, space: Space) -> bool:
    backbone = get_backbone(trial.params).without_depth
    return space.contains_params(backbone.params if trial.is_screening else trial.params)
