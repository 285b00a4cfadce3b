"""`lottery stop`: interrupt a search that runs in another process or on another machine."""

from search.cli.arguments import RunArgument
from search.cli.output import print_message


def stop_search(run: RunArgument) -> None:
    """Interrupt a search as Ctrl-C does, and wait until it has ended. It can be resumed."""
    from search.runs.location import parse_run_location
    from search.runs.run import Run
    from search.runs.state import has_live_driver, read_current_status, stop_driver

    location = parse_run_location(run)
    if has_live_driver(location):
        stop_driver(location)
        print_message("Stopped. The search's command resumes it.")
    else:
        Run(location)  # It rejects any other directory.
        print_message(f"No search is running in {location}: {read_current_status(location).state}.")
