"""`lottery search`: start or resume a search."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Argument, Option

from lottery.data import describe_data_sources
from lottery.errors import InputError
from lottery.storage import RemotePath, is_uri
from search.cli.arguments import parse_input_location, parse_local_path
from search.cli.interrupts import InterruptHandler
from search.cli.output import print_message
from search.cluster.jobs import is_job_address, make_path_persistent, read_job_runtime_env
from search.errors import SearchFailed, UploadFailed
from search.execution.executor import open_ray_backend
from search.run_layout import JOB_ID_VARIABLE, MANIFEST_FILE

if TYPE_CHECKING:
    from search.runs.location import RunLocation
    from search.spec.schema import Spec

_OUTAGE_TIMEOUT_SECONDS, _INTERRUPTED_OUTAGE_TIMEOUT_SECONDS = 600, 15
"""How long the last upload is retried after a search has ended, and after an interrupt."""


def search_tickets(
    what: Annotated[
        str,
        Argument(
            help="A spec file, a preset (demo, paper-tomato, paper-norb), "
            f"{describe_data_sources()}."
        ),
    ],
    out: Annotated[
        str | None,
        Option(
            metavar="RUN",
            help="A directory, or an s3:// or gs:// URI. Default: results/<its name>.",
        ),
    ] = None,
    trials: Annotated[
        int | None, Option(metavar="N", min=1, help="The run's total trials.")
    ] = None,
    time_limit: Annotated[
        str | None, Option("--time", metavar="10m", help="The run's total time. Default: 1h.")
    ] = None,
    address: Annotated[
        str | None,
        Option(
            metavar="RAY",
            help="A Ray cluster: auto, host:port, or http://HEAD:8265 to submit a job.",
        ),
    ] = None,
    detach: Annotated[
        bool, Option("--detach", help="Return once the search is accepted. See status and stop.")
    ] = False,
    max_nonzero: Annotated[
        int | None, Option(metavar="N", min=1, help="Search within N non-zero parameters.")
    ] = None,
    max_macs: Annotated[
        int | None, Option(metavar="N", min=1, help="Search within N multiply-adds.")
    ] = None,
    max_ram: Annotated[
        str | None, Option(metavar="128kB", help="Search within this RAM, as int8 C.")
    ] = None,
    max_flash: Annotated[
        str | None, Option(metavar="256kB", help="Search within this flash, as int8 C.")
    ] = None,
    from_ticket: Annotated[
        str | None,
        Option("--from", metavar="TICKET|RUN", help="Update a ticket for new images or classes."),
    ] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a key of the spec.")
    ] = None,
) -> None:
    """Search for tickets. The same command resumes the run, and a larger budget extends it."""
    location = None if out is None else _parse_out(out)
    totals = {"trials": trials, "time": time_limit}
    budget = {key: value for key, value in totals.items() if value is not None}
    limits = {"nonzero": max_nonzero, "macs": max_macs, "ram": max_ram, "flash": max_flash}
    overrides = list(overrides or ())
    overrides += [f"limits.{key}={json.dumps(n)}" for key, n in limits.items() if n is not None]
    if from_ticket is not None:
        quoted_location = json.dumps(parse_input_location(from_ticket), ensure_ascii=False)
        overrides.append(f"update.ticket={quoted_location}")

    def get_location() -> RunLocation:
        from search.spec.parsing import get_default_run_directory

        return location or make_path_persistent(get_default_run_directory(what))

    def read_arguments() -> tuple[Spec, RunLocation]:
        from search.spec.parsing import read_spec

        return read_spec(what, overrides, budget), get_location()

    if address and is_job_address(address):
        from search.cli.launch import submit_search

        if location is None:
            raise InputError(
                "An http --address needs --out: an s3:// or gs:// URI, or a directory that the "
                "cluster's head shares with this machine."
            )
        submit_search(*read_arguments(), address, detach=detach)
        if not detach:
            _print_results(location)
    elif detach and JOB_ID_VARIABLE not in os.environ:
        from search.cli.launch import detach_search

        detach_search(sys.argv[1:], get_location())
    else:
        _search_in_process(read_arguments, address)


def _parse_out(out: str) -> RunLocation:
    if is_uri(out):
        return RemotePath.parse_uri(out)
    return make_path_persistent(parse_local_path(out))


def _search_in_process(
    read_arguments: Callable[[], tuple[Spec, RunLocation]], address: str | None
) -> None:
    start_time, location = time.monotonic(), None
    interrupts = InterruptHandler(lambda number: _exit_interrupted(number, location))

    def get_upload_timeout() -> float:
        if interrupts.first_signal is None:
            return _OUTAGE_TIMEOUT_SECONDS
        interrupts.stop_handling()  # The last upload may outlast the handler's grace period.
        return _INTERRUPTED_OUTAGE_TIMEOUT_SECONDS

    try:
        # Ray starts in the background while the slow modules are imported.
        with ExitStack() as storage, open_ray_backend(address) as start_executor:
            spec, location = read_arguments()
            if isinstance(run_directory := location, RemotePath):
                from search.runs.working_copy import open_working_copy

                wait_start = time.monotonic()
                # While trials run, `sys.stderr` is redirected to Ray's log.
                report = partial(print, file=sys.stderr, flush=True)
                working_copy = open_working_copy(run_directory, report, get_upload_timeout)
                run_directory = storage.enter_context(working_copy)
                start_time += time.monotonic() - wait_start
            from search.preparation.context import list_spec_data

            listings = list_spec_data(spec, run_directory)

            from search.driver import run_search  # Last, so that bad input is reported sooner.

            run_search(spec, listings, run_directory, start_executor, start_time, location)
    except (KeyboardInterrupt, Exception) as error:
        interrupts.stop_handling()
        # Ray, and a module that is being imported, convert an interrupt to other exceptions.
        if interrupts.first_signal is not None:
            if has_failed := isinstance(error, UploadFailed):
                print_message(f"Error: {error}")
            _exit_interrupted(interrupts.first_signal, location, has_failed=has_failed)
        if isinstance(error, SearchFailed):
            with suppress(OSError):
                _print_results(location)
        raise
    interrupts.stop_handling()
    _print_results(location)


def _exit_interrupted(
    signal_number: int, location: RunLocation | None, *, has_failed: bool = False
) -> NoReturn:
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # Undo any redirection to Ray's log.
    with suppress(OSError):  # The terminal may have been closed.
        print("Interrupted. The same command resumes.", file=sys.stderr)
        _print_results(location)
        print(end="", flush=True)
    # Interrupted threads could block a normal exit.
    os._exit(0 if _is_stopped_job() and not has_failed else 128 + signal_number)


def _is_stopped_job() -> bool:
    """Return whether `lottery stop` ended a Ray job. KubeRay would retry one that failed."""
    if read_job_runtime_env() is None:
        return False
    from search.runs.run_lock import stop_request

    return stop_request.is_set()


def _print_results(location: RunLocation | None) -> None:
    from search.reporting.reports.front import print_front, print_next_steps
    from search.runs.location import list_top_level
    from search.runs.run import Run

    # The process that launched a job prints the results itself, or has exited.
    if JOB_ID_VARIABLE in os.environ or not (
        location and MANIFEST_FILE in list_top_level(location)
    ):
        return
    if (run := Run(location)).points:
        if sys.stdout.isatty():
            print()
        print_front(run)
        print_next_steps(run)
