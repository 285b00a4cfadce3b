import pytest

from lottery import Chain, InputError, open_network
from tests.lottery.tasks import create_small_task
from tests.support.samples import collect_tickets, open_tiny_network


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("resnet-18", "none"), 'model.name.*Did you mean "resnet18"'),
        (("resnet18.nope", "none"), "model.name"),
        (("resnet_tiny", "imagenet"), "model.weights.*no ImageNet weights"),
        (("resnet18", "imagenet", "3x3"), "model.stem.*no ImageNet weights"),
        (("resnet18", "none", "5x5"), "model.stem"),
        (("mobilenetv3_small_050", "none", "no_pool"), "model.stem.*for ResNets"),
        (("resnet18", "missing.safetensors"), "model.weights: there is no file"),
        (("resnet18", __file__), "model.weights.*not a valid .safetensors"),
    ],
)
def test_an_invalid_network_is_rejected_with_the_parameters_name(arguments, message):
    with pytest.raises(InputError, match=message):
        open_network(*arguments)


def test_a_ticket_of_another_network_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    collect_tickets(Chain(open_tiny_network(), create_small_task()), keep_ratio=1)[0].save(
        tmp_path / "t.safetensors"
    )
    with pytest.raises(InputError, match=r'model\.name is "resnet18".*"resnet_tiny"'):
        open_network("resnet18", "~/t.safetensors")
