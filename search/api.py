"""`find_tickets`, the Python interface to `lottery search`.

The search runs in a child process. Ray can be restricted to loopback only before it is imported,
and the caller keeps its own signal handlers, environment and memory.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import tomli_w

import lottery
from lottery.data import Dataset
from lottery.errors import InputError
from lottery.storage import expand_user, is_uri
from lottery.user_code import UserCode
from search.analysis.points import Point
from search.cluster.jobs import make_path_persistent
from search.errors import SearchFailed
from search.runs.data_snapshot import get_size_assignments, store_data_object
from search.runs.run import Run
from search.spec.object_overrides import share_objects
from search.spec.parsing import get_default_run_directory

if TYPE_CHECKING:
    from lottery.data import LabelledImages

_DEFAULT_DATA_RUN = Path("results", "dataset")


def find_tickets(
    what: str | Path | Dataset | LabelledImages,
    out: str | Path | None = None,
    *,
    trials: int | None = None,
    time: str | None = None,
    address: str | None = None,
    from_ticket: str | Path | Run | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Run:
    """Run or resume a search, as `lottery search` does, and return its run.

    `what` may also be a torch `Dataset`, a pair (images, labels), or the result of `data_from`.
    `overrides` maps keys of the spec to values, such as {"train.turns": True}. A key that takes
    `module:attribute` also takes the object itself. `from_ticket` is `--from`.
    """
    is_location, run_directory = isinstance(what, str | os.PathLike), out
    if run_directory is None:
        run_directory = get_default_run_directory(str(what)) if is_location else _DEFAULT_DATA_RUN
    if not is_uri(run_directory) and run_directory:
        run_directory = make_path_persistent(expand_user(run_directory))
    options: dict[str, object] = {
        "out": run_directory,
        "trials": trials,
        "time": time,
        "address": address,
    }
    options["from"] = from_ticket.location if isinstance(from_ticket, Run) else from_ticket
    arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
    with (
        share_objects(overrides or {}) as (values, environment),
        nullcontext(what) if is_location else store_data_object(what, run_directory) as location,
    ):
        assignments = list(format_overrides(values))
        if not (from_ticket or any(text.startswith("space.image_size") for text in assignments)):
            assignments[:0] = get_size_assignments(what)
        arguments += [f"--set={assignment}" for assignment in assignments]
        _run_in_child_process(["search", *arguments, "--", str(location)], environment)
    return Run(run_directory)


def rebuild_ticket(
    run: Run,
    point: Point,
    *,
    data: str | Path | None = None,
    code: Mapping[str, object] | None = None,
) -> lottery.Ticket:
    """Return the ticket of any point, from the run, from the stage cache or by training its chain.

    `data` is the run's data, if it has moved. `code` maps the `module:attribute` names in the
    point's settings to your objects. Messages go to `sys.stderr`.
    """
    if run.has_ticket(point.ticket):
        return run.ticket(point)
    from search.preparation.rebuilding import rebuild_point

    user_code = {name: UserCode.from_object(value, name) for name, value in (code or {}).items()}
    location = None if data is None else str(data)
    return rebuild_point(run, point, location, user_code, partial(print, file=sys.stderr))


def format_overrides(overrides: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    """Yield the `KEY=VALUE` arguments of `--set` that are equivalent to `overrides`."""
    for name, value in overrides.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield f"{key}={{}}"  # A mapping replaces the whole table.
            yield from format_overrides(value, f"{key}.")
        else:
            document = tomli_w.dumps({"value": _convert_to_toml_type(key, value)})
            yield f"{key}={document.removeprefix('value = ')}"


def _convert_to_toml_type(key: str, value: object) -> object:
    if hasattr(value, "tolist"):  # A NumPy scalar or array, or a tensor.
        value = value.tolist()
    if value is None:
        raise InputError(f"overrides: {key} is None, which a spec cannot hold. Omit the key.")
    if isinstance(value, list | tuple):
        return [_convert_to_toml_type(key, item) for item in value]
    return value if isinstance(value, int | float) else str(value)


def _run_in_child_process(arguments: Sequence[str], environment: Mapping[str, str]) -> None:
    """Run a `lottery` command, and raise the exception that it raised, if any."""
    # multiprocessing would import the caller's script again, and so need a `__main__` guard.
    command = [sys.executable, "-P", "-m", "search.cli.child_process"]
    with tempfile.TemporaryFile() as error_file:
        with subprocess.Popen(
            [*command, str(error_file.fileno()), *arguments],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[error_file.fileno()],
            encoding="utf-8",
            errors="replace",
            env={**os.environ, **environment, "PYTHONIOENCODING": "utf-8"},
        ) as child:
            assert child.stderr
            try:
                for line in child.stderr:  # A notebook displays `sys.stderr`, not descriptor 2.
                    print(line, end="", file=sys.stderr)
            except BaseException:
                child.send_signal(signal.SIGINT)
                child.communicate()
                raise
        error_file.seek(0)
        if pickled_error := error_file.read():
            raise pickle.loads(pickled_error)
    if child.returncode:
        raise SearchFailed(
            f"The search process exited with status {child.returncode}; see its output on "
            "sys.stderr. The same call resumes the run."
        )
