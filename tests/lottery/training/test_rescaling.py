import pytest
import torch

from lottery.models.architecture import Architecture
from lottery.models.weights import Weights
from lottery.training.recipe import Recipe
from lottery.training.rescaling import HEAD_FACTOR, MIN_WEIGHT_RMS, rescale_for_fine_tuning

FINE_TUNING = Recipe(optimizer="adamw", freeze_norm=True)
IMAGES = torch.rand(8, 3, 32, 32)


def create_weights(architecture, rms):
    """Return weights whose convolutions have `rms`, with the batch norm statistics of `IMAGES`."""
    model = architecture.build_model(3).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.weight.data *= rms / module.weight.data.square().mean().sqrt()
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    model(IMAGES)
    return Weights.from_tensors(model.state_dict(), architecture.create_initial_weights(3, 0).masks)


def compute_logits(architecture, weights):
    model = architecture.build_model(3).eval()
    model.load_state_dict(weights.tensors)
    return model(IMAGES)


@pytest.mark.parametrize(
    ("name", "rms", "recipe", "expected_rms"),
    [
        ("mobilenetv3_small_050", 0.03, FINE_TUNING, MIN_WEIGHT_RMS),
        ("mobilenetv3_small_050", 0.5, FINE_TUNING, 0.5),
        ("mobilenetv3_small_050", 0.03, Recipe(optimizer="adamw"), 0.03),
        ("mobilenetv3_small_050", 0.03, Recipe(freeze_norm=True), 0.03),
        ("resnet_tiny", 0.03, FINE_TUNING, 0.03),
    ],
)
def test_only_small_weights_grow_and_the_logits_shrink_evenly(name, rms, recipe, expected_rms):
    architecture = Architecture(name)
    fitted = create_weights(architecture, rms)
    rescaled = rescale_for_fine_tuning(architecture, fitted, recipe)

    stem = next(iter(rescaled.layers.values())).tensor
    assert stem.square().mean().sqrt() == pytest.approx(expected_rms, rel=1e-4)
    torch.testing.assert_close(
        compute_logits(architecture, rescaled) / HEAD_FACTOR,
        compute_logits(architecture, fitted),
        atol=1e-2,
        rtol=1e-2,
    )
