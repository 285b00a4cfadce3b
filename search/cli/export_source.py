"""The inputs of `lottery export`: a ticket from a run or a file, and its data set.

Invalid requests are rejected before torch is imported.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import lottery
from lottery.data import Dataset, NoHeldOutImagesError, read_held_out_data
from lottery.errors import InputError
from lottery.export import Request
from lottery.models import import_timm_without_dynamo
from lottery.storage import fetch_file
from lottery.tickets import Card, read_card
from search.analysis.points import Point
from search.analysis.selection import TicketSelector, filter_by_limits
from search.formatting import create_decoding_reporter
from search.run_layout import MANIFEST_FILE, get_ticket_path
from search.runs.location import is_directory
from search.runs.run import Run
from search.spec.objective import Objective

if TYPE_CHECKING:
    from lottery.export import ExportReport


def export_from_source(
    location: str | Path,
    request: Request,
    selector: TicketSelector,
    data: str | None,
    print_message: Callable[[str], None],
    references: Sequence[str] = (),
) -> tuple[ExportReport, Objective]:
    """Export from `location`, a run or a ticket file. `data` replaces the run's data.

    `references` name the user's code that rebuilding a ticket may import.
    """
    run = Run(location) if is_directory(location) else None
    source = run.directory if run else fetch_file(location)
    _validate_source(source, request, selector)
    if run:
        ticket = _select_ticket(run, selector, request, data, references, print_message)
    else:
        ticket = _read_ticket(source, request)
        card = _read_card_with_footprint(source) if selector.requires_int8 else ticket.card
        filter_by_limits([Point.from_card(card, 0, 0)], selector.limits)
    dataset = None
    if data is not None:
        try:
            dataset = _read_dataset(data, ticket.card, print_message)
        except NoHeldOutImagesError as error:
            if request.int8:
                raise
            print_message(f"The file's accuracy is not measured. {error}")
    # A float export needs no data: it is verified against the network whose scores are recorded.
    elif run and request.int8:
        try:
            run_data = run.manifest.spec["target"]["data"]
            dataset = _read_dataset(run_data, ticket.card, print_message)
        except InputError as error:
            raise InputError(
                f"The run's data is not usable: {error} If it has moved, give --data."
            ) from error
    return lottery.export_ticket(ticket, request, dataset), run.objective if run else Objective()


def _validate_source(source: Path, request: Request, selector: TicketSelector) -> None:
    output_directory = request.out.resolve().parent
    if output_directory.name == "tickets" and (output_directory.parent / MANIFEST_FILE).exists():
        raise InputError(
            f"--out {request.out} is in a run's tickets directory. Choose another directory."
        )
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a run directory or a ticket file.")
    if source.suffix.lower() in (".onnx", ".c") and source.is_file():
        raise InputError(f"{source} is an export. Give its run, or its .safetensors ticket.")
    if request.plain and request.out.exists() and request.out.samefile(source):
        raise InputError(f"--out {request.out} would replace the ticket. Choose another name.")
    if not source.is_dir() and (options := replace(selector, limits={}).options):
        raise InputError(
            f"{options[0]} selects a ticket from a run, but {source} is a single ticket. "
            "Omit the option."
        )


def _select_ticket(
    run: Run,
    selector: TicketSelector,
    request: Request,
    data: str | None,
    references: Sequence[str],
    print_message: Callable[[str], None],
) -> lottery.Ticket:
    for problem in run.problems:
        print_message(f"Warning: {problem}")
    point = next((point for point in run.points if point.ticket == selector.ticket), None)
    if point and selector.options == ["--ticket"] and not run.has_ticket(point.ticket):
        from lottery.user_code import UserCode
        from search.preparation.rebuilding import rebuild_point

        code = {name: UserCode.from_reference(name, [Path.cwd()]) for name in references}
        rebuilt = rebuild_point(run, point, data, code, print_message)
        request.validate_ticket(rebuilt.card)
        return rebuilt
    while True:
        if selector.requires_int8:
            run.points = [_add_point_footprint(run, point) for point in run.points]
        ticket = run.select_point(selector).ticket
        try:
            return _read_ticket(run.fetch_ticket(ticket), request)
        except FileNotFoundError, InputError:  # A running search deletes dominated tickets.
            previous_point_count, run = len(run.points), Run(run.location)
            path = run.directory / get_ticket_path(ticket)
            if len(run.points) == previous_point_count or path.exists():
                raise


def _add_point_footprint(run: Run, point: Point) -> Point:
    """Return `point` with the RAM and flash of its stored ticket, which format 1 lacks."""
    if point.ram_bytes or not run.has_ticket(point.ticket):
        return point
    figures = _read_card_with_footprint(run.fetch_ticket(point.ticket)).figures
    return point.model_copy(update=figures.model_dump(include={"ram_bytes", "flash_bytes"}))


def _read_card_with_footprint(path: Path) -> Card:
    if (card := read_card(path)).figures.ram_bytes:
        return card
    import_timm_without_dynamo()
    from lottery.tickets import add_footprint  # It imports torch.

    return add_footprint(lottery.Ticket.read(path)).card


def _read_ticket(path: Path, request: Request) -> lottery.Ticket:
    request.validate_ticket(read_card(path))
    import_timm_without_dynamo()
    return lottery.Ticket.read(path)


def _read_dataset(data: str, card: Card, print_message: Callable[[str], None]) -> Dataset:
    held_out = read_held_out_data(data, card, create_decoding_reporter(print_message))
    dataset = held_out.build_dataset()
    if dataset.identity != card.data:
        print_message(f"{data} differs from the ticket's training data, so accuracy may differ.")
        if held_out.trained_count or held_out.unknown_counts:
            print_message(held_out.selection_note)
    return dataset
