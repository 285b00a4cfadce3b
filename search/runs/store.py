"""Writing a run directory, in an order that leaves it consistent after a kill at any moment."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli_w

from lottery.data import Dataset
from lottery.storage import write_atomically
from lottery.training import TrainingWork
from search.analysis.front import select_listed_points
from search.analysis.points import Point, TicketDetails, TrialRecord
from search.analysis.recommendation import recommend_point
from search.analysis.tables import format_csv
from search.run_layout import (
    FRONT_CSV,
    JOURNAL_FILE,
    MANIFEST_FILE,
    PENDING_MANIFEST_FILE,
    SPEC_FILE,
)
from search.runs.failure_policy import FailurePolicy
from search.runs.journal import JournalWriter
from search.runs.manifest import Manifest
from search.runs.retention import RetainedPoints
from search.runs.run import build_rows
from search.runs.splits_file import write_splits
from search.runs.status import RunStatus, read_stored_status, write_status
from search.runs.ticket_files import TicketFiles
from search.spec.params import Params
from search.spec.schema import Spec
from search.spec.space import Space


class RunStore:
    """Persists the trials and points of a run, for the driver that holds its lock.

    `RetainedPoints` decides which tickets are kept, and `FailurePolicy` when the search fails.
    """

    def __init__(
        self, directory: Path, spec: Spec, manifest: Manifest, data: Mapping[str, Dataset]
    ) -> None:
        self.directory, self.spec = directory, spec
        status = read_stored_status(directory)
        self.work = TrainingWork(status.images, status.training_seconds)
        write_atomically(directory / MANIFEST_FILE, manifest.model_dump_json(indent=1).encode())
        (directory / PENDING_MANIFEST_FILE).unlink(missing_ok=True)
        write_atomically(directory / SPEC_FILE, tomli_w.dumps(manifest.spec).encode())
        write_splits(directory, data)
        self.val_split = data["target"].splits["val"] if "target" in data else None
        self._files = TicketFiles(directory)
        self._files.create_directories()

        self._journal = JournalWriter(directory / JOURNAL_FILE, spec.objective, Space(spec.space))
        self._checker = manifest.create_journal_checker(directory)
        journal = self._checker.read_journal()
        self.trials, self.journal_problem = journal.trials, journal.problem
        self.points = {point.ticket: point for point in journal.points}
        self._failures = FailurePolicy(self.trials, self.points)
        is_grid = spec.search.sampler == "grid"
        self._retained = RetainedPoints(spec.objective, journal.points, keeps_all=is_grid)
        self._delete_stale_files()
        if spec.budget.is_spent(self.ended_count, status.seconds):
            self._record_recovered_points()
        self._write_front()

    @property
    def front(self) -> list[Point]:
        return self._retained.front

    @cached_property
    def recommended(self) -> Point | None:
        """The point that `export` selects by default, once the front has one."""
        return recommend_point(self.points.values(), self.spec.objective) if self.front else None

    @property
    def ended_count(self) -> int:
        return sum(trial.ended and not trial.is_screening for trial in self.trials)

    @property
    def has_reached_failure_limit(self) -> bool:
        return self._failures.has_reached_limit

    @property
    def common_failure(self) -> str | None:
        return self._failures.common_failure

    def start_trial(self, params: Params) -> TrialRecord:
        trial = TrialRecord(number=len(self.trials), params=params)
        self._journal.write_trial(trial)
        self.trials.append(trial)
        return trial

    def end_trial(self, number: int, error: str | None, *, paused: bool = False) -> None:
        outcome = {"ended": True, "paused": paused, "error": error}
        trial = self.trials[number].model_copy(update=outcome)
        self._journal.write_trial(trial)
        self.trials[number] = trial
        if error or not trial.is_screening:
            self._failures.record_trial_end(error)

    def reopen_trials(self, numbers: Sequence[int], seconds: float) -> None:
        """Mark ended trials as unfinished, so that they run again."""
        for number in numbers:
            self.trials[number] = TrialRecord(number=number, params=self.trials[number].params)
        # A status with more ended trials than the journal would indicate a truncated journal.
        self.write_status("running", seconds)
        for number in numbers:
            self._journal.write_trial(self.trials[number])

    def add_point(
        self, point: Point, fetch_ticket: Callable[[], bytes], details: TicketDetails | None = None
    ) -> bool:
        """Record `point` and return True, or return False if it is already recorded.

        `fetch_ticket` is called only to store the ticket, or to restore its missing file.
        """
        if point.ticket in self.points:
            if point.ticket in self._retained and not self._files.get_path(point.ticket).exists():
                self._files.write_ticket(point.ticket, fetch_ticket(), details)
            return False
        # The ticket is written before the journal names it, and dominated ones are deleted last.
        if self._retained.would_retain(point):
            self._files.write_ticket(point.ticket, fetch_ticket(), details)
        self._journal.add_point(point)
        self.points[point.ticket] = point
        dominated = self._retained.add_point(point)
        vars(self).pop("recommended", None)
        if point.ticket not in dominated:
            self._write_front()
        for ticket in dominated:
            self._files.delete_ticket(ticket)
        return True

    def list_points(self) -> list[Point]:
        required = [*self.front, self.recommended]
        return select_listed_points(self.points.values(), required, self.spec.objective)

    def read_details(self, ticket: str) -> TicketDetails | None:
        return self._files.read_details(ticket)

    def write_status(self, state: str, seconds: float, **details: Any) -> None:
        """`details` are further fields of `RunStatus`."""
        if state == "finished":
            self._record_recovered_points()
        if state != "running":  # A dominated point can change the recommended one.
            self._write_front()
        status = RunStatus(
            state=state,
            trials=self.ended_count,
            seconds=round(seconds, 3),
            images=self.work.images,
            training_seconds=round(self.work.seconds, 3),
            **details,
        )
        write_status(self.directory, status)

    def _record_recovered_points(self) -> None:
        """Add the stored tickets that the journal lacks.

        This waits until no more trials will run. Those whose entries were lost run again, and so
        record their points in the original order.
        """
        unrecorded = self._files.list_tickets() - self.points.keys()
        points = self._checker.recover_points(unrecorded, self.trials)
        for point in points:
            if point.trial == len(self.trials):
                chain = (other for other in points if other.trial == point.trial)
                deepest = min(chain, key=lambda other: other.keep_ratio)
                self.start_trial(deepest.params)
            self.add_point(point, self._files.get_path(point.ticket).read_bytes)

    def _write_front(self) -> None:
        rows = build_rows(
            self.list_points(), self.front, self._files.list_tickets(), self.spec.objective
        )
        write_atomically(self.directory / FRONT_CSV, format_csv(rows).encode(), durable=False)

    def _delete_stale_files(self) -> None:
        """Delete the partial files and the dominated tickets that a killed driver left."""
        for path in [*self.directory.glob(".*.partial"), *self.directory.glob("*/.*.partial")]:
            path.unlink()
        for ticket in self._files.list_tickets():
            if ticket in self.points and ticket not in self._retained:
                self._files.delete_ticket(ticket)
