"""Whole searches in process, with the real store, sampler and chains."""

import re
import shutil
import tomllib

import pytest

from search.runs.journal import read_points
from search.runs.run import Run
from search.runs.status import RunClock
from search.sampling.sampler import ChainSampler
from search.spec.parsing import read_spec
from tests.support.commands import (
    invoke_lottery,
    read_front_rows,
    read_run_log,
    read_run_status,
    read_run_trials,
)
from tests.support.sample_search import CLASSES, KILL_COUNT, TRIALS, write_workspace

TINY_NETWORK = ["--set=model.name=resnet_tiny", "--set=model.weights=none"]


def test_test_labels_influence_no_choice(tmp_path, monkeypatch):
    original, relabelled = write_workspace(tmp_path / "a"), write_workspace(tmp_path / "b")
    (relabelled / "leaves/test").rename(tmp_path / "test")
    for true, wrong in zip(CLASSES, [*CLASSES[1:], CLASSES[0]], strict=True):
        shutil.copytree(tmp_path / "test" / true, relabelled / "leaves/test" / wrong)

    choices, fronts = [], []
    for directory in (original, relabelled):
        monkeypatch.setenv("LOTTERY_CACHE", str(directory / "cache"))
        invoke_lottery("search", "spec.toml", "--trials", TRIALS, "--out", "run", cwd=directory)
        rows = [
            {key: value for key, value in row.items() if "test_" not in key}
            for row in read_front_rows(directory / "run", "--all")
        ]
        choices.append((rows, Run(directory / "run").pick().ticket))
        fronts.append(read_front_rows(directory / "run"))

    assert choices[0] == choices[1]
    assert fronts[0] != fronts[1]


def test_a_repeated_search_takes_every_stage_from_the_cache(
    run, workspace, shared_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("LOTTERY_CACHE", str(shared_directory / "cache"))
    invoke_lottery("search", workspace / "spec.toml", "--trials", TRIALS, "--out", tmp_path)
    assert read_front_rows(tmp_path, "--all") == read_front_rows(run, "--all")
    assert read_run_status(tmp_path)["images"] == 0


def test_an_extended_search_samples_from_its_stored_points(run, workspace, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    spec = read_spec(str(workspace / "spec.toml"), [], {"trials": TRIALS + 1})
    sampler = ChainSampler(spec, len(CLASSES))
    old_trials, old_points = read_run_trials(run), read_points(run / "journal.log")
    for point in old_points:
        sampler.tell(point)

    invoke_lottery("search", workspace / "spec.toml", "--trials", TRIALS + 1, "--out", copy)

    *trials, new_trial = read_run_trials(copy)
    assert trials == old_trials
    assert (new_trial.params, new_trial.ended) == (sampler.ask(old_trials), True)
    points = read_points(copy / "journal.log")
    assert points[: len(old_points)] == old_points
    # After many trials, a new one may repeat stored points: 5% of 8 steps rounds to step 0.
    if (new_points := points[len(old_points) :]) or KILL_COUNT <= 2:
        assert {point.trial for point in new_points} == {TRIALS}
    assert read_run_status(copy)["seconds"] > read_run_status(run)["seconds"]


def test_a_search_with_a_spent_budget_changes_no_status(run, workspace, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    process = invoke_lottery("search", workspace / "spec.toml", "--trials", TRIALS, "--out", copy)
    assert "The budget is spent" in process.stderr
    assert read_run_status(copy) == read_run_status(run)


def test_an_omitted_schedule_is_fitted_and_the_time_budget_ends_the_search(
    workspace, tmp_path, monkeypatch
):
    def get_elapsed_seconds(clock):
        return 30 * len(re.findall(r"trial \d+ round", read_run_log(tmp_path)))

    monkeypatch.setattr(RunClock, "elapsed_seconds", property(get_elapsed_seconds))
    process = invoke_lottery(
        "search", workspace / "leaves", "--time", "50s", "--out", tmp_path, *TINY_NETWORK
    )
    recipe = tomllib.loads((tmp_path / "spec.toml").read_text())["train"]
    assert f"size 12×12, epochs {recipe['epochs']:g}, batch 32" in process.stderr
    assert read_run_status(tmp_path).items() >= {"state": "finished", "seconds": 60}.items()
    assert len(Run(tmp_path).points) == 2


def test_a_time_budget_too_short_for_one_stage_creates_no_run(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(RunClock, "elapsed_seconds", 1)
    options = ["--time", "1s", "--out", tmp_path / "run", *TINY_NETWORK]
    process = invoke_lottery("search", workspace / "leaves", *options, status=2)
    assert "--time 1s is too short" in process.stderr
    assert not (tmp_path / "run").exists()


def test_one_round_of_the_demo_transfers_a_small_accurate_ticket(tmp_path):
    options = ["--trials=1", "--set=space.prune_rate=0.85", "--set=space.keep_ratio=0.15"]
    invoke_lottery("search", "demo", *options, cwd=tmp_path)
    front = Run(tmp_path / "results" / "demo").list_points()
    assert any(p.test_accuracy >= 0.9 and p.nonzero <= p.parameters / 5 for p in front)
    assert all(point.source_accuracy > 0.5 for point in front)


@pytest.mark.parametrize("trial_count", [2, 9])
def test_a_search_in_which_every_trial_diverges_fails_with_the_cause(
    workspace, tmp_path, trial_count
):
    options = ["--out", tmp_path, "--trials", trial_count, "--set", "train.lr=1e30"]
    process = invoke_lottery("search", workspace / "spec.toml", *options, status=1)
    assert "Every trial failed. Training diverged" in process.stderr
    expected = {"state": "failed", "trials": min(trial_count, 3)}
    assert read_run_status(tmp_path).items() >= expected.items()
