from dataclasses import replace

import pytest

import lottery
from lottery.export.c.int8 import selection
from lottery.int8.footprint import compute_footprint
from lottery.int8.network import Int8Network
from lottery.int8.quantization import quantize_model
from tests.support.samples import read_digits, train_digits_ticket


def export_int8(directory, ticket=None, **options):
    request = lottery.Request(directory / "model.c", int8=True, **options)
    return lottery.export_ticket(ticket or train_digits_ticket(), request, read_digits())


@pytest.fixture
def calibrate_on_black_images(monkeypatch):
    monkeypatch.setattr(
        selection, "quantize_model", lambda model, images: quantize_model(model, 0 * images)
    )


def create_int8_scored_ticket():
    ticket = train_digits_ticket()
    figures = ticket.card.figures.model_copy(update={"is_int8": True})
    return replace(ticket, card=ticket.card.model_copy(update={"figures": figures}))


def test_a_ticket_that_was_scored_in_int8_is_exported_with_that_score(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "compute_accuracy_loss", lambda *scores: 0.5)
    monkeypatch.delattr(selection, "fine_tune_network")
    ticket, splits = create_int8_scored_ticket(), read_digits().splits
    report = export_int8(tmp_path, ticket)
    network = quantize_model(ticket.model(), splits["train"].images)
    predictions = network.compute_logits(splits["test"].images).argmax(1)
    assert report.test.accuracy == (predictions == splits["test"].labels).mean() > 0.8
    assert report.footprint == compute_footprint(ticket.model(), ticket.card.size)


def test_a_loss_within_the_limit_is_accepted_without_fine_tuning(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "compute_accuracy_loss", lambda *scores: 0.009)
    monkeypatch.delattr(selection, "fine_tune_network")
    assert export_int8(tmp_path).loss == 0.009


@pytest.mark.usefixtures("calibrate_on_black_images")
def test_a_fine_tuned_network_replaces_a_less_accurate_calibrated_one(tmp_path, monkeypatch):
    monkeypatch.setattr(
        selection, "fine_tune_network", lambda _, model, images: quantize_model(model, images)
    )
    assert export_int8(tmp_path, accept_loss=True).test.accuracy > 0.8


@pytest.mark.usefixtures("calibrate_on_black_images")
@pytest.mark.parametrize("create_ticket", [train_digits_ticket, create_int8_scored_ticket])
def test_a_loss_that_remains_after_fine_tuning_is_refused(tmp_path, monkeypatch, create_ticket):
    monkeypatch.setattr(selection, "fine_tune_network", lambda network, *_: network)
    with pytest.raises(lottery.InputError, match=r"loses \d+\.\d+ points.*--accept-loss"):
        export_int8(tmp_path, create_ticket())
    assert not any(tmp_path.iterdir())


def test_c_that_differs_from_the_int8_network_is_not_written(tmp_path, monkeypatch):
    compute_logits = Int8Network.compute_logits
    monkeypatch.setattr(Int8Network, "compute_logits", lambda *args: compute_logits(*args) + 1e-4)
    with pytest.raises(lottery.ExportFailed, match="differ from those of the int8 network"):
        export_int8(tmp_path)
    assert not any(tmp_path.iterdir())
