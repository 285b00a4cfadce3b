import pytest
import torch

from lottery.models.weights import Weights
from lottery.pruning.allocations import ALLOCATIONS
from lottery.pruning.rounds import prune_weights, rewind_weights
from lottery.pruning.settings import Settings
from tests.support.samples import are_tensors_equal, create_weights

PAPER_SETTINGS = Settings(criterion="same_sign", allocation="layer", freeze="trend")


def test_the_papers_round_prunes_by_sign_freezes_by_trend_and_rewinds():
    initial = create_weights(w=[[1, -2, 3], [-1, 2, 5]])
    final = create_weights(w=[[4, -1, -5], [0.5, 3, 6]])  # Scores 4, 1, 0, 0, 3, 6.
    early = create_weights(w=[[10, 20, 30], [40, 50, 60]])

    pruned = prune_weights(initial, final, 3, PAPER_SETTINGS, 0)

    assert pruned.masks["w"].tolist() == [[True, False, False], [False, True, True]]
    assert pruned.tensors["w"].tolist() == [[4, 0, 3], [0, 3, 6]]
    assert rewind_weights(pruned, early).tensors["w"].tolist() == [[10, 0, 3], [0, 50, 60]]
    assert final.tensors["w"].tolist() == [[4, -1, -5], [0.5, 3, 6]]


def test_a_frozen_weight_keeps_its_value_and_stays_frozen():
    initial = create_weights(w=[1, 1, 1, 1])
    final = create_weights(w=[9, 2, 3, 4], masks={"w": [0, 1, 1, 1]})

    pruned = prune_weights(
        initial, final, 2, PAPER_SETTINGS.model_copy(update={"freeze": "zero"}), 0
    )

    assert pruned.masks["w"].tolist() == [False, False, True, True]
    assert pruned.tensors["w"].tolist() == [9, 0, 3, 4]


def test_rewinding_also_restores_unprunable_tensors():
    pruned = Weights.from_tensors({"bn.running_mean": torch.ones(2)}, {})
    early = Weights.from_tensors({"bn.running_mean": torch.zeros(2)}, {})
    assert are_tensors_equal(rewind_weights(pruned, early).tensors, early.tensors)


@pytest.mark.parametrize("allocation", ALLOCATIONS)
def test_ties_keep_an_exact_count_at_indices_that_depend_on_the_seed(allocation):
    initial = create_weights(a=[1] * 100, b=[1] * 300)
    final = create_weights(
        a=[-1] * 99 + [1], b=[-1] * 300
    )  # All but one changed sign, and score 0.
    settings = PAPER_SETTINGS.model_copy(update={"allocation": allocation})

    first, repeated = (prune_weights(initial, final, 137, settings, 0) for _ in range(2))
    other = prune_weights(initial, final, 137, settings, 1)

    assert first.kept_count == other.kept_count == 137
    assert first.masks["a"][99]
    assert are_tensors_equal(first.masks, repeated.masks)
    assert not are_tensors_equal(first.masks, other.masks)
