"""Tests that what a listing determines reaches training, prediction and evaluation."""

import shutil

import numpy as np
import pillow_heif
import pytest
from PIL import Image

import lottery
from lottery.inference import Classifier
from tests.support.samples import (
    collect_tickets,
    create_image,
    create_image_directory,
    open_tiny_network,
)


def train_ticket(data):
    task = lottery.Task(data, lottery.Recipe(epochs=0.01, batch=4))
    (ticket,) = collect_tickets(lottery.Chain(open_tiny_network(), task), keep_ratio=1)
    return ticket


def create_recording_classifier(ticket, inputs):
    def forward(batch):
        inputs.extend((255 * batch).round().transpose(0, 2, 3, 1))
        return np.zeros((len(batch), len(ticket.card.classes)), np.float32)

    return Classifier(ticket.card, forward)


def get_pixels_by_name(data):
    splits = data.splits.values()
    return {name: s.images[index] for s in splits for index, name in enumerate(s.names)}


def save_float_images(root, peaks, first_seed=0):
    for index, peak in enumerate(peaks):
        values = np.random.default_rng(first_seed + index).random((12, 12), np.float32)
        (directory := root / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values * peak / values.max()).save(directory / f"{index}.tif")
    return root


def test_a_float_image_that_peaks_above_1_is_not_black(tmp_path):
    data = lottery.read_data(save_float_images(tmp_path, [1.01, *[1] * 11]))
    assert get_pixels_by_name(data)["a/0.tif"].mean() > 100


def test_a_dark_float_image_keeps_the_range_of_its_data_set_after_training(tmp_path):
    data = lottery.read_data(save_float_images(tmp_path / "data", [20, *[255] * 11]))
    expected, file, inputs = get_pixels_by_name(data)["a/0.tif"], tmp_path / "data/a/0.tif", []
    assert expected.max() == 20
    train_ticket(data).save(tmp_path / "ticket.safetensors")
    ticket = lottery.Ticket.read(tmp_path / "ticket.safetensors")
    classifier = create_recording_classifier(ticket, inputs)

    list(lottery.predict(classifier, [file]))
    assert np.array_equal(inputs.pop(), expected)
    transformed = ticket.model().transform(Image.open(file))
    assert np.array_equal((255 * transformed).round().permute(1, 2, 0), expected)
    lottery.evaluate(classifier, save_float_images(tmp_path / "new", [20, 20], first_seed=99))
    assert [pixels.max() for pixels in inputs] == [20, 20]


def test_logits_follow_the_numeric_order_of_the_classes(tmp_path):
    data = lottery.read_data(create_image_directory(tmp_path, {"10": 4, "9": 4}))
    train = data.splits["train"]
    assert data.classes == ["9", "10"]
    assert [data.classes[label] for label in train.labels] == [n.split("/")[0] for n in train.names]


@pytest.fixture(scope="module")
def ticket(tmp_path_factory):
    directory = create_image_directory(tmp_path_factory.mktemp("pets"), {"cat": 8, "dog": 8})
    return train_ticket(lottery.read_data(directory))


def test_evaluation_matches_a_class_that_differs_in_case(ticket, tmp_path):
    create_image_directory(tmp_path, {"Cat": 2, "DOG": 1}, first_seed=99)
    evaluation = lottery.evaluate(create_recording_classifier(ticket, []), tmp_path)
    assert evaluation.confusion.tolist() == [[2, 0], [1, 0]]


def test_heic_images_in_an_archive_are_read_and_predicted(ticket, tmp_path):
    for index in range(8):
        (directory := tmp_path / "photos" / ("cat", "dog")[index % 2]).mkdir(
            parents=True, exist_ok=True
        )
        pixels = create_image(100 + index, index % 2).tobytes()
        pillow_heif.encode("RGB", (12, 12), pixels, directory / f"{index}.HEIC")
    archive = shutil.make_archive(tmp_path / "photos", "zip", tmp_path / "photos")
    expected, inputs = get_pixels_by_name(lottery.read_data(archive)), []
    predictions = list(lottery.predict(create_recording_classifier(ticket, inputs), [archive]))
    assert [p.file for p in predictions] == [f"{archive}/{name}" for name in sorted(expected)]
    assert np.array_equal(inputs, [expected[name] for name in sorted(expected)])
    assert len(inputs) == 8


def test_an_oversized_image_is_skipped_with_its_pixel_count_and_the_limit(tmp_path, monkeypatch):
    create_image(99, size=(30, 30)).save(
        create_image_directory(tmp_path, {"a": 4, "b": 4}) / "a/x.png"
    )
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    (problem,) = lottery.read_data(tmp_path).problems
    assert all(text in problem for text in ("a/x.png", "900 pixels", "limit of 800"))
