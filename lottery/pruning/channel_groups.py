"""The groups of layers that share a channel dimension, and removing channels from their weights."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lottery.data.pixels import Size
from lottery.errors import InputError
from lottery.models.architecture import Architecture
from lottery.models.channels import is_depthwise
from lottery.models.layers import get_head_layers, get_prunable_weights
from lottery.models.weights import MaskedTensor, Weights

CHANNEL_MULTIPLE = 8
"""A pruned group keeps a multiple of this count, as vectorized kernels pad any other."""
_MAX_UNPRUNABLE_FRACTION = 0.5
"""A network is refused if more of its prunable weights than this are in no group."""


@dataclass(frozen=True, order=True)
class ChannelGroup:
    """The names of the layers that must all lose a channel if one of them does."""

    producers: tuple[str, ...]
    """The layers that output the channels. There are several if their outputs are added."""
    followers: tuple[str, ...]
    """The batch norms and depthwise convolutions that the channels pass through."""
    consumers: tuple[str, ...]

    def count_channels(self, weights: Weights) -> int:
        return weights.layers[f"{self.producers[0]}.weight"].shape[0]


ChannelSelection = Mapping[ChannelGroup, Sequence[int]]
"""The ascending indices of the channels that each group keeps."""


@cache
def find_channel_groups(architecture: Architecture, size: Size) -> tuple[ChannelGroup, ...]:
    """Return the groups whose channels can be removed. Raise `InputError` if there are too few."""
    if architecture.module is not None:
        raise _create_refusal(architecture, "a ticket cannot rebuild your own module with fewer")
    architecture = architecture.with_input_size(size)
    model, image = architecture.build_model(2).eval(), torch.zeros(1, 3, *size)
    try:
        groups = _trace_groups(model, image)
        weights = Weights.from_tensors(model.state_dict(), {})
        smallest = select_channels(weights, dict.fromkeys(groups, (0, 1)))
        with torch.no_grad():
            architecture.with_channels_of(smallest).build_model(2).eval()(image)
    except Exception as error:  # The tracer and the networks each raise their own types.
        raise _create_refusal(architecture, "its code depends on its numbers of") from error
    sizes = {key: weight.numel() for key, weight in get_prunable_weights(model).items()}
    grouped = {f"{name}.weight" for g in groups for name in (*g.producers, *g.consumers)}
    if sum(sizes[key] for key in sizes.keys() - grouped) > _MAX_UNPRUNABLE_FRACTION * sum(
        sizes.values()
    ):
        raise _create_refusal(
            architecture, "most of its layers concatenate, split, group or mix their"
        )
    return groups


def select_channels(weights: Weights, selection: ChannelSelection) -> Weights:
    """Return `weights` with only the channels of `selection`."""
    outputs, inputs = get_kept_outputs(selection), dict[str, Tensor]()
    for group, indices in selection.items():
        inputs |= {f"{name}.weight": torch.tensor(indices) for name in group.consumers}

    def slice_tensor(key: str, tensor: Tensor) -> Tensor:
        if tensor.ndim and (name := key.rpartition(".")[0]) in outputs:
            tensor = tensor.index_select(0, outputs[name])
        return tensor.index_select(1, inputs[key]) if key in inputs else tensor

    layers = {
        key: replace(
            MaskedTensor.from_tensor(*(slice_tensor(key, t) for t in (layer.tensor, layer.mask))),
            is_head=layer.is_head,
        )
        for key, layer in weights.layers.items()
    }
    return Weights(layers, {key: slice_tensor(key, value) for key, value in weights.others.items()})


def get_kept_outputs(selection: ChannelSelection) -> dict[str, Tensor]:
    """Return the indices of the output channels that `selection` keeps, by layer name."""
    return {
        name: torch.tensor(indices)
        for group, indices in selection.items()
        for name in (*group.producers, *group.followers)
    }


def _trace_groups(model: nn.Module, image: Tensor) -> tuple[ChannelGroup, ...]:
    from torch_pruning import DependencyGraph

    heads = list(get_head_layers(model).values())
    # It warns of parameters outside any layer. The caller's forward pass shows if they matter.
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        graph = DependencyGraph().build_dependency(model, example_inputs=image)
    names = {module: name for name, module in model.named_modules()}
    groups = (_convert_group(graph, group, names) for group in graph.get_all_groups(heads))
    return tuple(sorted(set(filter(None, groups))))


def _convert_group(graph: Any, group: Any, names: Mapping[nn.Module, str]) -> ChannelGroup | None:
    """Convert a group of Torch-Pruning, or return None unless it spans each of its layers whole."""
    producers, followers, consumers = set[str](), set[str](), set[str]()
    channel_count = len(group[0].idxs)
    for dependency, indices in group:
        if (layer := dependency.target.module) not in names:
            continue
        if is_depthwise(layer) or (isinstance(layer, nn.BatchNorm2d) and layer.affine):
            members, axis = followers, 0
        elif isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1):
            is_output = graph.is_out_channel_pruning_fn(dependency.handler)
            members, axis = (producers, 0) if is_output else (consumers, 1)
        else:
            return None
        if layer.weight.shape[axis] != channel_count or list(indices) != [*range(channel_count)]:
            return None
        members.add(names[layer])
    if not (producers and consumers):
        return None
    return ChannelGroup(*(tuple(sorted(members)) for members in (producers, followers, consumers)))


def _create_refusal(architecture: Architecture, cause: str) -> InputError:
    return InputError(
        f'granularity: "channel" cannot prune {architecture.name}: {cause} channels. Use '
        '"weight", or a ResNet, a MobileNet or an EfficientNet.'
    )
