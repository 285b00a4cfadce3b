import pytest
import torch
from torchvision import models

import lottery
from lottery.models import Architecture
from lottery.models.torchvision_networks import find_timm_copy, get_default_weights
from tests.lottery.tasks import create_small_task
from tests.support.samples import collect_tickets

NAME = "torchvision:shufflenet_v2_x0_5"


@pytest.fixture(autouse=True)
def hub_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    return tmp_path / "hub/checkpoints"


def get_checkpoint_name(name):
    return get_default_weights(name).url.rpartition("/")[2]


def test_a_network_starts_from_the_default_checkpoint_and_loads_as_torchvisions(hub_directory):
    state_dict = models.shufflenet_v2_x0_5().state_dict()
    torch.save(state_dict, hub_directory / get_checkpoint_name(NAME))
    network = lottery.open_network(NAME)
    assert torch.equal(network.body.tensors["conv1.0.weight"], state_dict["conv1.0.weight"])
    assert network.is_screenable

    chain = lottery.Chain(network, create_small_task(step_count=1))
    collect_tickets(chain, keep_ratio=1)[0].save(path := hub_directory / "t.safetensors")
    assert isinstance(lottery.load(path), models.ShuffleNetV2)
    card = lottery.read_card(path)
    assert (card.weights_tag, card.mean) == (f"{NAME}.IMAGENET1K_V1", (0.485, 0.456, 0.406))


def test_a_resnets_checkpoint_comes_from_timm_unless_torch_has_cached_it(hub_directory):
    assert find_timm_copy("torchvision:resnet50") == "resnet50.tv2_in1k"
    (hub_directory / get_checkpoint_name("torchvision:resnet50")).touch()
    assert find_timm_copy("torchvision:resnet50") is None


def test_a_resnet_is_truncated_and_a_transformer_gets_its_fixed_size():
    with torch.device("meta"):
        model = Architecture("torchvision:resnet18", depth_ratio=0.5).build_model(3)
    assert (len(model.layer3), model.fc.weight.shape) == (0, (3, 128))
    assert Architecture("torchvision:vit_b_32").get_nearest_size((64, 64)) == (224, 224)


def test_mnasnet_loads_a_state_dict_without_a_version():
    model = Architecture("torchvision:mnasnet0_5").build_model(2)
    assert not model.load_state_dict(dict(model.state_dict())).missing_keys


@pytest.mark.parametrize(
    ("name", "remedy"), [("resnet-18", '"torchvision:resnet18"'), ("get_model", "no network")]
)
def test_only_a_classifier_is_accepted(name, remedy):
    with pytest.raises(lottery.InputError, match=remedy):
        lottery.open_network(f"torchvision:{name}", "none")
