"""`lottery board`: serve one or several runs with TensorBoard."""

import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Option

from lottery.errors import InputError
from search.cli.arguments import RunsArgument
from search.cli.output import print_message, print_warnings

_REFRESH_SECONDS = 30


def serve_board(
    runs: RunsArgument,
    port: Annotated[
        int | None,
        Option(metavar="N", min=0, max=65535, help="Default: the first free port from 6006."),
    ] = None,
) -> None:
    """Open finished or running searches in TensorBoard, for this machine only."""
    from search.runs.location import fetch_run
    from search.runs.manifest import read_manifest

    directories = [fetch_run(run) for run in runs]
    for directory in directories:
        read_manifest(directory)  # Reject any other directory before TensorBoard is imported.
    if len(runs) > 1:
        _serve_comparison(runs, port)

    from search.reporting.tensorboard.events import LOG_DIRECTORY

    title = directories[0].resolve().name
    _serve_logs(directories[0] / LOG_DIRECTORY, title, port, lambda: fetch_run(runs[0]))


def _serve_comparison(runs: Sequence[str], port: int | None) -> NoReturn:
    from search.runs.comparison import Comparison
    from search.runs.location import fetch_run
    from search.runs.run import Run

    comparison = Comparison([Run(run) for run in runs])
    print_warnings(comparison.list_warnings())

    from search.reporting.tensorboard.comparison import ComparisonWriter

    def refresh_logs() -> None:
        for run in runs:
            fetch_run(run)
        writer.write_comparison(Comparison([Run(run) for run in runs]))

    for number in (signal.SIGTERM, signal.SIGHUP):  # Otherwise the directory would remain.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="lottery-board-") as log_directory:
        writer = ComparisonWriter(Path(log_directory))
        writer.write_comparison(comparison)
        _serve_logs(Path(log_directory), ", ".join(comparison.runs), port, refresh_logs)


def _serve_logs(
    log_directory: Path, title: str, port: int | None, refresh_logs: Callable[[], object]
) -> NoReturn:
    from search.reporting.tensorboard.server import start_server

    print(start_server(log_directory, title, port), flush=True)
    print_message("Open this URL in a browser. Ctrl-C stops TensorBoard, not a running search.")
    while True:
        time.sleep(_REFRESH_SECONDS)
        with suppress(InputError, OSError):  # The next attempt may succeed.
            refresh_logs()
