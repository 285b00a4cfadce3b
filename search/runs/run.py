"""Reading a run directory. This needs neither torch nor Ray, and works while a search runs."""

import textwrap
from collections.abc import Collection, Container, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import lottery
from lottery.errors import InputError
from lottery.storage import RemotePath, fetch_file
from search.analysis.class_changes import ClassChange, format_class_changes, list_class_changes
from search.analysis.front import compute_front, find_reference, select_listed_points
from search.analysis.importance import Importance, compute_importances
from search.analysis.points import Point
from search.analysis.recommendation import recommend_point
from search.analysis.selection import TicketSelector
from search.analysis.shortfall import describe_shortfall
from search.analysis.tables import format_backbones, format_front_table, format_legend
from search.formatting import format_examples, pluralize
from search.run_layout import get_ticket_path
from search.runs.environments import ENVIRONMENTS_FILE, Environment, read_environments
from search.runs.location import fetch_run_files, fetch_run_index, parse_run_location
from search.runs.manifest import read_manifest
from search.runs.retention import RetainedPoints
from search.runs.ticket_files import TicketFiles, get_details_path, read_details
from search.spec.objective import Objective
from search.spec.space import Space


class Run:
    """A read-only snapshot of a run: a directory, or an s3:// or gs:// URI."""

    def __init__(self, directory: str | Path | RemotePath) -> None:
        self.location = location = parse_run_location(directory)
        self.directory = location if isinstance(location, Path) else location.local_copy
        """For a URI, a copy in the cache, to which `fetch_ticket` adds tickets."""
        remote_tickets = None if isinstance(location, Path) else fetch_run_index(location)
        self.manifest = read_manifest(self.directory)
        self.objective = Objective.from_spec_table(self.manifest.spec)
        checker = self.manifest.create_journal_checker(self.directory)
        self.points: list[Point] = []
        # A running search may delete a dominated ticket between the two reads. Then read again.
        while True:
            previous_count, journal = len(self.points), checker.read_journal()
            self.points = list(map(self._add_backbone, journal.points + journal.recovered_points))
            self._stored = remote_tickets or TicketFiles(self.directory).list_tickets()
            self.front = compute_front(self.points, self.objective)
            self._missing = self._find_expected_tickets() - self._stored
            if not self._missing or len(self.points) == previous_count:
                break
        self.problems = [journal.problem] if journal.problem else []
        """A sentence for each kind of damage to the run directory."""
        if self._missing:
            paths = [get_ticket_path(ticket) for ticket in sorted(self._missing)]
            file_count = pluralize(len(paths), "ticket file")
            self.problems.append(
                f"{self.location} is missing {file_count}: {format_examples(paths)}"
            )

    def pick(
        self,
        within: float | None = None,
        max_nonzero: int | None = None,
        max_macs: int | None = None,
        ticket: str | None = None,
        **limits: int | str | None,
    ) -> Point:
        """Select a point as the options of `lottery export` do: by default, the recommended one.

        `limits` takes `max_trainable`, and `max_ram` and `max_flash` as bytes or as "128kB".
        """
        limits |= {"max_nonzero": max_nonzero, "max_macs": max_macs}
        return self.select_point(TicketSelector.from_options(within, ticket, **limits))

    def select_point(self, selector: TicketSelector) -> Point:
        """Return the selected point. If its file is missing, no other is returned instead."""
        point = selector.select_point(self.points, self._stored | self._missing, self.objective)
        if point.ticket in self._missing:
            raise InputError(
                f"Ticket {point.ticket} is the one selected, but its file is missing: "
                f"{self.location / get_ticket_path(point.ticket)}. Restore it from a copy, or "
                f"rebuild it with `export --ticket {point.ticket}`."
            )
        return point

    def ticket(self, point: Point | None = None) -> lottery.Ticket:
        """Read the ticket of `point`: by default, of the recommended one."""
        selected = self.pick(ticket=point.ticket if point else None)
        return lottery.Ticket.read(self.fetch_ticket(selected.ticket))

    def has_ticket(self, ticket: str) -> bool:
        """Return whether the run has the file of the ticket with this name."""
        return ticket in self._stored

    def fetch_ticket(self, ticket: str) -> Path:
        """Return the local path of the file of the ticket with this name."""
        return fetch_file(str(self.location / get_ticket_path(ticket)))

    def __repr__(self) -> str:
        return "\n".join([*self.format_front(), *self.problems])

    def format_front(self, *, every: bool = False) -> list[str]:
        """Return the lines that `lottery front` prints: the table and its legend."""
        if not self.points:
            return [f"{self.location} has no points yet."]
        listed, recommended = self.list_points(every=every), self._recommended
        table = format_front_table(
            listed, recommended, self.objective, missing=self._missing, rounds=every
        )
        legend = format_legend(self.points, recommended, self.objective) if recommended else []
        if self.objective.limits and not self.front:
            legend = textwrap.wrap(describe_shortfall(self.points, self.objective.limits), 79)
        backbones = format_backbones(listed)
        lines = [*table, "", *backbones, *[""] * bool(backbones), *legend]
        if recommended and (changes := self.compare_classes(recommended)):
            title = f"Test accuracy before the update, and with ticket {recommended.ticket}:"
            lines += ["", title, *format_class_changes(changes)]
        return lines

    def compare_classes(self, point: Point | None = None) -> list[ClassChange]:
        """Return each class's test accuracy under the ticket of `--from`, and under `point`.

        The default is the recommended point. The list is empty unless the run is an update.
        """
        if "update" not in self.manifest.spec or not (point := point or self._recommended):
            return []
        directory = fetch_run_files(self.location, get_details_path(point.ticket))
        details = read_details(directory, point.ticket)
        return list_class_changes(details) if details else []

    def list_points(self, *, every: bool = False) -> list[Point]:
        """Return the front, the baseline and the recommended point, or `every` one, by size."""
        required = self.points if every else [*self.front, self._recommended]
        return select_listed_points(self.points, required, self.objective)

    def rows(self, *, every: bool = False) -> list[dict[str, Any]]:
        """Return the rows that `lottery front --json` prints."""
        rows = build_rows(self.list_points(every=every), self.front, self._stored, self.objective)
        return [{"run": str(self.location)} | row for row in rows]

    def compute_importances(self) -> dict[str, Importance]:
        """Return what `lottery importance` prints: the sampled settings, most important first."""
        sampled_names = Space(self.manifest.spec["space"]).varied_names
        return compute_importances(self.points, self.objective, sampled_names)

    @property
    def environments(self) -> list[Environment]:
        """The library versions of each driver and worker, and the devices that trained."""
        return read_environments(fetch_run_files(self.location, ENVIRONMENTS_FILE))

    @cached_property
    def _recommended(self) -> Point | None:
        return recommend_point(self.points, self.objective) if self.front else None

    def _add_backbone(self, point: Point) -> Point:
        """Complete a point of format 1, whose network and image size are in the spec."""
        if point.network:
            return point
        spec = self.manifest.spec
        network, size = spec["model"].get("name"), max(spec["target"].get("size", [None]))
        return point.model_copy(update={"network": network, "image_size": size})

    def _find_expected_tickets(self) -> set[str]:
        """Return the tickets whose files the search has kept."""
        is_grid = self.manifest.spec["search"]["sampler"] == "grid"
        retained = RetainedPoints(self.objective, self.points, keeps_all=is_grid)
        return {point.ticket for point in self.front} | {
            point.ticket
            for point in self.points
            if point.ticket in retained and (is_grid or point.is_baseline or not point.is_legacy)
        }


def build_rows(
    points: Collection[Point], front: Iterable[Point], stored: Container[str], objective: Objective
) -> list[dict[str, Any]]:
    """Return a row for each of `points`, which include the reference."""
    front_tickets, reference = {point.ticket for point in front}, find_reference(points, objective)
    return [
        {
            "ticket": point.ticket,
            "file": get_ticket_path(point.ticket) if point.ticket in stored else None,
            "on_front": point.ticket in front_tickets,
            "is_reference": point is reference,
            **point.model_dump(mode="json", include={"trial", "round", "replicate", "control"}),
            **point.model_dump(mode="json"),
        }
        for point in points
    ]
