import copy
import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from PIL import Image

import lottery
from lottery.models.weights import Weights
from lottery.storage.checksums import CHECKSUM_KEY, CHECKSUM_WAIVER
from lottery.tickets.card import METADATA_KEY
from tests.support.compilers import STORED_TICKET
from tests.support.samples import are_tensors_equal, collect_tickets, create_task, open_tiny_network


@pytest.fixture(scope="module")
def ticket():
    return collect_tickets(
        lottery.Chain(open_tiny_network(), create_task()), prune_rate=0.9, keep_ratio=0.01
    )[-1]


@pytest.fixture
def path(ticket, tmp_path):
    ticket.save(tmp_path / "ticket.safetensors")
    return tmp_path / "ticket.safetensors"


def rewrite_ticket(path, tensors=None, **card):
    fields = lottery.read_card(path).model_dump() | card
    content = safetensors.torch.load(path.read_bytes()) | (tensors or {})
    metadata = {METADATA_KEY: json.dumps(fields), CHECKSUM_KEY: CHECKSUM_WAIVER}
    safetensors.torch.save_file(content, path, metadata)


def test_a_ticket_loads_in_a_new_process_and_deep_copies_with_the_same_logits(ticket, path):
    code = """
import copy, json, sys, torch, lottery
model = copy.deepcopy(lottery.load(sys.argv[1]))
logits = model(torch.linspace(0, 1, 384).view(2, 3, 8, 8))
print(json.dumps([logits.tolist(), model.classes, model.training]))
"""
    logits, classes, training = json.loads(
        subprocess.check_output([sys.executable, "-c", code, path])
    )
    expected = ticket.model()(torch.linspace(0, 1, 384).view(2, 3, 8, 8))
    torch.testing.assert_close(torch.tensor(logits), expected)
    assert (classes, training) == (list("56789"), False)


def test_a_loaded_ticket_is_an_ordinary_timm_module_that_normalises_its_input(tmp_path):
    import timm

    chain = lottery.Chain(lottery.open_network("resnet10t", "none"), create_task(epochs=0.05))
    collect_tickets(chain, keep_ratio=0.5)[-1].save(tmp_path / "t.safetensors")
    model = copy.deepcopy(lottery.load(tmp_path / "t.safetensors"))

    stock = timm.create_model("resnet10t", num_classes=5).eval()
    stock.load_state_dict(model.state_dict(), strict=True)
    assert [type(module) for module in model.modules()] == [type(m) for m in stock.modules()]
    images = torch.rand(2, 3, 8, 8)
    mean, std = (torch.tensor(stock.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(model(images), stock((images - mean) / std))


@pytest.mark.parametrize("freeze", ["zero", "trend", "initial"])
def test_packing_loses_neither_values_nor_masks(freeze, tmp_path):
    ticket = collect_tickets(
        lottery.Chain(open_tiny_network(), create_task()), keep_ratio=0.5, freeze=freeze
    )[-1]
    name, tensors, masks = "conv1.weight", ticket.weights.tensors, ticket.weights.masks
    tensors[name][tuple(masks[name].nonzero()[0])] = 0  # A kept weight may be zero.
    ticket = lottery.Ticket(ticket.card, Weights.from_tensors(tensors, masks))
    ticket.save(tmp_path / "t.safetensors")
    loaded = lottery.Ticket.read(tmp_path / "t.safetensors")
    assert are_tensors_equal(loaded.weights.tensors, ticket.weights.tensors)
    assert are_tensors_equal(loaded.weights.masks, ticket.weights.masks)
    assert loaded.card == ticket.card


def test_a_sparse_ticket_is_far_smaller_than_a_dense_file(ticket, path):
    assert path.stat().st_size < 4 * ticket.card.figures.parameters / 10


def test_the_transform_reproduces_the_preprocessing_of_training(path):
    pixels = create_task().data.splits["test"].images[0]
    actual = lottery.load(path).transform(Image.fromarray(pixels))
    assert torch.equal(actual, torch.tensor(pixels).permute(2, 0, 1) / 255)
    assert lottery.load(path).transform(Image.new("L", (40, 30))).shape == (3, 8, 8)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.unlink(), "cannot be read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "not a ticket"),
        (lambda path: rewrite_ticket(path, size=[10**5, 10**5]), "not a ticket"),
        (lambda path: rewrite_ticket(path, std=[1, 0, 1]), "not a ticket"),
        (lambda path: rewrite_ticket(path, mean=[0.5]), "not a ticket"),
        (lambda path: rewrite_ticket(path, {"fc.bias": torch.full([5], torch.nan)}), "not finite"),
        (lambda path: rewrite_ticket(path, format=99), "format 99.*Upgrade"),
        (lambda path: rewrite_ticket(path, network="hf-hub:someone/resnet18"), "no network"),
        (
            lambda path: rewrite_ticket(path, {"conv1.weight/shape": torch.tensor([2**40])}),
            "not those",
        ),
        (
            lambda path: rewrite_ticket(path, {"conv1.weight/kept": torch.ones(9).byte()}),
            "not a usable",
        ),
        (lambda path: rewrite_ticket(path, {"conv1.weight/values": torch.ones(1)}), "not a usable"),
    ],
)
def test_an_invalid_ticket_file_is_rejected_with_the_cause(path, corrupt, message):
    corrupt(path)
    with pytest.raises(lottery.InputError, match=message):
        lottery.load(path)


