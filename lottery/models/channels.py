"""Networks whose layers have fewer channels than their architecture defines."""

from typing import Any

from torch import nn

from lottery.models.layers import get_head_keys
from lottery.models.weights import Weights

LayerChannels = tuple[tuple[str, tuple[int, ...]], ...]
"""The name of each shrunk layer, with the first two dimensions of its weight: outputs, inputs."""


def read_layer_channels(model: nn.Module, weights: Weights) -> LayerChannels:
    """Return the layers that have fewer channels in `weights` than in the unpruned `model`."""
    head_keys, shrunk, heads = get_head_keys(model), [], []
    for key, parameter in model.named_parameters():
        name, _, kind = key.rpartition(".")
        tensor = weights.layers.get(key, weights.others.get(key))
        if kind != "weight" or tensor is None:
            continue
        counts = tuple(tensor.shape[:2])
        if key in head_keys:  # A head's shape also depends on the classes and on the depth.
            heads.append((name, counts))
        elif counts != parameter.shape[:2]:
            shrunk.append((name, counts))
    return (*shrunk, *heads) if shrunk else ()


def shrink_layers(model: nn.Module, channels: LayerChannels) -> None:
    """Keep the first `channels` of each layer of `model`, in place. A head keeps its outputs."""
    head_keys, layers = get_head_keys(model), dict(model.named_modules())
    for name, (output_count, *input_counts) in channels:
        layer: Any = layers[name]
        outputs = slice(None if f"{name}.weight" in head_keys else output_count)
        for key, tensor in [*layer.named_parameters("", False), *layer.named_buffers("", False)]:
            if tensor.ndim:
                index = (outputs, *map(slice, input_counts))[: tensor.ndim]
                tensor = tensor.detach()[index].clone()
                is_parameter = isinstance(getattr(layer, key), nn.Parameter)
                setattr(layer, key, nn.Parameter(tensor) if is_parameter else tensor)
        if isinstance(layer, nn.Conv2d):
            layer.groups = len(layer.weight) if is_depthwise(layer) else layer.groups
            layer.out_channels = len(layer.weight)
            layer.in_channels = layer.groups * layer.weight.shape[1]
        elif isinstance(layer, nn.Linear):
            layer.out_features, layer.in_features = layer.weight.shape
        else:
            layer.num_features = len(layer.weight)


def is_depthwise(layer: nn.Module) -> bool:
    """Return whether `layer` is a convolution with one kernel for each channel."""
    if not isinstance(layer, nn.Conv2d):
        return False
    return 1 < layer.groups == layer.in_channels == layer.out_channels
