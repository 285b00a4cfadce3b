import gc
import weakref
from itertools import product
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from lottery.models.inputs import to_inputs
from lottery.training.features import FeatureExtractor
from tests.support.samples import open_pretrained_network

NAMES = ["test_resnet", "mobilenetv3_small_050", "mobilenetv4_conv_small_050", "test_efficientnet"]


@pytest.mark.parametrize(
    ("name", "depth_ratios"),
    [
        *product(NAMES, [(0.1, 0.5, 0.75, 1), (0.3, 0.6)]),
        ("mobilenetv3_large_150d", (0.05, 0.1)),  # Its second block has no expansion.
    ],
)
def test_one_pass_gives_the_head_inputs_of_each_truncated_network(name, depth_ratios):
    network, on_step = open_pretrained_network(name), Mock()
    images = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    features = FeatureExtractor(
        network.architecture, network.body, (32, 32), depth_ratios, torch.device("cpu"), on_step
    ).extract_features(images)[0]

    assert on_step.call_count == 1
    for ratio in depth_ratios:
        truncated = network.truncate_blocks(ratio)
        model = truncated.architecture.build_model(2).eval().requires_grad_(False)
        model.load_state_dict(truncated.body.tensors, strict=False)
        model.set_submodule(truncated.architecture.linear_head_name, torch.nn.Identity())
        expected = model(to_inputs(torch.from_numpy(images)))
        torch.testing.assert_close(
            features[ratio], expected, atol=1e-4 * float(expected.abs().max()), rtol=1e-4
        )


def test_a_discarded_extractor_frees_its_feature_maps_without_a_collection():
    network, images = open_pretrained_network("mobilenetv3_small_050"), np.zeros((2, 8, 8, 3), "u1")
    gc.disable()
    try:
        extractor = FeatureExtractor(
            network.architecture, network.body, (8, 8), (0.5, 1), torch.device("cpu"), Mock()
        )
        extractor.extract_features(images)
        fused = weakref.ref(extractor.model.forward.__self__)
        del extractor
        assert fused() is None
    finally:
        gc.enable()
