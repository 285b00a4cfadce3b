"""`lottery status`: print the state of a search, and its front so far."""

from search.cli.arguments import JsonOption, RunArgument
from search.cli.output import print_json, print_warnings


def show_status(run: RunArgument, as_json: JsonOption = False) -> None:
    """Show whether a search is running, its budget, its workers and the front so far."""
    from search.reporting.reports.status import get_status_fields, print_status, read_run_report

    report = read_run_report(run)
    print_warnings(report.run.problems if report.run else ())
    if as_json:
        print_json(get_status_fields(report))
    else:
        print_status(report)
