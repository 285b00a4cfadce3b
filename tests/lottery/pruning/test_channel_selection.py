import numpy as np
import pytest
import torch

from lottery import Settings
from lottery.models.weights import Weights
from lottery.pruning.channel_groups import ChannelGroup
from lottery.pruning.channel_selection import select_top_channels

GROUPS = [ChannelGroup((name,), (), ("head",)) for name in "ab"]


@pytest.mark.parametrize(
    ("scales", "costs", "expected"),
    [((1, 1), (1, 1), [16, 16]), ((9, 1), (1, 1), [24, 8]), ((1, 1), (81, 1), [8, 24])],
)
def test_by_default_the_group_with_more_effect_for_its_cost_keeps_more(scales, costs, expected):
    tensors = {f"{name}.weight": torch.ones(32, 1) for name in "ab"}
    weights = Weights.from_tensors(tensors, {key: value.bool() for key, value in tensors.items()})
    scores = {
        group: scale * np.linspace(1, 2, 32, dtype=np.float32)
        for group, scale in zip(GROUPS, scales, strict=True)
    }

    selection = select_top_channels(
        weights, scores, dict(zip(GROUPS, costs, strict=True)), 32, Settings(), 0
    )

    assert list(selection.values()) == [[*range(32 - count, 32)] for count in expected]
