import math

import pytest
import torch

import lottery
from lottery.models import Architecture
from lottery.pruning.rounds import prune_weights
from lottery.training import hardware
from lottery.training.device_model import DeviceModel
from lottery.training.sparse import blocks
from lottery.training.sparse.convolution import SparseConv2d
from lottery.training.trainer import Trainer
from tests.support.samples import (
    MemoryCache,
    are_tensors_equal,
    collect_tickets,
    create_task,
    open_tiny_network,
)

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _disable_bf16(monkeypatch):
    for module in (blocks, hardware):
        monkeypatch.setattr(module, "has_native_bf16", lambda device: False)


def create_pruned_weights(architecture, ratio, freeze="zero"):
    initial, final = (architecture.create_initial_weights(5, seed) for seed in (0, 1))
    kept = round(final.kept_count * ratio)
    return prune_weights(initial, final, kept, lottery.Settings(freeze=freeze), 0)


def list_sparse_layers(model):
    return [name for name, module in model.named_modules() if isinstance(module, SparseConv2d)]


def test_a_resnet_turns_sparse_from_its_end_as_it_is_pruned_and_gives_the_same_logits():
    architecture, images = Architecture("resnet18"), torch.rand(3, 3, 33, 40)
    device_model, stock, counts = (
        DeviceModel(architecture.build_model(5), (33, 40), 64, CPU),
        architecture.build_model(5),
        [],
    )
    for ratio in (0.15, 0.01, 1):
        weights = create_pruned_weights(architecture, ratio)
        device_model.load_weights(weights)
        stock.load_state_dict(weights.tensors)
        torch.testing.assert_close(device_model.model.eval()(images), stock.eval()(images))
        assert are_tensors_equal(device_model.read_weights(weights).tensors, weights.tensors)
        counts.append(len(list_sparse_layers(device_model.model)))
    assert counts[2] == 0 < counts[0] < counts[1] == 19


def test_blocks_with_other_operations_stay_dense():
    assert not blocks.SparseBlocks.supports_model(Architecture("resnet10t").build_model(2), CPU)


@pytest.mark.parametrize("head_only", [False, True])
@pytest.mark.parametrize("freeze", ["zero", "trend"])
def test_sparse_layers_train_as_masked_dense_ones_do(monkeypatch, freeze, head_only):
    start, results = create_pruned_weights(open_tiny_network().architecture, 0.1, freeze), []
    monkeypatch.setattr(blocks, "DENSE_WEIGHT_COST", 10**6)
    for min_saving, count in ((0, 12), (math.inf, 0)):
        monkeypatch.setattr(blocks, "MIN_SAVING", min_saving)
        trainer = Trainer(
            open_tiny_network().architecture, create_task(epochs=0.15, weight_decay=0.05), CPU
        )
        results.append(trainer.train_stage(start, 0, head_only=head_only).weights.tensors)
        assert len(list_sparse_layers(trainer._state.model)) == count
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    for name, mask in start.masks.items():
        assert torch.equal(results[0][name][~mask], start.tensors[name][~mask])


def test_a_sparse_chain_is_reproducible_from_the_cache_and_matches_its_saved_model(monkeypatch):
    monkeypatch.setattr(blocks, "MIN_SAVING", 0)
    target, cache = create_task(epochs=1), MemoryCache()

    def train_last_ticket(cache, keep_ratio):
        chain = lottery.Chain(open_tiny_network(), target, cache=cache, device="cpu")
        ticket = collect_tickets(chain, prune_rate=0.8, keep_ratio=keep_ratio)[-1]
        assert list_sparse_layers(chain._trainer.target._state.model)
        return ticket

    train_last_ticket(cache, 0.04)
    ticket, test = train_last_ticket(cache, 0.02), target.data.splits["test"]
    assert ticket.to_bytes() == train_last_ticket(None, 0.02).to_bytes()
    predicted = ticket.model()(torch.tensor(test.images).permute(0, 3, 1, 2) / 255).argmax(1)
    assert ticket.card.figures.test_accuracy == (predicted.numpy() == test.labels).mean()
