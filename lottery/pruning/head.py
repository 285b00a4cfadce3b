"""Pruning the head, which would otherwise hold most of the weights of a sparse network."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from lottery.models.weights import MaskedTensor, Weights

MIN_WEIGHTS_PER_CLASS = 16
FITTED_HEAD_FACTOR = 4
"""A fitted head keeps this many average layers, as short stages barely adapt features to it."""


def compute_head_counts(
    head_widths: Mapping[str, int], class_count: int, kept_count: int, layer_count: int
) -> dict[str, int]:
    """Return the weights to keep per class, for each head that is larger than the average layer."""
    count = max(kept_count // (layer_count * class_count), MIN_WEIGHTS_PER_CLASS)
    return {key: count for key, width in head_widths.items() if count < width}


def select_largest(scores: Tensor, count: int) -> Tensor:
    """Return the mask of the `count` highest `scores` in each row. The first ones win ties."""
    order = scores.flatten(1).argsort(dim=1, descending=True, stable=True)
    return (order.argsort(1) < count).view(scores.shape)


def prune_head(weights: Weights, counts: Mapping[str, int]) -> Weights:
    """Keep the `counts` largest weights of each class, and freeze the others at 0."""
    layers = dict(weights.layers)
    for name, count in counts.items():
        head = weights.get_layer(name)
        mask = select_largest(torch.where(head.mask, head.tensor.abs(), -1), count)
        layers[name] = replace(
            MaskedTensor.from_tensor(torch.where(mask, head.tensor, 0), mask), is_head=True
        )
    return Weights.from_layers(layers, weights.others)
