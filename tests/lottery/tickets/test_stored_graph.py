"""Tickets of a user's network, which hold a graph and no code."""

import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch

import lottery
from lottery.export import Request
from lottery.metrics.cost_counter import CostCounter
from lottery.models.graph.network import GraphNetwork
from lottery.storage.checksums import CHECKSUM_KEY, CHECKSUM_WAIVER
from lottery.tickets.card import METADATA_KEY
from lottery.tickets.serialization import read_metadata
from lottery.tickets.ticket import GRAPH_KEY
from tests.lottery.tasks import create_small_task
from tests.support.compilers import require_compiler
from tests.support.networks import BranchingNetwork, LeNet, SequenceNetwork
from tests.support.samples import collect_tickets


def train_ticket(module):
    chain = lottery.Chain(lottery.open_network(module), create_small_task())
    return collect_tickets(chain, keep_ratio=0.5)[-1]


@pytest.fixture(scope="module")
def ticket():
    return train_ticket(LeNet())


def save_edited_ticket(ticket, path, edit_graph=lambda graph: None, **card_fields):
    content = ticket.to_bytes()
    metadata = read_metadata(content)
    card, graph = (json.loads(metadata[key]) for key in (METADATA_KEY, GRAPH_KEY))
    edit_graph(graph)
    metadata = {METADATA_KEY: json.dumps(card | card_fields), GRAPH_KEY: json.dumps(graph)}
    metadata[CHECKSUM_KEY] = CHECKSUM_WAIVER
    safetensors.torch.save_file(safetensors.torch.load(content), path, metadata)
    return path


def insert_call(operator, *args, **kwargs):
    node = {"operator": operator, "args": args, "kwargs": kwargs}
    return lambda graph: graph["nodes"].append(node)


@pytest.mark.parametrize("network_class", [LeNet, SequenceNetwork])
def test_the_graph_gives_the_modules_logits_at_any_batch_size(network_class, tmp_path):
    module, path = network_class(), tmp_path / "t.safetensors"
    train_ticket(module).save(path)
    from_graph, from_module = lottery.load(path), lottery.load(path, module)
    assert (type(from_graph), type(from_module)) == (GraphNetwork, network_class)
    assert from_graph.state_dict().keys() == from_module.state_dict().keys()
    for images in (torch.rand(1, 3, 8, 8), torch.rand(7, 3, 8, 8)):
        torch.testing.assert_close(from_graph(images), from_module(images))
    assert lottery.Ticket.read(path).to_bytes() == path.read_bytes()
    with pytest.raises(ValueError, match=r"takes images of the size \(8, 8\)"):
        from_graph(torch.rand(1, 3, 16, 16))


def test_a_layer_that_is_registered_twice_is_pruned_and_stored_once(ticket):
    assert "features.0.weight" not in ticket.weights.tensors
    mask = ticket.weights.masks["conv.weight"]
    assert not mask.all()
    assert torch.equal(ticket.model().features[0].weight != 0, mask)


def test_a_chain_accepts_a_module_without_a_graph_whose_ticket_needs_the_module(tmp_path):
    train_ticket(BranchingNetwork()).save(path := tmp_path / "t.safetensors")
    assert lottery.load(path, BranchingNetwork())(torch.rand(1, 3, 8, 8)).shape == (1, 5)
    with pytest.raises(lottery.InputError, match=r"lottery.load\(path, module\)"):
        lottery.load(path)


@pytest.mark.parametrize(
    "operator",
    [
        *("os.system", "os:system", "builtins.open", "eval", "torch.save", "__class__.default"),
        *("from_file.default", "save.default", "empty.memory_format", "add.__call__", "mul.left_t"),
    ],
)
def test_a_graph_that_names_any_other_callable_is_refused(ticket, operator, tmp_path):
    marker = tmp_path / "marker"
    edit = insert_call(operator, f"touch {marker}" if "system" in operator else str(marker), "w")
    path = save_edited_ticket(ticket, tmp_path / "t.safetensors", edit)
    with pytest.raises(lottery.InputError, match="is not one that a ticket may hold"):
        lottery.load(path)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (insert_call("zeros.default", [10**6, 10**6], device="cpu"), "values at once"),
        (insert_call("mul", [0], 10**12), "takes int64 values"),
        (insert_call("relu.default", {"value": 999}), "cannot be run"),
        (insert_call("relu.default", {"tensor": "__class__"}), "cannot be run"),
        (insert_call("relu.default", {"torch": "load"}), "cannot be run"),
        (insert_call("relu.default", {"call": "os.system"}), "malformed at 'nodes"),
        (lambda graph: graph.update(heads=["cpu"]), "no layer 'cpu'"),
        (lambda graph: graph.update(output={"value": 0}), r"shape \[1, 3, 8, 8\], not \[1, 5\]"),
        (lambda graph: graph.update(size=[9, 9]), "the size"),
    ],
)
def test_an_invalid_graph_is_refused_with_the_cause(ticket, edit, message, tmp_path):
    path = save_edited_ticket(ticket, tmp_path / "t.safetensors", edit)
    with pytest.raises(lottery.InputError, match=message):
        lottery.load(path)


def test_the_module_that_a_card_names_is_never_imported(ticket, tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("open('marker', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    path = save_edited_ticket(ticket, tmp_path / "t.safetensors", network="trap:Net")
    assert lottery.load(path).classes == list("56789")
    with pytest.raises(lottery.InputError, match=r"Give it as model\.name too"):
        lottery.open_network(weights=path)
    with pytest.raises(lottery.InputError, match="is code of your own"):
        lottery.open_network(lottery.read_card(path).network)
    replace(lottery.Ticket.read(path), graph=None).save(path)
    with pytest.raises(lottery.InputError, match="without its graph"):
        lottery.load(path)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("is_int8", [False, True])
def test_a_network_that_ends_in_log_softmax_exports_to_c(is_int8, tmp_path):
    require_compiler(["cc"])
    trained = train_ticket(torch.nn.Sequential(LeNet(), torch.nn.LogSoftmax(1)))
    assert trained.card.figures.ram_bytes
    trained.save(path := tmp_path / "t.safetensors")
    request = Request(tmp_path / "model.c", int8=is_int8, accept_loss=is_int8)
    report = lottery.export_ticket(lottery.Ticket.read(path), request, create_small_task().data)
    # Int8 rounding gives up to about 0.2, and the omitted offset would give at least log(5).
    assert report.difference < (0.8 if is_int8 else 1e-4)


def test_the_graph_has_the_multiply_adds_of_its_module(tmp_path):
    trained = train_ticket(SequenceNetwork())
    trained.save(path := tmp_path / "t.safetensors")
    from_graph, from_module = (
        CostCounter(m, (8, 8)) for m in (lottery.load(path), trained.model())
    )
    assert from_graph.use_counts == from_module.use_counts
