import torch
from torch import nn

from lottery.models import Architecture
from lottery.models.pooled_inputs import FeatureNetwork, select_feature_layers
from lottery.training.sparse import blocks
from tests.support.samples import create_untrained_ticket


def test_a_mobilenet_is_read_at_the_start_of_each_block():
    model = Architecture("mobilenetv3_large_100", depth_ratio=0.2).build_model(2)
    assert select_feature_layers(model, (32, 32)) == [
        f"blocks.{block}.conv_pw" for block in ("0.0", "1.0", "1.1", "2.0")
    ]


def test_a_network_of_two_layers_is_read_at_its_head():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    network = FeatureNetwork(model, select_feature_layers(model, (4, 4)))
    images = torch.rand(3, 3, 4, 4)
    assert torch.equal(network(images)[1], model[:2](images))


def test_a_transformer_is_pooled_over_its_tokens():
    model = Architecture("test_vit").with_input_size((32, 32)).build_model(2)
    network = FeatureNetwork(model, select_feature_layers(model, (32, 32)))
    assert network(torch.rand(3, 3, 32, 32))[1].shape == (3, 64 * len(network.layers))


def test_sparse_layers_give_the_features_of_dense_ones(monkeypatch):
    monkeypatch.setattr(blocks, "MIN_SAVING", 0)
    ticket = create_untrained_ticket("resnet_tiny", (16, 24), 0.02, "3x3")
    model, images = ticket.model(), torch.rand(3, 3, 16, 24)
    network = FeatureNetwork(model, select_feature_layers(model, (16, 24)))
    expected = network(images)[1]
    sparse_blocks = blocks.SparseBlocks(model, (16, 24), 3)
    assert sparse_blocks.install_sparse_layers(ticket.weights)
    torch.testing.assert_close(network(images)[1], expected, atol=1e-4, rtol=1e-4)