def test_zeroed_bytes_anywhere_in_a_ticket_give_a_checksum_error(path):
    content = path.read_bytes()
    for start in [*range(0, len(content) - 4096, 499), len(content) - 4096]:
        path.write_bytes(content[:start] + bytes(4096) + content[start + 4096 :])
        with pytest.raises(lottery.InputError, match="checksum"):
            lottery.load(path)


@pytest.mark.parametrize(
    "read",
    [
        lottery.load,
        lottery.read_card,
        lottery.open_classifier,
        lambda path: lottery.open_network(weights=path),
    ],
)
def test_every_reader_rejects_a_changed_card(path, read):
    path.write_bytes(path.read_bytes().replace(rb"\"seed\":0", rb"\"seed\":1"))
    with pytest.raises(lottery.InputError, match="does not match its SHA-256 checksum"):
        read(path)


def test_a_ticket_whose_checksum_key_was_removed_is_refused(ticket, path):
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors, path, {METADATA_KEY: ticket.card.model_dump_json()})
    with pytest.raises(lottery.InputError, match="has no checksum"):
        lottery.load(path)


def test_a_format_1_ticket_without_a_checksum_opens_and_gains_one_when_saved(tmp_path):
    assert CHECKSUM_KEY.encode() not in STORED_TICKET.read_bytes()
    stored, path = lottery.Ticket.read(STORED_TICKET), tmp_path / "t.safetensors"
    stored.save(path)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata().keys() == {CHECKSUM_KEY, METADATA_KEY}
    saved = lottery.Ticket.read(path)
    assert saved.card == stored.card
    assert are_tensors_equal(saved.weights.tensors, stored.weights.tensors)


def test_ticket_bytes_are_deterministic(ticket, path):
    assert {ticket.to_bytes() for _ in range(20)} == {lottery.Ticket.read(path).to_bytes()}


def test_class_names_that_resemble_a_checksum_stay_text(ticket, path):
    classes = [f"lottery-sha256:{64 * '0'}", CHECKSUM_KEY, "健康", '"\\', "\n"]
    lottery.Ticket(ticket.card.model_copy(update={"classes": classes}), ticket.weights).save(path)
    assert lottery.load(path).classes == classes


def test_saving_does_not_replace_other_weights(ticket, path):
    safetensors.torch.save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(lottery.InputError, match="not an earlier output"):
        ticket.save(path)
    assert list(safetensors.torch.load_file(path)) == ["weight"]
