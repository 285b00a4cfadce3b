from dataclasses import replace

import pytest
import torch

import lottery
from lottery.models import Architecture
from tests.support.samples import create_untrained_ticket, open_pretrained_network

FAMILIES = ["test_resnet", "mobilenetv3_small_050", "mobilenetv4_conv_small_050", "efficientnet_b0"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_truncated_network_has_fewer_of_the_same_weights(name):
    full = open_pretrained_network(name)
    networks = [full.truncate_blocks(ratio) for ratio in (0.01, 0.5, 0.75, 1)]
    counts = [network.prunable_count for network in networks]
    assert counts == sorted(set(counts))
    full_tensors = full.body.tensors
    for network in networks:
        model = network.architecture.build_model(5).eval()
        missing, unexpected = model.load_state_dict(network.body.tensors, strict=False)
        head = network.architecture.linear_head_name
        assert (missing, unexpected) == ([f"{head}.weight", f"{head}.bias"], [])
        assert all(torch.equal(t, full_tensors[key]) for key, t in network.body.tensors.items())
        model(torch.rand(2, 3, 32, 32)).sum().backward()
        assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_truncated_ticket_loads_with_its_depth_and_its_logits(name, tmp_path):
    ticket = create_untrained_ticket(name, (32, 32), 0.3, depth_ratio=0.5)
    ticket.save(path := tmp_path / "t.safetensors")
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(lottery.load(path)(images), ticket.model()(images))
    network = lottery.open_network(weights=path)
    assert network.architecture.depth_ratio == 0.5
    with pytest.raises(lottery.InputError, match=r"depth_ratio: the starting ticket has 0\.5"):
        network.truncate_blocks(0.75)


def test_a_transformer_cannot_be_truncated():
    with pytest.raises(lottery.InputError, match="depth_ratio: test_vit cannot be truncated"):
        replace(Architecture.from_name("test_vit"), depth_ratio=0.5)
