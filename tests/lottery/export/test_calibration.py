"""Calibrated probabilities and the out-of-distribution test, in every format."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import lottery
from lottery.inference.forward import to_float_batch
from lottery.metrics.probabilities import compute_top_probabilities
from tests.support.compilers import STORED_TICKET
from tests.support.samples import (
    collect_tickets,
    create_task,
    create_untrained_ticket,
    open_tiny_network,
    read_digits,
    replace_split,
    train_digits_ticket,
)


def export_and_open(path, ticket, data=None, **options):
    lottery.export_ticket(ticket, lottery.Request(path, **options), data)
    return lottery.open_classifier(path)


def replace_card(ticket, **fields):
    return replace(ticket, card=ticket.card.model_copy(update=fields))


@pytest.mark.parametrize(
    ("name", "int8"), [("t.safetensors", False), ("t.onnx", False), ("t.onnx", True)]
)
def test_a_file_is_calibrated_and_rejects_noise_and_blank_frames(name, int8, tmp_path):
    data, options = read_digits(), {"int8": int8, "accept_loss": int8}
    classifier = export_and_open(tmp_path / name, train_digits_ticket(), data, **options)
    val, test = data.splits["val"], data.splits["test"]
    probabilities = compute_top_probabilities(classifier.compute_logits(val.images))
    assert probabilities.mean() == pytest.approx(classifier.score_split(val).accuracy, abs=0.02)
    assert classifier.classify_images(test.images)[1].mean() > 0.88
    noise = np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype=np.uint8)
    for images in (noise, np.full_like(noise, 128)):
        assert not classifier.classify_images(images)[1].any()


def test_the_temperature_divides_the_logits_and_leaves_the_weights():
    ticket = train_digits_ticket()
    assert abs(ticket.card.temperature - 1) > 0.1
    model, raw = ticket.model(), replace_card(ticket, temperature=None).model()
    images = torch.from_numpy(to_float_batch(read_digits().splits["val"].images))
    torch.testing.assert_close(model(images) * ticket.card.temperature, raw(images))
    torch.testing.assert_close(raw.state_dict(), ticket.weights.tensors, rtol=0, atol=0)


def test_a_custom_network_that_computes_after_its_head_is_calibrated(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 5), nn.Tanh())
    chain = lottery.Chain(lottery.open_network(module), create_task(epochs=1))
    (ticket,) = collect_tickets(chain, keep_ratio=1)
    classifier, val = export_and_open(tmp_path / "t.onnx", ticket), read_digits().splits["val"]
    probabilities = compute_top_probabilities(classifier.compute_logits(val.images))
    assert probabilities.mean() == pytest.approx(ticket.card.figures.val_accuracy, abs=0.02)
    assert classifier.classify_images(val.images)[1].mean() > 0.95


@pytest.mark.parametrize(("name", "plain"), [("t.c", False), ("t.safetensors", True)])
def test_a_format_without_a_card_has_the_temperature_in_its_weights(name, plain, tmp_path):
    ticket = replace_card(create_untrained_ticket("test_resnet", (16, 16), 1), temperature=0.3)
    report = lottery.export_ticket(ticket, lottery.Request(tmp_path / name, plain=plain))
    assert report.difference < 1e-3
    assert not report.has_distribution_test


def test_validation_data_changes_the_calibration_and_test_data_does_not():
    def train_ticket(split):
        task = create_task()
        task = replace_split(task, split, images=task.data.splits[split].images // 2)
        return collect_tickets(lottery.Chain(open_tiny_network(), task), keep_ratio=0.5)[-1]

    (*_, expected) = collect_tickets(
        lottery.Chain(open_tiny_network(), create_task()), keep_ratio=0.5
    )
    other_test, other_val = train_ticket("test"), train_ticket("val")
    assert other_test.card.temperature == expected.card.temperature
    assert other_test.card.distribution_test == expected.card.distribution_test
    assert other_val.card.distribution_test != expected.card.distribution_test
    assert other_val.weights.fingerprint == expected.weights.fingerprint


def test_an_onnx_file_has_one_output_and_names_its_features_and_classes(tmp_path):
    export_and_open(tmp_path / "t.onnx", train_digits_ticket())
    model = onnx.load(tmp_path / "t.onnx")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert [output.name for output in model.graph.output] == ["logits"]
    assert any(metadata["distribution_tensor"] in node.output for node in model.graph.node)
    usage = json.loads((tmp_path / "t.onnx.json").read_text())
    assert (usage["classes"], usage["size"]) == (list("56789"), [8, 8])


@pytest.mark.parametrize("name", ["t.safetensors", "t.onnx"])
def test_a_ticket_of_format_1_gains_a_test_only_from_data(name, tmp_path):
    Image.new("L", (8, 8), 128).save(tmp_path / "grey.png")
    ticket = lottery.Ticket.read(STORED_TICKET)
    results = []
    for data in (None, read_digits("digits")):
        classifier = export_and_open(tmp_path / name, ticket, data)
        results += lottery.predict(classifier, [tmp_path / "grey.png"])
    assert [result.in_distribution for result in results] == [None, False]
    assert results[0].label == results[1].label
    assert results[0].probability != pytest.approx(results[1].probability)


@pytest.mark.parametrize("fields", [{"layers": ["absent"]}, {"layers": ["fc"]}])
def test_a_ticket_whose_test_does_not_fit_its_network_is_refused(fields, tmp_path):
    test = train_digits_ticket().card.distribution_test.model_copy(update=fields)
    replace_card(train_digits_ticket(), distribution_test=test).save(tmp_path / "t.safetensors")
    with pytest.raises(lottery.InputError, match="distribution_test does not fit"):
        lottery.open_classifier(tmp_path / "t.safetensors")
