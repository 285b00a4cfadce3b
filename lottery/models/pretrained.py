"""Dense pretrained weights, from timm, torchvision or a safetensors file."""

from pathlib import Path
from typing import Any

import safetensors.torch
import timm
from huggingface_hub import try_to_load_from_cache
from torch import Tensor

from lottery.errors import InputError
from lottery.models.architecture import Architecture
from lottery.models.layers import get_head_keys
from lottery.models.torchvision_networks import (
    download_torchvision_weights,
    find_timm_copy,
    get_default_weights,
)
from lottery.models.weights import Weights

# The default recipe is tuned for these ResNet-18 weights, which are not timm's default tag.
_TAGGED_NAMES = {"resnet18": "resnet18.tv_in1k"}


def load_dense_weights(architecture: Architecture, source: str | Path) -> Weights:
    """Return all weights but the head's. `source` is "imagenet" or a safetensors state dict."""
    model = architecture.build_model(2)
    head_keys = get_head_keys(model)
    state_dict = (
        download_pretrained_weights(architecture)
        if source == "imagenet"
        else safetensors.torch.load_file(source)
    )
    tensors = {}
    for key, expected in model.state_dict().items():
        if key in head_keys:
            continue
        value = state_dict.get(key, expected if key.endswith("num_batches_tracked") else None)
        if value is None or value.shape != expected.shape or not value.isfinite().all():
            raise InputError(
                f"model.weights: {source} has no finite {key} of shape {list(expected.shape)}, "
                f"which {architecture.name} requires. Set model.name and model.stem to match the "
                "weights."
            )
        tensors[key] = value.to(expected.dtype)
    # A deeper network of the same family has every tensor of a shallower one.
    if unexpected_keys := state_dict.keys() - tensors.keys() - head_keys:
        raise InputError(
            f"model.weights: {source} has {min(unexpected_keys)}, which {architecture.name} lacks. "
            "Set model.name to match the weights."
        )
    return Weights({}, tensors)


def has_torchvision_weights(architecture: Architecture) -> bool:
    """Return whether the ImageNet weights of `architecture` were trained by torchvision."""
    if architecture.is_torchvision:
        return True
    config: Any = timm.get_pretrained_cfg(get_tagged_name(architecture))
    return str(config.tag).startswith("tv")


def get_weights_origin(architecture: Architecture) -> tuple[str, str | None]:
    """Return the tagged name and the license of the ImageNet weights of `architecture`."""
    if architecture.is_torchvision:
        weights = get_default_weights(architecture.name)
        return f"{architecture.name}.{weights.name}", weights.meta.get("license", "bsd-3-clause")
    name = get_tagged_name(architecture)
    config: Any = timm.get_pretrained_cfg(name)
    return f"{name.partition('.')[0]}.{config.tag}", config.license


def get_tagged_name(architecture: Architecture) -> str:
    """Return the name under which timm provides the ImageNet weights of `architecture`."""
    return _TAGGED_NAMES.get(architecture.name, architecture.name)


def download_pretrained_weights(architecture: Architecture) -> dict[str, Tensor]:
    """Return the ImageNet state dict, from a cache if it is there."""
    name, is_torchvision = get_tagged_name(architecture), architecture.is_torchvision
    if architecture.stem == "3x3":
        raise InputError('model.stem: "3x3" has no ImageNet weights. Set model.weights = "none".')
    if not (is_torchvision or timm.models.is_model_pretrained(name.partition(".")[0])):
        raise InputError(f'model.weights: {name} has no ImageNet weights. Use "none", or a file.')
    try:
        if not (timm_name := find_timm_copy(name) if is_torchvision else name):
            return download_torchvision_weights(name)
        # Given a cached file, timm does not ask the hub for a newer one.
        config: Any = timm.get_pretrained_cfg(timm_name)
        file = config.hf_hub_id and try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
        overlay = {"file": file} if isinstance(file, str) else None
        return timm.create_model(timm_name, True, pretrained_cfg_overlay=overlay).state_dict()
    except Exception as error:  # timm, the hub and its HTTP client each raise their own types.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"model.weights: the ImageNet weights of {name} cannot be downloaded ({cause}). "
            "Run `lottery download` while online, or set model.weights to a .safetensors file, "
            'or to "none" to train from random weights.'
        ) from error
