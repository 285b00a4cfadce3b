"""The classifiers of torchvision, which a spec names as `torchvision:NAME`."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torchvision import models

from lottery.models.names import TORCHVISION_PREFIX

_INCEPTION_OPTIONS = {"aux_logits": False, "transform_input": True, "init_weights": False}
_BUILDER_OPTIONS = {"googlenet": _INCEPTION_OPTIONS, "inception_v3": _INCEPTION_OPTIONS}
"""These give the networks that the pretrained weights are for, without their auxiliary heads."""


def list_torchvision_networks() -> list[str]:
    return [TORCHVISION_PREFIX + name for name in models.list_models(models)]


def get_default_weights(name: str) -> Any:
    """Return torchvision's record of the default weights of `name`, without downloading them."""
    return models.get_model_weights(name.removeprefix(TORCHVISION_PREFIX))["DEFAULT"]


def get_normalization(name: str) -> tuple[Any, Any]:
    """Return the mean and the standard deviation that the default weights of `name` expect."""
    transform = get_default_weights(name).transforms()
    return tuple(transform.mean), tuple(transform.std)


def build_torchvision_model(name: str, class_count: int) -> nn.Module:
    builder_name = name.removeprefix(TORCHVISION_PREFIX)
    options: dict[str, Any] = dict(_BUILDER_OPTIONS.get(builder_name, {}))
    side = get_default_weights(name).meta["min_size"][0]
    if builder_name.startswith("vit_"):
        options["image_size"] = side
    # These builders read values from tensors, which the meta device lacks.
    with torch.device("cpu") if builder_name.startswith(("regnet", "maxvit")) else nullcontext():
        model: Any = models.get_model(builder_name, num_classes=class_count, **options)
    model.num_classes = class_count
    if isinstance(model, models.MNASNet):  # Its own method refuses a state dict without a version.
        model._load_from_state_dict = partial(nn.Module._load_from_state_dict, model)
    if builder_name.startswith(("vit_", "maxvit")):
        model.pretrained_cfg = {"fixed_input_size": True, "input_size": (3, side, side)}
    module: nn.Module = model
    return module


def download_torchvision_weights(name: str) -> dict[str, Tensor]:
    """Return the default weights of `name`, from torch's hub cache if they are there."""
    builder_name, weights = name.removeprefix(TORCHVISION_PREFIX), get_default_weights(name)
    state_dict = models.get_model(builder_name, weights=weights, progress=False).state_dict()
    return {key: value for key, value in state_dict.items() if not key.startswith("AuxLogits.")}


def find_timm_copy(name: str) -> str | None:
    """Return timm's name for the same ResNet checkpoint, unless torch's hub cache has it.

    That copy is a safetensors file, and shares the Hugging Face cache with timm's networks.
    """
    url = get_default_weights(name).url
    if Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2]).exists():
        return None
    tagged_names = timm.list_pretrained("*resne*.tv*")
    return next(
        (n for n in tagged_names if getattr(timm.get_pretrained_cfg(n), "url", "") == url), None
    )
