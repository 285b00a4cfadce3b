"""The callbacks through which running trials are reported to a higher layer."""

from collections.abc import Collection
from typing import Protocol

from search.analysis.points import TrialRecord
from search.execution.events import RoundResult


class SearchCallbacks(Protocol):
    def on_trial_start(self, trial: TrialRecord) -> None:
        """A worker has started or resumed `trial`."""

    def on_round_result(self, result: RoundResult, *, is_new: bool) -> None:
        """A round has completed. `is_new` is false if the run already had its point."""

    def on_trial_pause(self, number: int) -> None:
        """The sampler has stopped trial `number` early."""

    def on_trial_preemption(self, number: int) -> None:
        """Trial `number` was requeued, because the search has fewer workers than before."""

    def on_trial_retry(self, number: int, reason: str) -> None:
        """Trial `number` was requeued, because its worker failed."""

    def on_trial_failure(self, number: int, error: str) -> None:
        """Trial `number` has failed and will not be retried."""

    def on_warning(self, message: str) -> None:
        """A worker has a problem. The same `message` may be reported many times."""

    def on_heartbeat(self, running_trials: Collection[int], worker_count: int) -> None:
        """The search is still running. This may be called at any rate."""
