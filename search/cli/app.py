"""The `lottery` application: its commands, and the exit status of each kind of error."""

import atexit
import errno
import gc
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from lottery.errors import ExportFailed, InputError
from lottery.storage import restore_uris
from search.cli.commands import (
    board,
    check,
    download,
    evaluate,
    export,
    front,
    importance,
    predict,
    search,
    status,
    stop,
)
from search.errors import SearchFailed

_BAD_PATH_ERRNOS = (errno.EEXIST, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.EROFS)

app = typer.Typer(
    help="Search for small, accurate image classifiers by lottery-ticket transfer.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("search")(search.search_tickets)
app.command("status")(status.show_status)
app.command("stop")(stop.stop_search)
app.command("front")(front.show_front)
app.command("board")(board.serve_board)
app.command("importance")(importance.show_importance)
app.command("export")(export.export_ticket)
app.command("predict")(predict.predict_labels)
app.command("evaluate")(evaluate.evaluate_classifier)
app.command("check")(check.check_data)
app.command("download")(download.download_weights)


def main() -> None:
    """Run the command in `sys.argv`. Exit with 2 for bad input, and 1 for other failures."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # Class names may be in any script.
    atexit.register(_skip_final_collection)
    try:
        with configure_command():
            app(prog_name="lottery")
    except (ExportFailed, InputError, SearchFailed, OSError) as error:
        print(f"Error: {restore_uris(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


@contextmanager
def configure_command() -> Iterator[None]:
    """Configure the process for a command, and raise `InputError` for an unusable path."""
    gc.set_threshold(50_000)  # At the default threshold, collection is a fifth of the import time.
    try:
        yield
    except OSError as error:
        if error.errno in _BAD_PATH_ERRNOS:
            raise InputError(str(error)) from error
        raise


def _skip_final_collection() -> None:
    """Save the half second that collecting torch's modules takes at exit."""
    if "triton" not in sys.modules:  # It would list its uncollected objects as leaks.
        gc.freeze()
