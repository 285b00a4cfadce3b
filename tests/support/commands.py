"""Running the `lottery` command, in process or in a network namespace, and reading its runs."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import chdir, nullcontext, redirect_stderr, redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from unittest.mock import Mock, patch

import psutil
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from search.cli import main
from search.runs.journal import read_trials

BIN_DIRECTORY = Path(sys.executable).parent

# A new network namespace has only `lo`, which is down. SIOCSIFFLAGS sets IFF_UP on it.
_ENABLE_LOOPBACK_SCRIPT = """
import fcntl, os, socket, sys
request = b"lo" + bytes(14) + (1).to_bytes(2, sys.byteorder) + bytes(22)
with socket.socket() as handle:
    fcntl.ioctl(handle, 0x8914, request)
os.execvp(sys.argv[1], sys.argv[1:])
"""


@cache
def get_isolation_prefix(*namespace_options):
    """Return the command prefix that allows only loopback, or [] if namespaces are unsupported."""
    user_options = [] if os.geteuid() == 0 else ["--map-root-user"]
    prefix = ["unshare", *user_options, "--net", *namespace_options]
    prefix += [sys.executable, "-c", _ENABLE_LOOPBACK_SCRIPT]
    is_supported = shutil.which("unshare") and not subprocess.call([*prefix, "true"])
    return prefix if is_supported else []


needs_isolation = pytest.mark.skipif(not get_isolation_prefix(), reason="needs a network namespace")


def build_command(*arguments):
    return [*get_isolation_prefix(), str(BIN_DIRECTORY / "lottery"), *map(str, arguments)]


def run_lottery(*arguments, status=0, **options):
    """Run the installed command in a child process. A search uses the real Ray."""
    process = subprocess.run(
        build_command(*arguments), capture_output=True, text=True, timeout=300, **options
    )
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr
    return process


def invoke_lottery(*arguments, status=0, cwd=".", terminal=None, renders_plots=False):
    """Run a command in this process, and return what `run_lottery` does.

    A search runs its trials with `LocalExecutor` instead of Ray. It builds its plots, but saves
    them as blank images unless `renders_plots`, because rendering takes a second. If `terminal` is
    given, that `StringIO` receives both output streams.
    """
    argv = ["lottery", *map(str, arguments)]
    stdout, stderr = terminal or StringIO(), terminal or StringIO()
    skips_rendering = argv[1:2] == ["search"] and not renders_plots
    with (
        patch.object(sys, "argv", argv),
        patch("matplotlib.figure.Figure.savefig", _save_blank_image)
        if skips_rendering
        else nullcontext(),
        patch.multiple(
            "search.cli.commands.search",
            open_ray_backend=lambda address: nullcontext(_start_local_executor),
            InterruptHandler=lambda on_timeout: Mock(first_signal=None),  # Signals stay pytest's.
        ),
        chdir(cwd),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    assert (exit_info.value.code or 0) == status, stderr.getvalue()
    return subprocess.CompletedProcess(argv, status, stdout.getvalue(), stderr.getvalue())


def _save_blank_image(figure, file, **options):
    Image.new("RGB", (1, 1)).save(file, "PNG")


def _start_local_executor(cluster, print_message):
    from tests.support.local_executor import LocalExecutor

    return LocalExecutor()


def list_imported_modules(*arguments, status=0):
    """Run the installed command, and return the names of the modules that it imports."""
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    lines = run_lottery(*arguments, status=status, env=environment).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def read_front_rows(run, *options):
    """Return the rows of `front --json` without `run`, so that those of two runs can be equal."""
    rows = json.loads(invoke_lottery("front", run, "--json", *options).stdout)
    assert {row.pop("run") for row in rows} <= {str(run).rstrip("/")}
    return rows


def read_run_status(run):
    return json.loads((run / "status.json").read_text())


def read_run_trials(run):
    return read_trials(run / "journal.log")


def read_run_log(run):
    path = run / "search.log"
    return path.read_text("utf-8") if path.exists() else ""


def read_scalars(directory, tag):
    events = EventAccumulator(str(directory)).Reload().Scalars(tag)
    return [(event.step, event.value) for event in events]


def get_isolated_cache_environment(directory):
    return os.environ | {"LOTTERY_CACHE": str(directory / "cache")}


def get_private_ray_environment(directory):
    """Return an environment with its own cache, in which a private Ray has one CPU.

    Multi-threaded training is many times slower while other tests occupy the cores.
    """
    return get_isolated_cache_environment(directory) | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}


def list_processes_in(directory):
    """Return the names of the processes whose working directory is in `directory`."""
    infos = (process.info for process in psutil.process_iter(["cwd", "name"]))
    return [info["name"] for info in infos if (info["cwd"] or "").startswith(str(directory))]


def wait_until(condition, timeout=240, interval=0.1):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(interval)
