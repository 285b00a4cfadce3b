"""Runs whose journal is shorter than their other files imply."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from lottery import read_card
from lottery.tickets.card import METADATA_KEY
from search.analysis.points import Point
from search.runs.journal import read_points
from search.runs.run import Run
from tests.support.commands import invoke_lottery
from tests.support.samples import create_params, create_point, open_store

STORED = Path(__file__).parents[2] / "stored/1"
TRIAL_COUNT = 4


def create_round(trial, round):
    """Return a point and its ticket file. Later trials score higher at smaller sizes only."""
    params = create_params(rewind=trial, keep_ratio=0.5**round)
    figures = create_point(score=0.9 - 0.1 * round, size=1000 - 100 * round - (trial == round))
    update = {"ticket": f"ticket{trial}{round}", "seed": 0, "round": round, "params": params}
    card = read_card(STORED / "ticket.safetensors").model_copy(update=update)
    card = card.model_validate(card.model_dump() | {"figures": figures.model_dump()})
    content = save({"weight": np.zeros(1)}, {METADATA_KEY: card.model_dump_json()})
    return Point.from_card(card, trial, 0), lambda: content


def run_trials(store):
    """Run the trials that have not ended, as a search does."""
    for number in range(TRIAL_COUNT):
        if number == len(store.trials):
            store.start_trial(create_params(rewind=number))
        if not store.trials[number].ended:
            for round in range(1, TRIAL_COUNT):
                store.add_point(*create_round(number, round))
            store.end_trial(number, None)


def cut_journal(run_directory, fraction=0.5):
    path = run_directory / "journal.log"
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])


def list_front_tickets(run_directory):
    return [row["file"] for row in Run(run_directory).rows()]


@pytest.mark.parametrize("fraction", [0, 0.5])
@pytest.mark.parametrize("state", ["finished", "running"])
def test_a_truncated_journal_is_reported_and_the_front_stays_whole(tmp_path, state, fraction):
    store = open_store(tmp_path)
    store.write_status("running", 0)
    run_trials(store)
    if state == "finished":
        store.write_status(state, 1)
    expected = list_front_tickets(tmp_path)
    cut_journal(tmp_path, fraction)

    process = invoke_lottery("front", tmp_path, "--json")

    assert [row["file"] for row in json.loads(process.stdout)] == expected
    assert "journal.log is incomplete" in process.stderr
    assert "stored ticket" in process.stderr


def test_resuming_with_a_truncated_journal_gives_the_points_of_an_uninterrupted_run(tmp_path):
    store = open_store(tmp_path)
    run_trials(store)
    expected = Run(tmp_path).rows(every=True)
    cut_journal(tmp_path)

    store = open_store(tmp_path)
    assert "incomplete" in store.journal_problem
    run_trials(store)
    store.write_status("finished", 1)

    assert (Run(tmp_path).rows(every=True), Run(tmp_path).problems) == (expected, [])


@pytest.mark.parametrize("fraction", [0, 0.5])
@pytest.mark.parametrize("budget", ["1s", "1h"])
def test_resuming_records_the_tickets_that_no_trial_reaches_again(tmp_path, budget, fraction):
    store = open_store(tmp_path)
    run_trials(store)
    store.write_status("finished", 5)
    expected = list_front_tickets(tmp_path)
    cut_journal(tmp_path, fraction)

    store = open_store(tmp_path, budget={"time": budget})
    store.write_status("finished", 5)

    assert (list_front_tickets(tmp_path), Run(tmp_path).problems) == (expected, [])
    for point in read_points(tmp_path / "journal.log"):
        assert store.trials[point.trial].params["rewind"] == point.params["rewind"]


@pytest.mark.parametrize("state", ["running", "interrupted", "failed"])
def test_a_ticket_that_was_written_just_before_a_kill_is_no_mismatch(tmp_path, state):
    store = open_store(tmp_path)
    run_trials(store)
    store.write_status(state, 1)
    point, fetch_ticket = create_round(9, 1)
    (tmp_path / f"tickets/{point.ticket}.safetensors").write_bytes(fetch_ticket())
    assert (Run(tmp_path).problems, Run(tmp_path).points) == ([], list(store.points.values()))


def test_a_format_1_run_reports_a_truncated_journal_and_ignores_a_users_files(tmp_path):
    run_directory = shutil.copytree(STORED / "run", tmp_path / "run")
    shutil.copy(STORED / "ticket.safetensors", run_directory / "tickets/mine.safetensors")
    (run_directory / "tickets/empty.safetensors").touch()
    assert Run(run_directory).problems == []
    expected = Run(run_directory).pick().ticket
    cut_journal(run_directory)
    assert "journal.log is incomplete" in repr(Run(run_directory))
    assert Run(run_directory).pick().ticket == expected
