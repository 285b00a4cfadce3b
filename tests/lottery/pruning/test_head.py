import pytest
import torch

import lottery
from lottery import Chain
from lottery.models.weights import Weights
from lottery.pruning.head import compute_head_counts, prune_head
from tests.lottery.tasks import create_small_task
from tests.support.samples import are_tensors_equal, collect_tickets, open_tiny_network


@pytest.mark.parametrize(
    ("kept", "counts"), [(10**6, {}), (92_160, {}), (18_000, {"fc": 100}), (20, {"fc": 16})]
)
def test_the_head_shrinks_to_the_average_layer_but_never_below_16_for_a_class(kept, counts):
    assert compute_head_counts({"fc": 512}, 9, kept, layer_count=20) == counts


def test_every_class_keeps_its_largest_weights_and_masks_are_nested():
    unpruned = Weights({}, {"fc": torch.tensor([[10.0, -30, 20], [0.1, 0.0, 0.0]])})
    pruned = prune_head(unpruned, {"fc": 2})
    assert pruned.tensors["fc"][0].tolist() == [0, -30, 20]
    assert pruned.masks["fc"].tolist() == [[False, True, True], [True, True, False]]
    assert prune_head(pruned, {"fc": 1}).masks["fc"].nonzero().tolist() == [[0, 1], [1, 0]]
    assert (pruned.kept_count, pruned.prunable_count, pruned.frozen_count) == (0, 0, 2)


@pytest.mark.parametrize("rewind", [0, "end"])
def test_a_pruned_head_stays_pruned_through_training_and_saving(tmp_path, rewind):
    *_, before, last = collect_tickets(
        Chain(open_tiny_network(), create_small_task()), keep_ratio=0.005, rewind=rewind
    )
    last.save(tmp_path / "t.safetensors")
    read = lottery.Ticket.read(tmp_path / "t.safetensors").weights
    assert read.tensors["fc.weight"].count_nonzero(1).tolist() == [16] * 5
    assert not (read.masks["fc.weight"] & ~before.weights.masks["fc.weight"]).any()
    assert are_tensors_equal(read.masks, last.weights.masks)
    assert read.kept_count == round(open_tiny_network().prunable_count * 0.005)
    figures = last.card.figures
    assert (
        figures.trainable
        == figures.parameters - open_tiny_network().prunable_count + read.kept_count - 5 * (64 - 16)
    )

    network = lottery.open_network(weights=tmp_path / "t.safetensors")
    (transferred,) = collect_tickets(Chain(network, create_small_task("digits")), keep_ratio=1)
    assert transferred.weights.tensors["fc.weight"].count_nonzero() == 10 * 64
    last_norm = [f"layer4.0.bn2.{part}" for part in ("weight", "bias")]
    is_dead = [sum(w.others[key].abs() for key in last_norm) == 0 for w in (read, network.body)]
    assert [mask.any() for mask in is_dead] == [True, False]


def test_the_head_is_not_pruned_if_prune_head_is_false_or_there_is_a_source():
    unpruned = lottery.open_network("resnet_tiny", "none", "3x3", prune_head=False)
    for chain in (
        Chain(unpruned, create_small_task()),
        Chain(open_tiny_network(), create_small_task(), create_small_task("digits-0-4")),
    ):
        last = collect_tickets(chain, prune_rate=1, keep_ratio=0.005)[-1]
        assert "fc.weight" not in last.weights.masks
