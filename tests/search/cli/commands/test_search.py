"""The output and run directory of `lottery search`, on the real Ray."""

import json
import tomllib

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from tests.support.commands import invoke_lottery, read_front_rows, read_run_status
from tests.support.sample_search import TRIALS


def test_results_go_to_standard_output_and_progress_to_standard_error(search_process, run):
    assert search_process.stdout.startswith(invoke_lottery("front", run).stdout)
    assert "lottery export results/spec --out spec.onnx" in search_process.stdout
    progress_lines = search_process.stderr.splitlines()
    assert all(line.startswith("[") for line in progress_lines)
    assert len(progress_lines) < 12 + read_run_status(run)["seconds"] / 10


def test_the_status_counts_the_trials_and_each_trained_image_once(run):
    status = read_run_status(run)
    assert (status["state"], status["trials"]) == ("finished", TRIALS)
    assert status["images"] == len(read_front_rows(run, "--all")) * 8 * 16
    assert 0 < status["training_seconds"] < status["seconds"]


def test_the_run_stores_its_resolved_spec_and_its_splits(run, workspace):
    spec = tomllib.loads((run / "spec.toml").read_text())
    assert spec["target"] == {"data": str(workspace / "leaves"), "size": [12, 12]}
    assert (spec["train"]["momentum"], spec["model"]["stem"]) == (0.9, "stock")
    splits = json.loads((run / "splits.json").read_text())["target"]
    assert [len(splits[name]) for name in ("train", "val", "test")] == [60, 24, 24]


def test_optuna_reads_every_point_from_the_journal(run):
    storage = JournalStorage(JournalFileBackend(str(run / "journal.log")))
    trials = optuna.load_study(study_name="lottery", storage=storage).trials
    assert {trial.user_attrs["ticket"]: (trial.values, trial.params) for trial in trials} == {
        row["ticket"]: ([row["val_balanced_accuracy"], row["nonzero"]], row["params"])
        for row in read_front_rows(run, "--all")
    }
