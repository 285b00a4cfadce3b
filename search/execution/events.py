"""The events that a worker sends to the driver, and the interface of their producer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from lottery.training import TrainingWork
from search.analysis.points import Point, TicketDetails
from search.runs.environments import Environment
from search.spec.params import Params

if TYPE_CHECKING:  # Simulated workers do not import torch.
    from lottery.training import Curve


@dataclass(frozen=True)
class RoundResult:
    point: Point
    # Tune formats every result for its debug log, even when that log is disabled.
    fetch_ticket: Callable[[], bytes] = field(repr=False)
    """Returns the ticket file's content. It is called only if the run retains the ticket."""
    curves: Mapping[str, Curve] = field(repr=False)
    details: TicketDetails | None = field(default=None, repr=False)
    environment: Environment | None = field(default=None, repr=False)


@dataclass(frozen=True)
class TrialEnded:
    error: str | None = None


class Runner(Protocol):
    """Runs consecutive trials on one worker, reusing its device data and captured step."""

    warning: str | None
    prefetches_rounds: bool
    """Whether to start the next round before the driver has decided to continue the trial."""

    @property
    def work(self) -> TrainingWork: ...

    def run_trial(self, number: int, params: Params) -> Iterator[RoundResult | TrialEnded]: ...


class RunnerFactory(Protocol):
    def create_runner(self, on_step: Callable[[], None]) -> Runner:
        """Create the runner of the calling worker. `on_step` raises to cancel a trial."""
