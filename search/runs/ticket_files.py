"""The ticket files of a run, and the details file that accompanies each."""

from pathlib import Path

from lottery.storage import write_atomically
from search.analysis.points import TicketDetails
from search.run_layout import TICKETS_DIRECTORY, get_ticket_path

DETAILS_DIRECTORY = "details"


def get_details_path(ticket: str) -> str:
    """Return the path of a ticket's details file, relative to the run directory."""
    return f"{DETAILS_DIRECTORY}/{ticket}.json"


def read_details(run_directory: Path, ticket: str) -> TicketDetails | None:
    path = run_directory / get_details_path(ticket)
    return TicketDetails.model_validate_json(path.read_bytes()) if path.exists() else None


class TicketFiles:
    """Reads, writes and deletes the files of a run's tickets, by ticket name."""

    def __init__(self, run_directory: Path) -> None:
        self._directory = run_directory

    def create_directories(self) -> None:
        for name in (TICKETS_DIRECTORY, DETAILS_DIRECTORY):
            (self._directory / name).mkdir(exist_ok=True)

    def list_tickets(self) -> set[str]:
        return {path.stem for path in self._directory.glob(get_ticket_path("*"))}

    def get_path(self, ticket: str) -> Path:
        return self._directory / get_ticket_path(ticket)

    def write_ticket(self, ticket: str, content: bytes, details: TicketDetails | None) -> None:
        write_atomically(self.get_path(ticket), content)
        if details:
            write_atomically(self._get_details_path(ticket), details.model_dump_json().encode())

    def read_details(self, ticket: str) -> TicketDetails | None:
        """Return the details of `ticket`, or None if they or the ticket's file are absent."""
        return read_details(self._directory, ticket) if self.get_path(ticket).exists() else None

    def delete_ticket(self, ticket: str) -> None:
        self._get_details_path(ticket).unlink(missing_ok=True)
        self.get_path(ticket).unlink(missing_ok=True)

    def _get_details_path(self, ticket: str) -> Path:
        return self._directory / get_details_path(ticket)
