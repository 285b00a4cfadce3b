from itertools import pairwise

import pytest
import torch

import lottery
from lottery.models.inputs import to_inputs
from lottery.pruning.reconstruction import PruningStep, reconstruct_weights
from lottery.pruning.rounds import prune_weights
from lottery.screening import Screener
from lottery.training.step import TrainingStep
from tests.lottery.tasks import create_small_task
from tests.support.samples import (
    collect_tickets,
    open_pretrained_network,
    read_digits,
    train_digits_ticket,
)


@pytest.fixture(scope="module")
def ticket():
    return train_digits_ticket(keep_ratio=0.5)


def prune_and_reconstruct(ticket, **settings):
    """Return the step that prunes `ticket` to a quarter, and the reconstructed weights."""
    settings, unpruned = lottery.Settings(**settings), ticket.weights
    initial = ticket.architecture.create_initial_weights(5, 0)
    pruned = prune_weights(initial, unpruned, unpruned.kept_count // 4, settings, 0)
    step = PruningStep(initial=initial, unpruned=unpruned, pruned=pruned, settings=settings)
    images = to_inputs(torch.tensor(read_digits().splits["train"].images[::4]))
    model = ticket.architecture.build_model(5)
    return step, reconstruct_weights(model, images, step, 0, lambda: None)


@torch.no_grad()
def test_reconstruction_reproduces_held_out_logits_better_than_one_shot_pruning(ticket):
    step, reconstructed = prune_and_reconstruct(ticket)
    model = ticket.architecture.build_model(5).eval()
    images = to_inputs(torch.tensor(read_digits().splits["val"].images))

    def compute_error(weights):
        model.load_state_dict(weights.tensors)
        return (model(images) - ticket.model()(images)).square().mean()

    assert compute_error(reconstructed) < compute_error(step.pruned) / 2


@pytest.mark.parametrize("freeze", ["zero", "trend", "initial"])
def test_each_layer_keeps_its_count_within_its_old_mask_and_freezes_the_rest(ticket, freeze):
    step, reconstructed = prune_and_reconstruct(ticket, freeze=freeze)
    for name, layer in reconstructed.body.items():
        previous, initial = step.unpruned.layers[name], step.initial.layers[name].tensor
        assert layer.kept_count == step.pruned.layers[name].kept_count
        assert not (layer.mask & ~previous.mask).any()
        newly_frozen = {
            "zero": 0 * initial,
            "trend": initial * (previous.tensor.abs() >= initial.abs()),
            "initial": initial,
        }[freeze]
        expected = torch.where(previous.mask, newly_frozen, previous.tensor)
        assert torch.equal(layer.tensor[~layer.mask], expected[~layer.mask])


@pytest.mark.parametrize("recovery", ["reconstruct", "both"])
def test_a_chain_reaches_exact_counts_and_trains_only_if_it_retrains(recovery, monkeypatch):
    network, task = open_pretrained_network("test_efficientnet"), create_small_task(step_count=1)
    chain = lottery.Chain(network, task, initial=Screener(network, task.data).fit_head())
    if recovery == "reconstruct":
        monkeypatch.delattr(TrainingStep, "__call__")
    settings = {"recovery": recovery, "keep_ratio": 0.25, "retrain_lr": 1e-4}

    rounds = [ticket.weights for ticket in collect_tickets(chain, **settings)]

    expected_counts = network.compute_kept_counts(lottery.Settings(**settings))
    assert [weights.kept_count for weights in rounds[1:]] == expected_counts
    for earlier, later in pairwise(rounds):
        assert not any((later.masks[name] & ~mask).any() for name, mask in earlier.masks.items())
    assert bool(chain.work.images) is (recovery == "both")
