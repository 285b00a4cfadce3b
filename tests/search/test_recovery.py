"""A search on the real Ray that is stopped in several ways, and resumed by the same command."""

import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from lottery import load
from search.reporting.tensorboard.writer import HYPERVOLUME_TAG
from search.runs.journal import read_points
from tests.support.commands import (
    build_command,
    get_isolation_prefix,
    get_private_ray_environment,
    invoke_lottery,
    list_processes_in,
    read_front_rows,
    read_run_log,
    read_run_status,
    read_run_trials,
    read_scalars,
    wait_until,
)
from tests.support.sample_search import KILL_COUNT, TRIALS
from tests.support.seeds import SEED


class ResumableSearch:
    def __init__(self, workspace, directory, ray_tmpdir):
        self.run, self._ray_tmpdir = directory / "run", ray_tmpdir
        self.environment = get_private_ray_environment(directory) | {"RAY_TMPDIR": ray_tmpdir}
        self.environment["PYTHONHASHSEED"] = str(SEED + 1)  # It differs from the shared run's.
        self.arguments = ["search", workspace / "spec.toml", "--trials", TRIALS, "--out"]

    def start_driver(self):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = build_command(*self.arguments, self.run)
        return subprocess.Popen(command, env=self.environment, **pipes)

    def list_logged_rounds(self):
        return re.findall(r"trial (\d+) round +(\d+):", read_run_log(self.run))

    def wait_for_rounds(self, count):
        expected_count = len(self.list_logged_rounds()) + count
        wait_until(lambda: len(self.list_logged_rounds()) >= expected_count, interval=0.01)

    def assert_clean_exit(self):
        """Assert that the driver left no process or scratch file, and stored each logged round."""
        wait_until(lambda: not list_processes_in(self._ray_tmpdir))
        assert not any(Path(self._ray_tmpdir).iterdir())
        if logged := self.list_logged_rounds():
            rows = read_front_rows(self.run, "--all")
            stored = [(str(row["trial"]), str(row["round"])) for row in rows]
            assert all(logged.count(key) == stored.count(key) == 1 for key in logged)
            assert all(load(self.run / row["file"]) for row in rows if row["on_front"])


def run_until_disk_is_full(search):
    """Run on a file system with space for the baseline, but not for the first pruned ticket."""
    mount_point = search.run.with_name("small")
    mount_point.mkdir()
    script = """mount -t tmpfs -o size=760k small "$MOUNT_POINT"
    "$@"; status=$?; cp -a "$MOUNT_POINT/run" "$MOUNT_POINT/.."; exit $status"""
    command = build_command(*search.arguments, mount_point / "run")
    process = subprocess.run(
        [*get_isolation_prefix("--mount"), "sh", "-c", script, "sh", *command],
        env=search.environment | {"MOUNT_POINT": str(mount_point)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 1, process.stderr
    assert "Error: The disk is full" in process.stderr
    assert "baseline" in process.stdout
    search.assert_clean_exit()


def terminate_after_one_round(search):
    """Send SIGTERM after the next round, and return the seconds that it took to get there."""
    with search.start_driver() as driver:
        start_time = time.monotonic()
        search.wait_for_rounds(1)
        startup_seconds = time.monotonic() - start_time
        driver.terminate()
        stdout, _ = driver.communicate(timeout=120)
    assert (driver.returncode, read_run_status(search.run)["state"]) == (143, "interrupted")
    assert stdout.startswith(invoke_lottery("front", search.run).stdout)
    search.assert_clean_exit()
    return startup_seconds


def kill_driver(search, round_count, delay):
    with search.start_driver() as driver:
        search.wait_for_rounds(round_count)
        time.sleep(delay)
        driver.kill()
        driver.communicate()
    assert driver.returncode == -signal.SIGKILL
    search.assert_clean_exit()


def complete_in_process(search):
    """Run the remaining trials without starting Ray again, on one thread as its worker does."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with patch.dict(os.environ, LOTTERY_CACHE=search.environment["LOTTERY_CACHE"]):
            invoke_lottery(*search.arguments, search.run, renders_plots=True)
    finally:
        torch.set_num_threads(thread_count)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only CPU training is deterministic")
def test_a_resumed_search_equals_an_uninterrupted_one_after_a_full_disk_signals_and_a_move(
    run, workspace, tmp_path, ray_tmpdir
):
    search, generator = ResumableSearch(workspace, tmp_path, ray_tmpdir), random.Random(SEED)
    expected_rows = read_front_rows(run, "--all")
    if get_isolation_prefix("--mount"):
        run_until_disk_is_full(search)
    startup_seconds = terminate_after_one_round(search)
    for index in range(KILL_COUNT):
        if index % 4 == 1:  # During start-up.
            kill_driver(search, 0, generator.uniform(0, 0.7 * startup_seconds))
        else:
            rounds_left = len(expected_rows) - len(read_points(search.run / "journal.log"))
            max_rounds = max(1, rounds_left // (KILL_COUNT - index + 1))
            kill_driver(search, generator.randint(1, max_rounds), generator.uniform(0, 0.2))
    resumed = search.run = search.run.rename(tmp_path / "moved")

    complete_in_process(search)

    search.assert_clean_exit()
    assert read_front_rows(resumed, "--all") == expected_rows
    assert read_run_trials(resumed) == read_run_trials(run)
    assert read_run_status(resumed)["trials"] == TRIALS
    assert {p.name for p in resumed.glob("tickets/*")} == {p.name for p in run.glob("tickets/*")}
    for name in ("front.csv", "front.png"):
        assert (resumed / name).read_bytes() == (run / name).read_bytes()
    assert len(list(resumed.glob("tensorboard/points/*/*"))) == len(expected_rows) + 1
    scalars = read_scalars(resumed / "tensorboard/search", HYPERVOLUME_TAG)
    seconds, volumes = map(list, zip(*scalars, strict=True))
    assert (seconds, volumes) == (sorted(set(seconds)), sorted(volumes))
    assert len(list(resumed.glob("tensorboard/trial-*"))) == TRIALS
    for trial_directory in run.glob("tensorboard/trial-*"):
        for tag in ("target/loss", "chain/nonzero"):
            expected = read_scalars(trial_directory, tag)
            assert read_scalars(resumed / "tensorboard" / trial_directory.name, tag) == expected
