import json
import shutil

import pytest
import torch

from search import Run, rebuild_ticket
from tests.support.commands import invoke_lottery
from tests.support.samples import are_tensors_equal, create_image_directory

SPEC = """
target = { data = "images", size = 12 }
model = { name = "resnet_tiny", weights = "none" }
train = { epochs = 2, batch = 16 }
space = { keep_ratio = 0.25, prune_rate = 0.75 }
"""
NETWORK_CODE = """
from torch import nn

def create_network():
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(nn.Conv2d(3, 32, 5), nn.ReLU(), *pooling, nn.Linear(32, 2))
"""
SHORT_UPDATE = "--trials", 1, "--set", "train.epochs=0.3"


def read_target_splits(run):
    return json.loads((run / "splits.json").read_bytes())["target"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The run `old` on the classes a and c, whose images have since gained the class b."""
    directory = tmp_path_factory.mktemp("update")
    create_image_directory(directory / "images", dict.fromkeys("acb", 40))
    (directory / "images/b").rename(directory / "b")
    (directory / "spec.toml").write_text(SPEC)
    invoke_lottery("search", "spec.toml", "--out", "old", "--trials", 1, cwd=directory)
    (directory / "b").rename(directory / "images/b")
    return directory


@pytest.fixture(scope="module")
def update(directory):
    arguments = "search", "spec.toml", "--from", "old", "--out", "new", *SHORT_UPDATE
    return arguments, invoke_lottery(*arguments, cwd=directory)


def test_a_new_class_in_the_data_of_a_run_hints_at_from(directory):
    arguments = "search", "spec.toml", "--out", "old"
    assert "--from old" in invoke_lottery(*arguments, cwd=directory, status=2).stderr
    result = invoke_lottery(*arguments, "--from", "old", cwd=directory, status=2)
    assert "Give --out a new directory" in result.stderr


def test_every_round_keeps_the_mask_and_round_0_the_known_rows(directory, update):
    old, run = Run(directory / "old").ticket(), Run(directory / "new")
    assert [point.round for point in run.points] == [0, 1, 2, 3, 4]
    first, last = (rebuild_ticket(run, run.points[index]) for index in (0, -1))
    assert last.card.ticket == run.points[-1].ticket
    assert (first.card.classes, first.card.size) == (["a", "b", "c"], (12, 12))
    for ticket in (first, last):
        masks = ticket.weights.masks
        assert all(masks[name].equal(old.weights.masks[name]) for name in old.weights.body)
        assert ticket.card.figures.nonzero < 1.01 * old.card.figures.nonzero
    tensors = first.weights.tensors
    known = tensors | {key: tensors[key][[0, 2]] for key in ("fc.weight", "fc.bias")}
    assert are_tensors_equal(known, old.weights.tensors)
    assert not last.weights.tensors["conv1.weight"].equal(tensors["conv1.weight"])
    assert "Ignoring model.weights, space.keep_ratio" in update[1].stderr


def test_each_class_is_scored_before_and_after_on_untrained_images(directory, update, tmp_path):
    old_splits, splits = (read_target_splits(directory / name) for name in ("old", "new"))
    assert set(old_splits["test"]) <= set(splits["test"])
    assert set(old_splits["train"]) <= set(splits["train"])
    old, run = Run(directory / "old"), Run(directory / "new")
    known_a, added, known_c = changes = run.compare_classes()
    assert (known_a.before + known_c.before) / 2 == pytest.approx(old.pick().test_balanced_accuracy)
    assert (added.label, added.before) == ("b", None)
    mean_after = sum(change.after for change in changes) / 3
    assert mean_after == pytest.approx(run.pick().test_balanced_accuracy)
    assert mean_after > 0.9
    rows = [line.split() for line in update[1].stdout.splitlines()]
    assert ["b", str(added.images), "-", f"{added.after:.2%}"] in rows
    assert old.compare_classes() == []


def test_an_update_resumes_also_from_its_stored_spec(directory, update):
    assert "budget is spent" in invoke_lottery(*update[0], cwd=directory).stderr
    result = invoke_lottery("search", "new/spec.toml", "--out", "new", cwd=directory)
    assert "budget is spent" in result.stderr
    assert "Ignoring" not in result.stderr


def test_unusable_starts_are_refused(directory, tmp_path):
    other = create_image_directory(tmp_path / "other", dict.fromkeys("xy", 5))
    for data, start, expected in (
        (other, "old", "none of the ticket's classes"),
        ("images", "missing", "does not exist"),
        ("images", "images", "is not a run"),
        ("images", "spec.toml", "not a ticket"),
    ):
        arguments = "search", data, "--from", start, "--out", tmp_path / "run"
        assert expected in invoke_lottery(*arguments, cwd=directory, status=2).stderr


def test_a_ticket_over_the_limits_is_refused_before_training(directory, tmp_path):
    limit = Run(directory / "old").pick().flash_bytes - 5
    arguments = "search", "images", "--from", "old", "--out", tmp_path, "--max-flash", limit
    assert "which is 5 (" in invoke_lottery(*arguments, cwd=directory, status=2).stderr
    assert not (tmp_path / "journal.log").exists()


def test_a_ticket_of_format_1_keeps_its_splits(tmp_path, pytestconfig):
    stored = pytestconfig.rootpath / "tests/lottery/data/format1/stored"
    photos = shutil.copytree(stored / "photos", tmp_path / "photos")
    create_image_directory(photos, {"new": 10})
    (ticket,) = stored.glob("run/tickets/*")
    invoke_lottery("search", photos, "--from", ticket, "--out", tmp_path / "run", *SHORT_UPDATE)
    old_splits, splits = read_target_splits(stored / "run"), read_target_splits(tmp_path / "run")
    assert set(old_splits["test"]).isdisjoint(splits["train"])
    assert set(old_splits["train"]).isdisjoint(splits["test"] + splits["val"])


@pytest.mark.parametrize(
    "setting", ["space.granularity=channel", "model.name=updated_net:create_network"]
)
def test_a_shrunk_ticket_and_the_users_network_are_updated(directory, tmp_path, setting):
    shutil.copytree(directory / "images", tmp_path / "images", ignore=shutil.ignore_patterns("b"))
    (tmp_path / "spec.toml").write_text(SPEC)
    (tmp_path / "updated_net.py").write_text(NETWORK_CODE)
    first_search = "search", "spec.toml", "--out", "old", "--set", setting, *SHORT_UPDATE
    invoke_lottery(*first_search, cwd=tmp_path)
    old = Run(tmp_path / "old").front[0]
    start = "--from", f"old/tickets/{old.ticket}.safetensors"
    arguments = ["search", directory / "images", *start, "--out", "new", *SHORT_UPDATE]
    if setting.startswith("model.name"):
        assert "model.name=" in invoke_lottery(*arguments, cwd=tmp_path, status=2).stderr
        arguments += ["--set", setting]
    invoke_lottery(*arguments, cwd=tmp_path)
    ticket = Run(tmp_path / "new").ticket()
    assert ticket.model()(torch.zeros(1, 3, 12, 12)).shape == (1, 3)
    assert old.nonzero < ticket.card.figures.nonzero < 1.1 * old.nonzero
