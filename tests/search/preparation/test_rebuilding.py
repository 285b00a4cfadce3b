import json
import shutil
import sys
from unittest.mock import patch

import pytest
import torch

import lottery
from lottery.training.trainer import Trainer
from search import Run, rebuild_ticket
from tests.support.commands import invoke_lottery
from tests.support.samples import create_image_directory, patch_pretrained_weights

SPEC = """
target = { data = "images", size = 12 }
model = { name = "resnet_tiny", weights = "none" }
train = { epochs = 1, batch = 16 }
search = { replicates = 2, controls = ["reinit"] }
space = { keep_ratio = 0.25, criterion = "rebuilt_method:score" }
"""
IMPORT = "--import", "rebuilt_method:score"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A run with the user's criterion, whose controls are not stored, and its own stage cache."""
    directory = tmp_path_factory.mktemp("rebuilding")
    create_image_directory(directory / "images", dict.fromkeys("abc", 15))
    (directory / "spec.toml").write_text(SPEC)
    (directory / "rebuilt_method.py").write_text("def score(initial, final):\n return final**2")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LOTTERY_CACHE", str(directory / "cache"))
        invoke_lottery("search", "spec.toml", "--out", "run", "--trials", 1, cwd=directory)
        yield directory


def export_last_point(directory, run, output_directory, *options, status=0):
    point, out = Run(run).points[-1], output_directory / "ticket.safetensors"
    assert (point.control, point.replicate, point.round) == ("reinit", 1, 2)
    arguments = "export", run, "--ticket", point.ticket, "--out", out, *options
    return point, out, invoke_lottery(*arguments, cwd=directory, status=status).stderr


def test_a_ticket_is_rebuilt_from_the_cache_and_equally_by_training(
    directory, tmp_path, monkeypatch
):
    with patch.object(Trainer, "train_stage", side_effect=AssertionError):
        point, out, messages = export_last_point(directory, directory / "run", tmp_path, *IMPORT)
    assert "has the recorded ID" in messages
    assert "cache lacks" not in messages
    assert lottery.read_card(out).ticket == point.ticket

    cached_content = out.read_bytes()
    monkeypatch.setenv("LOTTERY_CACHE", str(tmp_path / "cache"))
    *_, messages = export_last_point(directory, directory / "run", tmp_path, *IMPORT)
    assert "cache lacks" in messages
    assert out.read_bytes() == cached_content


def test_a_deleted_ticket_is_restored_by_its_id(directory, tmp_path):
    run = shutil.copytree(directory / "run", tmp_path / "run")
    path = Run(run).fetch_ticket(Run(run).pick().ticket)
    content, out = path.read_bytes(), tmp_path / "restored.safetensors"
    path.unlink()
    arguments = "export", run, "--out", out
    assert f"--ticket {path.stem}" in invoke_lottery(*arguments, status=2).stderr
    invoke_lottery(*arguments, "--ticket", path.stem, *IMPORT, cwd=directory)
    assert out.read_bytes() == content


def test_code_that_only_the_run_names_is_not_imported(directory, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "rebuilt_method", raising=False)
    monkeypatch.syspath_prepend(directory)
    _, out, messages = export_last_point(directory, directory / "run", tmp_path, status=2)
    assert "add --import rebuilt_method:score" in messages
    assert "rebuilt_method" not in sys.modules
    assert not out.exists()


def test_a_different_result_is_reported_with_the_changed_versions(directory, tmp_path, capsys):
    run = shutil.copytree(directory / "run", tmp_path / "run")
    driver, worker = environments = json.loads((run / "environments.json").read_text())
    assert (driver["device"], worker["trials"]) == (None, [0])
    assert torch.__version__.startswith(worker["versions"]["torch"])
    worker["versions"]["torch"] = "1.0"
    (run / "environments.json").write_text(json.dumps(environments))
    point = Run(run).points[-1]
    code = {"rebuilt_method:score": lambda initial, final: -abs(final)}
    ticket = rebuild_ticket(Run(run), point, code=code)
    messages = capsys.readouterr().err
    assert ticket.card.ticket != point.ticket
    assert f"{ticket.card.ticket}, is not the recorded one" in messages
    assert "torch was 1.0" in messages


def test_moved_data_must_be_given_and_be_unchanged(directory, tmp_path):
    run = shutil.copytree(directory / "run", tmp_path / "run")
    manifest = json.loads((run / "run.json").read_text())
    manifest["spec"]["target"]["data"] = str(tmp_path / "missing")
    (run / "run.json").write_text(json.dumps(manifest))
    assert "Give --data" in export_last_point(directory, run, tmp_path, *IMPORT, status=2)[2]
    options = *IMPORT, "--data", shutil.copytree(directory / "images", tmp_path / "moved")
    assert "has the recorded ID" in export_last_point(directory, run, tmp_path, *options)[2]
    (tmp_path / "moved/a/0.png").unlink()
    messages = export_last_point(directory, run, tmp_path, *options, status=2)[2]
    assert "cannot be rebuilt: the content of target.data has changed" in messages


def test_screened_and_reconstructed_points_are_rebuilt(directory, tmp_path):
    space = ["network=mobilenetv3_small_050", "image_size=32", "depth_ratio=[0.4,0.3]"]
    options = [f"--set=space.{entry}" for entry in (*space, "keep_ratio=0.17")]
    with patch_pretrained_weights():
        invoke_lottery("search", directory / "images", "--out", tmp_path, "--trials", 1, *options)
        shutil.rmtree(tmp_path / "tickets")
        run = Run(tmp_path)
        for point in (run.points[1], run.points[-1]):
            assert rebuild_ticket(run, point).card.ticket == point.ticket
    assert (run.points[1].is_screening, run.points[-1].round) == (True, 2)
