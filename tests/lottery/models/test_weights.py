import numpy as np
import pytest
import torch

from lottery.models.weights import Weights
from tests.support.samples import are_tensors_equal


@pytest.mark.parametrize("kept_fraction", [0, 0.3, 1])
@pytest.mark.parametrize("zero_fraction", [0, 0.5, 1])
def test_packing_preserves_any_mix_of_kept_frozen_and_zero_weights(kept_fraction, zero_fraction):
    torch.manual_seed(0)
    mask = torch.rand(7, 5, 3) < kept_fraction
    tensors = {
        "w": torch.randn(7, 5, 3) * (torch.rand(7, 5, 3) >= zero_fraction),
        "b": torch.ones(2),
    }
    weights = Weights.from_tensors(tensors, {"w": mask})

    for actual in (weights, Weights.unpack(weights.packed)):
        assert are_tensors_equal(actual.tensors, tensors)
        assert are_tensors_equal(actual.masks, {"w": mask})
        assert (actual.kept_count, actual.prunable_count) == (mask.sum(), 105)
        assert len(actual.layers["w"].values) == (mask | (tensors["w"] != 0)).sum()


@pytest.mark.parametrize("seed", range(25))
def test_packing_round_trips_random_values_and_masks(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 9, size=rng.integers(1, 5)))
    nonzero, kept = (rng.random(shape) < rng.choice([0, 0.02, 0.5, 1]) for _ in range(2))
    values = torch.tensor(np.where(nonzero, rng.normal(size=shape), 0), dtype=torch.float32)
    actual = Weights.unpack(Weights.from_tensors({"w": values}, {"w": torch.tensor(kept)}).packed)
    assert torch.equal(actual.tensors["w"], values)
    assert np.array_equal(actual.masks["w"], kept)
