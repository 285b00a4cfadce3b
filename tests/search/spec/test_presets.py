"""The paper's experiments: as they are written, and run on a small network."""

import csv
import io
import json

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from lottery import InputError, open_network
from search import Run
from search.spec.params import get_settings
from search.spec.parsing import read_spec
from search.spec.space import Space
from tests.support.commands import invoke_lottery, read_front_rows

DATA = ["source.data=digits-0-4", "target.data=digits-5-9"]


@pytest.mark.parametrize(
    ("preset", "overrides", "rounds", "kept"),
    [("paper-tomato", DATA[1:], 15, 0.8**15), ("paper-norb", DATA, 10, 0.8**10)],
)
def test_a_preset_has_the_papers_rounds_and_a_budget_for_its_whole_grid(
    preset, overrides, rounds, kept
):
    spec = read_spec(preset, overrides)
    network = open_network(spec.model.name, "none", spec.model.stem)
    grid = list(Space(spec.space).iter_grid())
    counts = network.compute_kept_counts(get_settings(grid[0]))
    assert (len(counts), spec.budget.trials) == (rounds, len(grid))
    assert counts[-1] / network.prunable_count == pytest.approx(kept, rel=1e-3)


def test_the_network_of_paper_norb_is_the_papers_to_the_parameter():
    model = open_network(
        **read_spec("paper-norb", DATA).model.model_dump()
    ).architecture.build_model(10)
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_173_962


@pytest.mark.parametrize(
    ("preset", "remedy"),
    [
        ("paper-tomato", "Add --set target.data=DIRECTORY"),
        ("paper-norb", "Add --set source.data=DIRECTORY --set target.data=DIRECTORY"),
    ],
)
def test_missing_data_is_named_with_a_remedy(preset, remedy):
    with pytest.raises(InputError, match=remedy):
        read_spec(preset)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    directory = tmp_path_factory.mktemp("grid")
    small = ["model.name=resnet_tiny", "space.keep_ratio=0.64", "search.replicates=2"]
    small += [f"{task}.size=8" for task in ("source", "target")]
    # With ten source steps or fewer, rewind = "5%" would round to step 0, the other trial's value.
    small += ["source.train.epochs=0.15", "source.train.batch=8"]
    small += ["train.epochs=0.05", "train.batch=32"]
    small += ['search.controls=["random_mask", "reinit", "scratch"]']
    options = ["--out", directory, *(f"--set={override}" for override in DATA + small)]
    process = invoke_lottery("search", "paper-norb", *options, renders_plots=True)
    assert "--means" in process.stdout
    return directory


def test_a_grid_has_every_round_of_every_replicate_with_its_controls_and_tickets(grid):
    rows = read_front_rows(grid, "--all")
    keys = [(p["trial"], p["round"], p["replicate"], p["control"] or "") for p in rows]
    expected = [(0, 0, replicate, name) for replicate in (0, 1) for name in ("", "scratch")]
    expected += [
        (trial, round, replicate, name)
        for trial in (0, 1)
        for round in (1, 2)
        for replicate in (0, 1)
        for name in ("", "random_mask", "reinit")
    ]
    assert sorted(keys) == sorted(expected)
    assert all((grid / p["file"]).exists() for p in rows)


def test_no_control_is_on_a_front_or_chosen_unless_by_name(grid):
    run = Run(grid)
    assert not any(p["control"] for p in read_front_rows(grid))
    assert not run.pick(max_nonzero=10**9).control
    storage = JournalStorage(JournalFileBackend(str(grid / "journal.log")))
    study = optuna.load_study(study_name="lottery", storage=storage)
    assert len(study.trials) == len(run.points)
    assert not any(trial.user_attrs["control"] for trial in study.best_trials)
    control = next(point for point in run.points if point.control)
    assert run.ticket(control).card.control == control.control


def test_the_means_are_printed_stored_and_drawn(grid):
    rows = json.loads(invoke_lottery("front", grid, "--means", "--json").stdout)
    assert [row["replicates"] for row in rows] == [2] * 14
    scratch = [
        p["test_accuracy"] for p in read_front_rows(grid, "--all") if p["control"] == "scratch"
    ]
    assert (rows[1]["test_accuracy"], rows[1]["source_accuracy"]) == (sum(scratch) / 2, None)
    printed = invoke_lottery("front", grid, "--means", "--csv").stdout
    assert printed == (grid / "means.csv").read_text()
    assert len(list(csv.DictReader(io.StringIO(printed)))) == 14
    assert "rewind=5% reinit" in invoke_lottery("front", grid, "--means").stdout
    assert (grid / "means.png").read_bytes().startswith(b"\x89PNG")
