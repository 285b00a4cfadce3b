"""Execution of a module in PyTorch."""

from collections.abc import Sequence

import torch
from torch import nn

from lottery.inference.forward import Batch, FeatureForward, Forward
from lottery.models.pooled_inputs import FeatureNetwork


def create_forward(model: nn.Module) -> Forward:
    """Wrap `model` as a function on arrays, and convert it to channels-last in place."""
    model.to(memory_format=torch.channels_last)

    def forward(images: Batch) -> Batch:
        with torch.inference_mode():
            logits: Batch = model(torch.from_numpy(images)).numpy()
        return logits

    return forward


def create_feature_forward(model: nn.Module, layers: Sequence[str]) -> FeatureForward:
    """As `create_forward`, for the logits and the pooled inputs of `layers`."""
    network = FeatureNetwork(model, layers)
    network.to(memory_format=torch.channels_last)

    def forward(images: Batch) -> tuple[Batch, Batch]:
        with torch.inference_mode():
            logits, features = network(torch.from_numpy(images))
        return logits.numpy(), features.numpy()

    return forward
