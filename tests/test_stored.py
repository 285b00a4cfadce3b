"""The runs and tickets that any release has stored open, score and resume."""

import json
import shutil
from pathlib import Path

import pytest

import lottery
from lottery.tickets import card
from search import Run
from search.runs.manifest import RUN_FORMAT
from tests.support import commands

STORED = sorted((Path(__file__).parent / "stored").glob("*/"))
each_format = pytest.mark.parametrize("directory", STORED, ids=lambda directory: directory.name)


def test_every_released_format_has_its_files():
    tickets = {lottery.read_card(directory / "ticket.safetensors").format for directory in STORED}
    runs = {json.loads((directory / "run/run.json").read_bytes())["format"] for directory in STORED}
    # The current format gets its files when it is released.
    assert tickets | {card.TICKET_FORMAT} == set(range(1, card.TICKET_FORMAT + 1))
    assert runs | {RUN_FORMAT} == set(range(1, RUN_FORMAT + 1))


@each_format
def test_a_run_has_every_point_that_it_had(directory):
    rows = Run(directory / "run").rows(every=True)
    for now, then in zip(rows, json.loads((directory / "points.json").read_bytes()), strict=True):
        assert now.items() >= then.items()


@each_format
def test_every_ticket_scores_as_its_card_says(directory):
    files = [(directory / "ticket.safetensors", "digits")]
    files += [(path, "digits-5-9") for path in directory.glob("run/tickets/*")]
    assert len(files) > 2
    for path, data in files:
        figures = lottery.read_card(path).figures
        score = lottery.evaluate(lottery.open_classifier(path), data).score
        assert score.accuracy == figures.test_accuracy
        assert sum(p.count_nonzero() for p in lottery.load(path).parameters()) == figures.nonzero


@each_format
def test_a_run_resumes_from_its_own_spec(directory, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "copy") / "run"
    commands.invoke_lottery("search", copy / "spec.toml", "--out", copy, "--trials", 2)
    before, after = Run(directory / "run").points, Run(copy).points
    assert after[: len(before)] == before
    assert (after[-1].trial, commands.read_run_status(copy)["trials"]) == (1, 2)
