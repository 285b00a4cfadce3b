"""Tests on a run that version 0.1.0 stored, starting from the ticket in tests/stored/1.

Its images are large enough to be decoded at a reduced size, a third of them have a colour profile,
and its classes "10" and "2" sort differently by value. Never change the stored files.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lottery
from lottery.data import read_held_out_data, separate_datasets
from lottery.data.ticket_data.preprocessing import Preprocessor
from tests.support.commands import invoke_lottery, read_run_status
from tests.support.scenes import create_scene, save_image

STORED = Path(__file__).parent / "stored"
(TICKET,) = STORED.glob("run/tickets/*")
SPLITS = json.loads((STORED / "run/splits.json").read_bytes())["target"]


@pytest.fixture
def copy(tmp_path):
    directory = shutil.copytree(STORED, tmp_path / "copy")
    shutil.copy(Path(__file__).parents[3] / "stored/1/ticket.safetensors", directory)
    return directory


def test_a_ticket_is_scored_on_its_own_test_images_with_the_pixels_of_its_training():
    card = lottery.read_card(TICKET)
    held_out = read_held_out_data(STORED / "photos", card)
    assert sorted(held_out.split.names) == SPLITS["test"]
    assert held_out.build_dataset().identity == card.data
    for name, pixels in zip(held_out.split.names, held_out.split.images, strict=True):
        path = STORED / "photos" / name
        assert np.array_equal(Preprocessor.from_card(card).read_pixels(path), pixels)
    evaluation = lottery.evaluate(lottery.open_classifier(TICKET), STORED / "photos")
    assert evaluation.score.accuracy == card.figures.test_accuracy
    assert evaluation.trained_count == len(SPLITS["train"])


def test_no_training_image_is_scored_after_the_data_has_changed(copy):
    (copy / "photos" / SPLITS["val"][0]).unlink()
    names = read_held_out_data(copy / "photos", lottery.read_card(TICKET)).split.names
    assert set(names) <= set(SPLITS["test"])


def test_all_images_of_new_data_are_scored(tmp_path):
    for seed in range(4):
        save_image(create_scene(seed), tmp_path / f"2/{seed}.jpg")
    split = read_held_out_data(tmp_path, lottery.read_card(TICKET)).split
    assert split.labels.tolist() == [1] * 4


def test_a_new_search_from_the_ticket_holds_out_none_of_its_training_images():
    data = lottery.read_data(STORED / "photos", 12)
    separated, _ = separate_datasets(data, None, lottery.read_card(TICKET))
    before, after = ({*d.splits["val"].names, *d.splits["test"].names} for d in (data, separated))
    assert not before.isdisjoint(SPLITS["train"])
    assert after.isdisjoint(SPLITS["train"])


def test_the_run_resumes_with_its_splits_and_names_a_changed_image(copy):
    arguments = "search", copy / "run/spec.toml", "--out", copy / "run", "--trials", 2
    invoke_lottery(*arguments, "--set", "space.keep_ratio=0.005")
    assert read_run_status(copy / "run")["trials"] == 2
    assert json.loads((copy / "run/splits.json").read_bytes())["target"] == SPLITS
    assert json.loads((copy / "run/run.json").read_bytes())["format"] == 1
    assert {lottery.read_card(path).format for path in copy.glob("run/tickets/*")} == {1}

    (copy / "photos" / SPLITS["train"][0]).unlink()
    assert f"1 removed: {SPLITS['train'][0]}" in invoke_lottery(*arguments, status=2).stderr
