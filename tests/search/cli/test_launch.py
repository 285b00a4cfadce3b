"""`--detach`, `status` and `stop`, and what a submission sends."""

import json
import shutil
import signal
import sys
import threading
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

import lottery
from search import Run
from search.cli.commands.search import _exit_interrupted
from search.cluster.jobs import make_path_persistent
from search.runs.run_lock import lock_run
from search.spec.parsing import read_spec
from tests.support.commands import (
    get_private_ray_environment,
    invoke_lottery,
    list_imported_modules,
    read_front_rows,
    run_lottery,
    wait_until,
)
from tests.support.local_executor import LocalExecutor


def read_status(run):
    return json.loads(invoke_lottery("status", run, "--json").stdout)


def test_a_detached_search_runs_until_it_is_stopped(workspace, tmp_path):
    run, environment = tmp_path / "run", get_private_ray_environment(tmp_path)
    search = ["search", workspace / "spec.toml", "--out", run, "--detach"]
    try:
        assert f"status {run}" in run_lottery(*search, env=environment).stderr
        assert read_status(run).items() >= {"state": "running", "budget_seconds": 3600}.items()
        assert "Another search" in run_lottery(*search, env=environment, status=2).stderr
        wait_until(lambda: read_status(run)["busy_workers"] and read_status(run)["front"])
        assert "Workers: 1 of 1 busy" in invoke_lottery("status", run).stdout
        invoke_lottery("stop", run)
        assert read_status(run)["state"] == "interrupted"
    finally:
        for process in psutil.process_iter(["cmdline"]):
            if str(run) in (process.info["cmdline"] or ()):
                process.send_signal(signal.SIGKILL)


@pytest.mark.parametrize(
    ("is_job", "is_stopped", "expected"), [(True, True, 0), (True, False, 143), (False, True, 143)]
)
def test_only_a_ray_job_that_stop_ends_exits_with_0(
    is_job, is_stopped, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr("search.runs.run_lock.stop_request", threading.Event())
    monkeypatch.setattr("os.kill", kill := Mock())
    monkeypatch.setattr("os._exit", exit_process := Mock())
    for name in ("stdout", "stderr"):  # The command restores the original streams.
        monkeypatch.setattr(sys, name, getattr(sys, name))
    if is_job:
        monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    if is_stopped:
        with lock_run(tmp_path):
            (tmp_path / ".stop").touch()
            wait_until(lambda: kill.called)
    _exit_interrupted(signal.SIGTERM, None)
    exit_process.assert_called_once_with(expected)


def test_a_run_whose_driver_vanished_is_dead(run, tmp_path):
    assert read_status(run)["state"] == "finished"
    assert read_status(run)["front"] == Run(run).rows()
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "status.json").write_text('{"state": "running", "seconds": 1, "workers": 2}')
    assert read_status(copy).items() >= {"state": "dead", "workers": 0}.items()
    assert "No search is running" in invoke_lottery("stop", copy).stderr
    assert not {"torch", "ray"} & list_imported_modules("status", copy)
    for command in ("status", "stop"):
        assert "is not a run" in invoke_lottery(command, tmp_path / "absent", status=2).stderr


def test_a_detached_search_is_readable_while_it_waits_for_a_worker_and_after_it_fails(
    workspace, tmp_path, monkeypatch
):
    run, seen = tmp_path / "run", []

    def measure_timings(*arguments):
        seen.append((read_status(run)["state"], read_status(run)["job"], read_front_rows(run)))
        raise lottery.InputError("No node started.")

    monkeypatch.setenv("LOTTERY_JOB_ID", "job")
    monkeypatch.setattr(LocalExecutor, "measure_timings", measure_timings)
    search = ["search", workspace / "spec.toml", "--out", run, "--trials=1"]
    invoke_lottery(*search, "--set=train={}", status=2)
    assert seen == [("running", "job", [])]
    assert read_status(run).items() >= {"state": "failed", "error": "No node started."}.items()
    invoke_lottery(*search)
    assert read_status(run)["state"] == "finished" and not (run / "pending.json").exists()


@pytest.fixture
def job(monkeypatch):
    """A Ray job that refuses its input, and first reads the spec and the data that it is sent."""
    job = Mock(get_exit_status=lambda: 2, read_new_output=lambda: "")

    def read_inputs(arguments, *_):
        job.spec = read_spec(arguments[1])
        job.data = lottery.read_data(job.spec.target.data)

    job.submit_command = read_inputs
    monkeypatch.setattr("search.cli.launch.RayJob", lambda *_: job)
    return job


@pytest.mark.parametrize("out", ["s3://bucket/run", "shared/run"])
@pytest.mark.parametrize("data", ["leaves", "tables/absolute.csv", "leaves.zip"])
def test_a_job_receives_the_same_spec_and_data(job, storage, workspace, tmp_path, data, out):
    shutil.copytree(workspace / "leaves", tmp_path / "leaves")
    shutil.make_archive(tmp_path / "leaves", "zip", tmp_path, "leaves")
    (tmp_path / "tables").mkdir()
    invoke_lottery("check", "leaves", "--manifest=tables/absolute.csv", cwd=tmp_path)
    overrides = ["space.rewind=0", "train.turns=true", "limits.ram=128kB"]
    options = ["--out", out, "--address=http://127.0.0.1:1", *(f"--set={o}" for o in overrides)]
    invoke_lottery("search", data, *options, cwd=tmp_path, status=2)

    assert f"{out}/.inputs/" in job.spec.target.data
    assert job.data.identity == lottery.read_data(tmp_path / data).identity
    expected = read_spec(str(tmp_path / data), overrides)
    assert job.spec.searches_backbones and job.spec.listed_dimensions == {"rewind"}
    assert job.spec.model_dump(exclude={"target"}) == expected.model_dump(exclude={"target"})
    assert not (tmp_path / out).exists()
    assert not any(path.is_file() for path in storage.bucket.rglob("*"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--address=http://127.0.0.1:1"], "needs --out"),
        (["--address=http://127.0.0.1:1", "--out=run"], "Open the tunnel"),
        (["--address=http://me:secret@127.0.0.1:1", "--out=run"], "RAY_AUTH_TOKEN_PATH"),
    ],
)
def test_an_unusable_job_address_is_refused_before_anything_is_written(
    workspace, tmp_path, options, expected
):
    process = run_lottery("search", workspace / "spec.toml", *options, status=2, cwd=tmp_path)
    assert expected in process.stderr and "secret" not in process.stderr
    assert not any(tmp_path.iterdir())


def test_a_relative_run_outlives_the_working_directory_of_a_ray_job(tmp_path, monkeypatch):
    results = Path("results/leaves")
    assert make_path_persistent(results) == results
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", '{"runtime_env": {"working_dir": "gcs://a"}}')
    assert make_path_persistent(results) == tmp_path / results
