import huggingface_hub.constants
import pytest
import safetensors.torch
import torch

from lottery import InputError, open_network
from lottery.models import Architecture


def write_dense_weights(directory, name="resnet_tiny"):
    state = Architecture(name).build_model(1000, seed=7).half().state_dict()
    safetensors.torch.save_file(state, directory / "dense.safetensors")
    return directory / "dense.safetensors", state


def test_pretrained_weights_are_theta_i_with_a_seeded_new_head(tmp_path):
    path, state = write_dense_weights(tmp_path)
    network = open_network("resnet_tiny", path)
    first, repeated, other = (
        network.architecture.create_initial_weights(5, seed, network.body).tensors
        for seed in (0, 0, 1)
    )
    assert all(torch.equal(other[k], state[k].to(other[k].dtype)) for k in first if "fc." not in k)
    assert torch.equal(first["fc.weight"], repeated["fc.weight"])
    assert not torch.equal(first["fc.weight"], other["fc.weight"])


def test_imagenet_weights_that_cannot_be_downloaded_are_an_input_error(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"ImageNet weights of resnet18.*cannot be downloaded"):
        open_network()


def test_weights_of_another_network_are_rejected(tmp_path):
    path, state = write_dense_weights(tmp_path)
    with pytest.raises(InputError, match=r"has no finite conv1\.weight"):
        open_network("resnet_tiny", path, "3x3")
    safetensors.torch.save_file(state | {"layer1.1.conv1.weight": torch.ones(1)}, path)
    with pytest.raises(InputError, match=r"has layer1\.1\.conv1\.weight"):
        open_network("resnet_tiny", path)
