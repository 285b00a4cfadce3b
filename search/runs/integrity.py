"""Checking a run's journal against its other files, and recovering the points that it has lost."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lottery.errors import InputError
from lottery.tickets import read_card
from search.analysis.points import Point, TrialRecord, get_chain_params
from search.formatting import pluralize
from search.run_layout import FRONT_CSV, JOURNAL_FILE
from search.runs.journal import read_journal
from search.runs.status import read_stored_status
from search.runs.ticket_files import TicketFiles


@dataclass(frozen=True)
class CheckedJournal:
    """The content of a journal, and what is known about entries that it has lost."""

    points: list[Point]
    trials: list[TrialRecord]
    recovered_points: list[Point]
    """The points of the stored tickets that a truncated journal lacks."""
    problem: str | None
    """A description of the mismatch, if the journal is truncated."""


@dataclass(frozen=True)
class JournalChecker:
    """Compares the journal in `run_directory` with the stored tickets and the status."""

    run_directory: Path
    seeds: range
    """The seeds of the run's replicates. A ticket with another seed is not the run's own."""
    data_fingerprint: str | None
    """The fingerprint of the run's target data, which its own tickets share."""

    def read_journal(self) -> CheckedJournal:
        """Read the journal, and detect whether it is shorter than the other files imply.

        A ticket is written before its journal entry, so an unrecorded one is normal during a search
        and after a kill. `front.csv` and the status are written after it, so they prove a loss.
        """
        # The journal is read last, so that a running search cannot put other files ahead of it.
        stored_tickets = TicketFiles(self.run_directory).list_tickets()
        state, ended_count = self._read_progress()
        front_path = self.run_directory / FRONT_CSV
        front_csv = front_path.read_bytes() if front_path.exists() else b""
        points, trials = read_journal(self.run_directory / JOURNAL_FILE)

        unrecorded = self.recover_points(stored_tickets - {p.ticket for p in points}, trials)
        has_lost_points = any(
            state == "finished" or point.ticket.encode() in front_csv for point in unrecorded
        )
        recorded_count, mismatches = sum(trial.ended for trial in trials), []
        if ended_count > recorded_count:
            mismatches.append(f"it records {recorded_count} of {ended_count} ended trials")
        elif not has_lost_points:
            return CheckedJournal(points, trials, [], None)
        if unrecorded:
            mismatches.append(
                f"it lacks {pluralize(len(unrecorded), 'stored ticket')}, for which the ticket "
                "files supply the points"
            )
        problem = (
            f"{self.run_directory / JOURNAL_FILE} is incomplete: {', and '.join(mismatches)}. "
            "Restore it from a copy, or resume the search to record the lost rounds again."
        )
        return CheckedJournal(points, trials, unrecorded, problem)

    def recover_points(self, tickets: Iterable[str], trials: Sequence[TrialRecord]) -> list[Point]:
        """Return the points of `tickets` from their cards. Files of other origin are ignored.

        A point belongs to the first of `trials` with its chain's settings. Other chains get the
        following numbers, in the order of the result.
        """
        files, cards = TicketFiles(self.run_directory), []
        for ticket in tickets:
            with suppress(InputError):
                card = read_card(files.get_path(ticket))
                has_same_data = self.data_fingerprint in (card.data, None)
                if card.ticket == ticket and card.seed in self.seeds and has_same_data:
                    cards.append(card)
        chains, points = [get_chain_params(trial.params) for trial in trials], []
        for card in sorted(cards, key=lambda card: (card.round, card.ticket)):
            if (chain := get_chain_params(card.params)) not in chains:
                chains.append(chain)
            points.append(Point.from_card(card, chains.index(chain), self.seeds.index(card.seed)))
        return points

    def _read_progress(self) -> tuple[str | None, int]:
        """Return the state and the ended trial count, or None and 0 if the status is damaged."""
        try:
            status = read_stored_status(self.run_directory)
        except InputError:
            return None, 0
        return status.state, status.trials
