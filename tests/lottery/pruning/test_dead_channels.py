import pytest
import torch
from torch import nn

import lottery
from lottery.models import Architecture
from lottery.models.layers import get_prunable_weights
from lottery.models.weights import Weights
from lottery.pruning.dead_channels import DeadChannelTracer
from tests.support.samples import are_tensors_equal, read_digits, sparsify_model


def clear_channels(architecture, model):
    masks = {name: weight != 0 for name, weight in get_prunable_weights(model).items()}
    before = Weights.from_tensors({n: v.clone() for n, v in model.state_dict().items()}, masks)
    return before.tensors, DeadChannelTracer(architecture, read_digits()).clear_dead_channels(
        before
    ).tensors


def build_model_with_dead_channels(*activations):
    layers = [nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3), *activations]
    module = nn.Sequential(*layers, nn.Conv2d(3, 2, 1), nn.Flatten(), nn.Linear(128, 5))
    architecture = lottery.open_network(module).architecture
    model = architecture.build_model(5).eval().requires_grad_(False)
    model[0].weight.fill_(1)
    model[1].bias += 1
    model[1].running_mean += 0.25
    model[0].weight[0] = 0  # Channel 0 has no input,
    model[-3].weight[:, 1] = 0  # and nothing reads channel 1.
    return architecture, model


def test_a_channel_without_input_keeps_its_bias_and_one_without_output_is_zeroed():
    _, after = clear_channels(*build_model_with_dead_channels(nn.ReLU()))
    assert after["1.weight"].tolist() == [0, 0, 1]
    assert after["1.bias"].tolist() == pytest.approx([0.75, 0, 1], abs=1e-5)


def test_nothing_is_cleared_if_the_logits_would_change():
    assert are_tensors_equal(*clear_channels(*build_model_with_dead_channels(nn.Threshold(0.9, 0))))


@pytest.mark.parametrize("name", ["resnet_tiny", "resnet18", "resnet50", "mobilenetv3_small_050"])
def test_real_networks_lose_parameters_and_no_logit_changes(name):
    architecture = Architecture(name)
    model = sparsify_model(architecture.build_model(5), (8, 8), 0.0005)
    before, after = clear_channels(architecture, model)
    images = torch.rand(16, 3, 8, 8)
    expected = model(images)
    model.load_state_dict(after)
    torch.testing.assert_close(model(images), expected, atol=1e-3, rtol=1e-3)
    counts = [
        sum(int(v.count_nonzero()) for v in state_dict.values()) for state_dict in (before, after)
    ]
    assert counts[1] < counts[0] - 50


def test_the_depthwise_kernel_of_a_channel_without_output_is_zeroed():
    depthwise = nn.Conv2d(3, 3, 3, padding=1, groups=3, bias=False)
    before, after = clear_channels(
        *build_model_with_dead_channels(nn.ReLU(), depthwise, nn.BatchNorm2d(3), nn.ReLU())
    )
    assert after["3.weight"].flatten(1).count_nonzero(1).tolist() == [9, 0, 9]
    assert torch.equal(after["3.weight"][::2], before["3.weight"][::2])
