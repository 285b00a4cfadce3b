"""Chains that remove whole channels."""

from functools import cache

import pytest
import torch
from torch import nn

import lottery
from lottery.models.inputs import to_inputs
from lottery.screening import Screener
from tests.lottery.tasks import create_small_task
from tests.support.samples import (
    MemoryCache,
    are_tensors_equal,
    collect_tickets,
    open_pretrained_network,
    open_tiny_network,
)

CHANNELS = {"granularity": "channel", "prune_rate": 0.6, "keep_ratio": 0.2}


def create_chain(network=None, **options):
    return lottery.Chain(network or open_tiny_network(), create_small_task(step_count=2), **options)


@cache
def collect_default_tickets():
    return collect_tickets(create_chain(), **CHANNELS)


def list_widths(ticket):
    return [m.out_channels for m in ticket.model().modules() if isinstance(m, nn.Conv2d)]


def test_rounds_shrink_the_layers_to_multiples_of_eight_without_any_mask():
    dense, *pruned = collect_default_tickets()

    for ticket, limit in zip(pruned, (0.4, 0.2), strict=False):
        figures, keep_ratio = ticket.card.figures, ticket.card.params["keep_ratio"]
        assert keep_ratio == ticket.weights.prunable_count / dense.weights.prunable_count
        assert 0.6 * limit < keep_ratio <= limit
        assert figures.parameters == sum(p.numel() for p in ticket.model().parameters())
        assert figures.parameters == figures.trainable
        assert all(width % 8 == 0 for width in list_widths(ticket))
    assert len(pruned) == 2
    assert pruned[1].card.figures.macs < dense.card.figures.macs / 2


def test_a_chain_ends_when_every_group_has_eight_channels():
    tickets = collect_tickets(create_chain(), **CHANNELS | {"prune_rate": 0.9, "keep_ratio": 0.001})
    assert [set(list_widths(ticket)) == {8} for ticket in tickets] == [False, False, True]


def test_rewinding_restores_the_initial_values_of_the_kept_channels():
    chain = create_chain()
    settings = CHANNELS | {"rewind": 0, "retrain_lr": 1e-30, "allocation": "layer"}
    initial = open_tiny_network().architecture.create_initial_weights(5, 0).tensors["conv1.weight"]

    kept = collect_tickets(chain, **settings)[-1].weights.tensors["conv1.weight"]

    assert len(kept) < len(initial)
    assert all(any(torch.equal(kernel, other) for other in initial) for kernel in kept)


def test_a_cached_chain_gives_the_same_tickets_without_training():
    stages = MemoryCache()
    collect_tickets(create_chain(cache=stages), **CHANNELS)
    chain = create_chain(cache=stages)

    repeated = collect_tickets(chain, **CHANNELS)

    assert chain.work.images == 0
    assert [t.to_bytes() for t in repeated] == [t.to_bytes() for t in collect_default_tickets()]


def test_the_users_criterion_chooses_the_channels():
    def prefer_last_filters(initial, final):
        return torch.arange(len(final))

    settings = CHANNELS | {"criterion": prefer_last_filters, "allocation": "layer"}
    settings |= {"prune_rate": 0.8, "retrain_lr": 1e-30}
    dense, pruned = (
        ticket.weights.tensors["conv1.weight"]
        for ticket in collect_tickets(create_chain(), **settings)
    )
    assert len(pruned) < len(dense)
    assert torch.equal(pruned, dense[-len(pruned) :])


def test_controls_have_the_shapes_of_their_round_and_other_values():
    settings = lottery.Settings(**CHANNELS | {"keep_ratio": 0.4, "rewind": 1})
    _, own, *controls = (
        r.ticket for r in create_chain().run(settings, 0, ["reinit", "random_mask"])
    )

    assert [ticket.card.control for ticket in controls] == ["reinit", "random_mask"]
    for ticket in controls:
        assert ticket.card.channels == own.card.channels
        assert not are_tensors_equal(ticket.weights.tensors, own.weights.tensors)


def test_a_shrunk_network_transfers_from_source_data():
    target, source = (
        create_small_task(name, step_count=1) for name in ("digits-5-9", "digits-0-4")
    )
    chain = lottery.Chain(open_tiny_network(), target, source)
    dense, pruned = collect_tickets(chain, **CHANNELS | {"keep_ratio": 0.4})
    assert sum(list_widths(pruned)) < sum(list_widths(dense))


@pytest.mark.parametrize("granularity", ["weight", "channel"])
def test_a_saved_ticket_loads_and_starts_another_chain(tmp_path, granularity):
    ticket, path = collect_default_tickets()[1], tmp_path / "ticket.safetensors"
    ticket.save(path)
    images = torch.rand(2, 3, 8, 8)
    assert torch.equal(lottery.load(path)(images), ticket.model()(images))

    chain = create_chain(lottery.open_network(weights=path))
    start, pruned = collect_tickets(chain, **CHANNELS | {"granularity": granularity})

    assert start.card.params["keep_ratio"] == ticket.card.params["keep_ratio"]
    assert pruned.card.params["keep_ratio"] <= 0.2001
    assert (list_widths(pruned) == list_widths(ticket)) == (granularity == "weight")


def test_reconstruction_and_head_refits_work_on_a_truncated_mobilenet():
    network, task = (
        open_pretrained_network("mobilenetv3_small_100"),
        create_small_task(size=(32, 32)),
    )
    fitted = Screener(network, task.data, [0.25]).fit_head(0.25)
    chain = lottery.Chain(network.truncate_blocks(0.25), task, initial=fitted)

    dense, pruned = collect_tickets(chain, **CHANNELS | {"keep_ratio": 0.4, "recovery": "both"})

    train = task.data.splits["train"]
    predictions = pruned.model()(to_inputs(torch.tensor(train.images))).argmax(1)
    assert (predictions.numpy() == train.labels).mean() > 0.8
    assert pruned.card.figures.parameters < dense.card.figures.parameters / 2
    assert pruned.card.figures.flash_bytes < dense.card.figures.flash_bytes


def test_a_module_of_the_user_is_refused_before_training():
    module = nn.Sequential(nn.Conv2d(3, 16, 8), nn.ReLU(), nn.Flatten(), nn.Linear(16, 5))
    chain = create_chain(lottery.open_network(module))
    with pytest.raises(lottery.InputError, match='granularity: "channel" cannot prune'):
        collect_tickets(chain, **CHANNELS)
    assert chain.work.images == 0
