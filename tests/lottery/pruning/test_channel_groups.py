import pytest
import torch

from lottery import InputError
from lottery.models import Architecture
from lottery.models.weights import Weights
from lottery.pruning.channel_effects import measure_channel_effects
from lottery.pruning.channel_groups import find_channel_groups, select_channels
from tests.support.samples import sparsify_model

SIZE = (32, 32)


@pytest.mark.parametrize(
    "architecture",
    [Architecture("resnet_tiny"), Architecture("mobilenetv3_small_100", depth_ratio=0.4)],
    ids=lambda architecture: architecture.name,
)
@torch.no_grad()
def test_channels_that_no_layer_reads_have_no_effect_and_can_be_removed(architecture):
    groups = find_channel_groups(architecture, SIZE)
    model, images = sparsify_model(architecture.build_model(3), SIZE, 1), torch.rand(4, 3, *SIZE)
    for module in model.modules():
        module.eps = 1e-5  # The default, which `sparsify_model` changes.
    selection = {}
    for group in groups:
        for name in group.consumers:
            model.get_submodule(name).weight[:, ::2] = 0
        selection[group] = range(1, len(model.get_submodule(group.producers[0]).weight), 2)

    effects = measure_channel_effects(model, [images], groups, 0, lambda: None)
    weights = select_channels(Weights.from_tensors(model.state_dict(), {}), selection)
    shrunk = architecture.with_channels_of(weights).build_model(3).eval()
    shrunk.load_state_dict(weights.tensors)

    assert all(effect[1::2].any() and not effect[::2].any() for effect in effects.values())
    torch.testing.assert_close(shrunk(images), model(images), atol=1e-4, rtol=1e-4)
    assert (
        sum(map(torch.numel, shrunk.parameters())) < sum(map(torch.numel, model.parameters())) / 3
    )


@pytest.mark.parametrize("name", ["test_efficientnet_gn", "torchvision:shufflenet_v2_x0_5"])
def test_a_network_with_group_norms_or_shuffles_is_refused(name):
    with pytest.raises(InputError, match=f'cannot prune {name}: .* Use "weight"'):
        find_channel_groups(Architecture(name), SIZE)
