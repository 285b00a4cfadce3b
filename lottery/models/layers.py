"""Finding a module's head and its prunable layers, and reinitializing them."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lottery.models.aliases import hide_aliases
from lottery.user_code.randomness import use_torch_seed


def copy_with_new_head(module: nn.Module, class_count: int) -> nn.Module:
    model = copy.deepcopy(module)
    for head in _get_heads(model):
        head.weight = nn.Parameter(torch.empty(class_count, *head.weight.shape[1:]))
        head.bias = None if head.bias is None else nn.Parameter(torch.empty(class_count))
        setattr(
            head, "out_features" if isinstance(head, nn.Linear) else "out_channels", class_count
        )
        head.reset_parameters()
    hide_aliases(model)
    return model


@torch.no_grad()
def reinitialize_parameters(model: nn.Module, seed: int) -> None:
    """Reset all parameters. Those without `reset_parameters` get noise of their mean and std."""
    with use_torch_seed(seed):
        for parameter in model.parameters():
            parameter.normal_(float(parameter.mean()), float(parameter.std(correction=0)))
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()


def _get_heads(model: Any) -> tuple[Any, ...]:
    """Return what `get_classifier` does (two heads if distilled), or else the last layer."""
    if hasattr(model, "get_classifier"):
        classifier = model.get_classifier()
        return classifier if isinstance(classifier, tuple) else (classifier,)
    return tuple(get_weighted_layers(model).values())[-1:]


def get_head_keys(model: nn.Module) -> set[str]:
    """Return the state dict keys that belong to the head."""
    heads = _get_heads(model)
    return {
        f"{name}.{key}"
        for name, module in model.named_modules()
        if module in heads
        for key in module.state_dict()
    }


def get_weighted_layers(model: nn.Module) -> dict[str, nn.Conv2d | nn.Linear]:
    """Return the convolutional and linear layers, by the state dict key of their weight."""
    return {
        f"{name}.weight": module
        for name, module in model.named_modules()
        if isinstance(module, nn.Conv2d | nn.Linear)
    }


def get_head_layers(model: nn.Module) -> dict[str, nn.Conv2d | nn.Linear]:
    """Return the head's convolutional and linear layers, by module name."""
    head_keys, layers = get_head_keys(model), get_weighted_layers(model)
    return {key.removesuffix(".weight"): layers[key] for key in layers if key in head_keys}


def get_prunable_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the weights of all weighted layers except the head and depthwise convolutions.

    A depthwise layer has few weights, and pruning one of its kernels disconnects a channel.
    """
    head_keys = get_head_keys(model)
    return {
        name: layer.weight
        for name, layer in sorted(get_weighted_layers(model).items())
        if name not in head_keys
        and not (isinstance(layer, nn.Conv2d) and 1 < layer.groups == layer.in_channels)
    }
