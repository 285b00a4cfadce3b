from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from lottery.int8.fine_tuning import fine_tune_network
from lottery.int8.quantization import quantize_model
from lottery.int8.rounding import round_weights
from lottery.layer_graph.layers import Layer, Terms
from tests.support.int8 import (
    EVERY_KERNEL_SIZE,
    EveryKernel,
    RandomBranches,
    compute_float_logits,
    generate_images,
)


def compute_relative_error(network, model, images):
    """Return the logits' error, relative to their variation between `images`."""
    expected = compute_float_logits(model, images)
    return np.sqrt(
        np.mean((network.compute_logits(images) - expected) ** 2) / expected.var(0).mean()
    )


@pytest.mark.parametrize(
    "create_model", [EveryKernel, lambda: RandomBranches(0, EVERY_KERNEL_SIZE)]
)
def test_int8_logits_are_near_the_float_ones(create_model):
    model, images = create_model(), generate_images(EVERY_KERNEL_SIZE, 48)
    assert compute_relative_error(quantize_model(model, images[:32]), model, images[32:]) < 0.12


def test_a_depthwise_layer_keeps_channels_whose_ranges_differ_by_a_factor_of_a_million():
    model = nn.Sequential(
        *(nn.Conv2d(3, 2, 1, bias=False), nn.Conv2d(2, 2, 3, groups=2, bias=False)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    ).eval()
    for layer, factors in zip(model, ([1e-3, 1e3], [1e3, 1e-3]), strict=False):
        layer.weight.data[0], layer.weight.data[1] = factors
    images = generate_images((6, 6), 32)
    assert compute_relative_error(quantize_model(model, images), model, images) < 0.05


def test_the_order_of_the_training_images_has_no_effect():
    model, images = RandomBranches(1, (12, 12)), generate_images((12, 12), 200)
    first, second = (quantize_model(model, order) for order in (images, images[::-1]))
    np.testing.assert_array_equal(first.compute_logits(images), second.compute_logits(images))


def test_fine_tuning_reduces_the_error_of_biased_layers():
    model, images = EveryKernel(), generate_images(EVERY_KERNEL_SIZE, 24)
    network = quantize_model(model, images)
    head = network.graph.layers[-1]
    hidden = head.sources[0]
    biased = replace(network.layers[hidden], biases=network.layers[hidden].biases + 8 * 4096)
    network = replace(network, layers=network.layers | {hidden: biased})
    tuned = fine_tune_network(network, model, images, step_count=15)
    error = compute_relative_error(network, model, images)
    assert compute_relative_error(tuned, model, images) < 0.9 * error


@pytest.mark.parametrize(
    "activation",
    [nn.Identity, nn.ReLU, nn.ReLU6, nn.Hardsigmoid, nn.Hardswish, nn.Sigmoid, nn.SiLU],
)
def test_each_activation_is_within_one_percent_of_its_range(activation):
    model = nn.Sequential(nn.Conv2d(3, 1, 1), activation(), nn.Flatten()).eval()
    model[0].weight.data.fill_(6)
    model[0].bias.data.fill_(-9)
    images = np.arange(0, 256, 2, np.uint8).repeat(3).reshape(-1, 1, 1, 3)
    expected = compute_float_logits(model, images)
    errors = quantize_model(model, images).compute_logits(images) - expected
    assert abs(errors).max() < 0.01 * np.ptp(expected)


def test_fine_tuning_ignores_the_offset_that_a_final_log_softmax_adds():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    model = nn.Sequential(*layers, nn.LogSoftmax(1)).eval()
    images = np.random.default_rng(0).integers(256, size=(32, 4, 4, 3), dtype=np.uint8)
    network = quantize_model(model, images)
    tuned = fine_tune_network(network, model, images)
    assert abs((tuned.compute_logits(images) - network.compute_logits(images)).mean()) < 0.002


def test_a_nearly_constant_channel_does_not_absorb_the_error_of_another():
    terms = Terms(Layer((2, 1, 1)), (1, 1), *np.array([[0, 0], [0, 1], [0, 0], [0, 0]]), np.ones(2))
    image_means = np.array([[0, 100], [50, 50.1]])
    assert round_weights(terms, np.array([10.4, 20.4]), image_means).tolist() == [10, 21]
