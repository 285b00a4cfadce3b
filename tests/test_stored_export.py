"""The stored run and ticket of every format can be exported."""

import shutil
from pathlib import Path

import pytest

import lottery
from search import Run
from tests.support.commands import invoke_lottery

STORED_DIRECTORIES = sorted((Path(__file__).parent / "stored").glob("*/"))
pytestmark = pytest.mark.parametrize("stored", STORED_DIRECTORIES, ids=lambda path: path.name)


def test_a_run_exports_an_onnx_file_with_its_recorded_accuracy(stored, tmp_path):
    run, out = shutil.copytree(stored / "run", tmp_path / "run"), tmp_path / "model.onnx"
    invoke_lottery("export", run, "--out", out)
    score = lottery.evaluate(lottery.open_classifier(out), "digits-5-9").score
    assert score.accuracy == Run(run).pick().test_accuracy


def test_a_ticket_exports_as_c_and_as_an_equal_ticket(stored, tmp_path):
    ticket = stored / "ticket.safetensors"
    for name in ("model.c", "copy.safetensors"):
        invoke_lottery("export", ticket, "--out", tmp_path / name)
    assert "model_predict" in (tmp_path / "model.h").read_text()
    assert lottery.read_card(tmp_path / "copy.safetensors") == lottery.read_card(ticket)
