"""Stopped trials and failing workers, on the real Ray and Tune."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from search.cluster.connection import OPENMP_SPIN_COUNT
from search.runs.journal import read_points
from tests.support.commands import (
    get_isolation_prefix,
    get_private_ray_environment,
    read_run_log,
    read_run_trials,
)
from tests.support.fault_injection import SCENARIOS

# Ray's memory monitor sees the whole machine, so the multi-node cluster must not run concurrently.
pytestmark = pytest.mark.xdist_group("multi-node")

ROOT = Path(__file__).parents[3]


def read_memory_usage():
    """Return the used and total bytes, as Ray's memory monitor counts them."""
    script = """
from ray._common.utils import get_system_memory
from ray._private.utils import get_used_memory
print(get_used_memory(), get_system_memory())"""
    return map(float, subprocess.check_output([sys.executable, "-c", script]).split())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The directory with the run of each scenario."""
    directory, names = tmp_path_factory.mktemp("scenarios"), list(SCENARIOS)
    environment = get_private_ray_environment(directory) | {"PYTHONPATH": str(ROOT)}
    used_bytes, total_bytes = read_memory_usage()
    if total_bytes - used_bytes < 12e9:
        names.remove("node-memory")
    else:
        environment["RAY_memory_usage_threshold"] = str((used_bytes + 5e9) / total_bytes)
    command = [sys.executable, "-m", "tests.support.fault_injection", directory, *names]
    subprocess.run([*get_isolation_prefix(), *command], env=environment, check=True, timeout=300)
    return directory


def list_retries(run):
    return re.findall(
        r"Trial (\d) lost its worker and will be retried\. (.*?)\.", read_run_log(run)
    )


def list_rounds(run):
    return [(point.trial, point.round) for point in read_points(run / "journal.log")]


@pytest.fixture(scope="module")
def calls(runs):
    return json.loads((runs / "timing/calls.json").read_text())


def test_the_process_and_thread_that_ran_a_timing_call_then_train(runs, calls):
    assert json.loads((runs / "timing/thread.json").read_text()) in calls["later_threads"]
    assert [(trial.ended, trial.error) for trial in read_run_trials(runs / "timing")] == [
        (True, None)
    ]


def test_only_the_worker_whose_call_failed_is_replaced(runs, calls):
    kept_threads = [thread for thread in calls["later_threads"] if thread in calls["first_threads"]]
    assert len(kept_threads) == 1
    assert kept_threads == calls["surviving_threads"]
    assert "Warning" not in read_run_log(runs / "timing")


def test_workers_import_their_modules_before_the_job_exists(calls):
    assert calls["is_preloaded"] == [True, True]


def test_workers_limit_the_spinning_of_openmp_threads(calls):
    assert calls["spin_counts"] == [str(OPENMP_SPIN_COUNT)] * 2


def test_a_trial_is_retried_after_a_worker_failure_until_it_reaches_the_limit(runs):
    run = runs / "retries"
    assert list_retries(run) == [
        ("0", "Its process was killed or crashed"),
        *[("1", "It ran out of memory")] * 2,
    ]
    errors = [trial.error and trial.error.partition(".")[0] for trial in read_run_trials(run)]
    assert errors == [None, "It ran out of memory", None]
    assert list_rounds(run) == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 1), (2, 1), (2, 2), (2, 3)]


def test_all_trials_continue_after_ray_kills_one_worker_for_memory(runs):
    if not (run := runs / "node-memory").exists():
        pytest.skip("needs 12 GB of free memory")
    # Ray may also kill other workers, before the memory is released.
    assert ("0", "It ran out of memory") in list_retries(run)
    assert [(trial.ended, trial.error) for trial in read_run_trials(run)] == [(True, None)] * 2
    pruned_rounds = sorted((trial, index) for trial, index in list_rounds(run) if index)
    assert pruned_rounds == [(0, 1), (0, 2), (0, 3), (1, 1), (1, 2), (1, 3)]


def test_workers_that_cannot_start_fail_the_search_and_consume_no_trial(runs):
    run = runs / "missing-package"
    expected = "No worker could start. A node lacks the package a_missing_package."
    assert (run / "error.txt").read_text().startswith(expected)
    assert read_run_trials(run) == []


def test_a_paused_trial_stops_immediately_and_counts_towards_the_budget(runs):
    log = read_run_log(runs / "paused")
    pauses = list(re.finditer(r"(trial \d+) is paused", log))
    assert pauses
    assert not any(f"{pause[1]} round" in log[pause.end() :] for pause in pauses)
    trials = read_run_trials(runs / "paused")
    assert [trial.ended for trial in trials] == [True] * 8
    assert sum(trial.paused for trial in trials) == len(pauses)


def test_the_time_budget_stops_a_running_trial(runs):
    assert list_rounds(runs / "timeout") == [(0, 0), (0, 1), (0, 2), (0, 3), (1, 1), (1, 2)]
    assert not (runs / "timeout/error.txt").exists()
