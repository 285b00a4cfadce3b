"""`lottery export`: write a ticket in a deployable format."""

from typing import Annotated

from typer import Argument, Option

from lottery.export import describe_suffixes
from search.cli.arguments import parse_input_location, parse_local_path
from search.cli.output import print_message

_INT8_SUFFIXES = describe_suffixes(lambda entry: entry.supports_int8)


def export_ticket(
    source: Annotated[
        str, Argument(metavar="RUN|TICKET", help="A run directory or a ticket file.")
    ],
    out: Annotated[str, Option(metavar="FILE", help=f"A {describe_suffixes()} file.")],
    within: Annotated[
        float | None,
        Option(metavar="POINTS", help="The smallest within POINTS percentage points of the best."),
    ] = None,
    max_nonzero: Annotated[
        int | None, Option(metavar="N", help="The best with at most N non-zero parameters.")
    ] = None,
    max_macs: Annotated[
        int | None, Option(metavar="N", help="The best with at most N multiply-adds.")
    ] = None,
    max_ram: Annotated[
        str | None, Option(metavar="128kB", help="The best within this RAM, as int8 C.")
    ] = None,
    max_flash: Annotated[
        str | None, Option(metavar="256kB", help="The best within this flash, as int8 C.")
    ] = None,
    ticket: Annotated[
        str | None, Option(metavar="ID", help="Any ticket of `front --all`, rebuilt if need be.")
    ] = None,
    int8: Annotated[
        bool, Option("--int8", help=f"Quantise to 8 bits, for {_INT8_SUFFIXES} files.")
    ] = False,
    accept_loss: Annotated[
        bool, Option("--accept-loss", help="Export even if int8 loses over one percentage point.")
    ] = False,
    plain: Annotated[
        bool, Option("--plain", help="Not packed: timm's state dict, or ordinary ONNX weights.")
    ] = False,
    data: Annotated[
        str | None, Option("--data", metavar="DATA", help="The ticket's data. Default: the run's.")
    ] = None,
    references: Annotated[
        list[str] | None,
        Option("--import", metavar="MODULE:NAME", help="Your code, if --ticket rebuilds with it."),
    ] = None,
) -> None:
    """Write a ticket: by default, the smallest whose validation score is on par with the best."""
    from lottery.export import Request
    from search.analysis.selection import TicketSelector
    from search.cli.export_source import export_from_source
    from search.reporting.reports.export import print_export_report

    selector = TicketSelector.from_options(
        within,
        ticket,
        max_nonzero=max_nonzero,
        max_macs=max_macs,
        max_ram=max_ram,
        max_flash=max_flash,
    )
    output_path = parse_local_path(out)
    # Float C would exceed the limit that selected the ticket.
    int8 = int8 or (selector.requires_int8 and output_path.suffix.lower() == ".c")
    request = Request(output_path, int8, accept_loss, plain)
    location = parse_input_location(source)
    report, objective = export_from_source(
        location, request, selector, data, print_message, references or ()
    )
    print_export_report(report, objective)
    if objective.limits.requires_int8 and request.suffix == ".c" and not int8:
        print_message("Warning: this is float C. The run's limits and scores are for --int8.")
