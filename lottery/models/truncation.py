"""Truncating a network after a fraction of its blocks, with a new head on the last one kept.

Every remaining tensor keeps its state dict key, so the full network's weights load unchanged.
"""

from collections import OrderedDict
from typing import Any

from timm.models import EfficientNet, MobileNetV3, ResNet
from torch import nn
from torchvision.models import ResNet as TorchvisionResNet

_RESNET_TYPES = (ResNet, TorchvisionResNet)
_EXPANSIONS = {
    "InvertedResidual": ("conv_pw", "bn1"),
    "UniversalInvertedResidual": ("dw_start", "pw_exp"),
    "EdgeResidual": ("conv_exp", "bn1"),
    "ConvBnAct": ("conv", "bn1"),
}
"""By block type, the modules that expand its input to many non-linear features."""

type _Blocks = list[tuple[str, nn.Module]]


def supports_truncation(model: nn.Module) -> bool:
    """Return whether `model` is a ResNet, or one of timm's MobileNets and EfficientNets."""
    return isinstance(model, (*_RESNET_TYPES, MobileNetV3, EfficientNet))


def find_output_name(model: Any, depth_ratio: float) -> str | None:
    """Return the module that feeds the pooling after `truncate_model`, if that removes a block."""
    kept, removed = _split_blocks(model, depth_ratio)
    if not removed:
        return None
    next_name, next_block = removed[0]
    parts = _EXPANSIONS.get(type(next_block).__name__)
    return f"{next_name}.{parts[-1]}" if parts else kept[-1][0]


def truncate_model(model: Any, depth_ratio: float) -> None:
    """Truncate `model` in place.

    The output of an inverted residual block is narrow and linear, which makes poor features. The
    expansion of the first removed block is therefore kept.
    """
    kept, removed = _split_blocks(model, depth_ratio)
    if not removed:
        return
    for name, _ in reversed(removed):
        stage, _, index = name.rpartition(".")
        delattr(model.get_submodule(stage), index)
    (_, last), (next_name, next_block) = kept[-1], removed[0]
    if parts := _EXPANSIONS.get(type(next_block).__name__):
        last = nn.Sequential(OrderedDict((part, getattr(next_block, part)) for part in parts))
        stage, _, index = next_name.rpartition(".")
        model.get_submodule(stage).add_module(index, last)
    for name in ("conv_head", "norm_head", "bn2", "act2"):
        if hasattr(model, name):
            setattr(model, name, nn.Identity())
    norms = [module for module in last.modules() if hasattr(module, "num_features")]
    convolutions = [module for module in last.modules() if isinstance(module, nn.Conv2d)]
    width = norms[-1].num_features if norms else convolutions[-1].out_channels
    model.num_features = model.head_hidden_size = width
    head_name = "fc" if isinstance(model, _RESNET_TYPES) else "classifier"
    setattr(model, head_name, nn.Linear(model.num_features, model.num_classes))


def _split_blocks(model: Any, depth_ratio: float) -> tuple[_Blocks, _Blocks]:
    """Return the blocks that `depth_ratio` keeps, and those that it removes."""
    stage_names = (
        [f"layer{number}" for number in (1, 2, 3, 4)]
        if isinstance(model, _RESNET_TYPES)
        else [f"blocks.{index}" for index in range(len(model.blocks))]
    )
    blocks = [
        (f"{stage_name}.{index}", block)
        for stage_name in stage_names
        for index, block in model.get_submodule(stage_name).named_children()
    ]
    kept_count = max(1, round(depth_ratio * len(blocks)))
    return blocks[:kept_count], blocks[kept_count:]
