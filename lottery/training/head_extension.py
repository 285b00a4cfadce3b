"""Converting a ticket's head to other classes, keeping the rows of those that it knows."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lottery.models.weights import MaskedTensor, Weights
from lottery.pruning.head import select_largest
from lottery.training.head_fitting import fit_linear_head

type SourceRows = Sequence[int | None]
"""For each class, its row in the ticket's head, or None if the class is new."""


def select_head_rows(weights: Weights, head_keys: Collection[str], rows: SourceRows) -> Weights:
    """Return `weights` with a head of `rows`. A new class gets the mean of the known rows.

    In a pruned head, it keeps as many weights as a known class, the largest of that mean.
    """
    known = torch.tensor([row for row in rows if row is not None])
    indices = torch.tensor([-1 if row is None else row for row in rows])
    tensors, masks = {}, {}
    for key in head_keys:
        old = weights.tensors[key]
        tensors[key] = torch.cat([old, old[known].mean(0, keepdim=True)])[indices]
        if key in weights.layers:
            old_mask = weights.masks[key]
            new_mask = select_largest(old[known].mean(0, keepdim=True).abs(), _count_row(old_mask))
            masks[key] = torch.cat([old_mask, new_mask])[indices]
    return _replace_head(weights, tensors, masks)


def fit_new_rows(
    weights: Weights, head_name: str, rows: SourceRows, features: Tensor, labels: Tensor
) -> Weights:
    """Fit the new classes' rows of a linear head to `features`, against the other rows' logits.

    In a pruned head, each fit keeps half of the weights, down to the count of a known row.
    """
    weight_key, bias_key = f"{head_name}.weight", f"{head_name}.bias"
    weight, bias = (weights.tensors[key].clone() for key in (weight_key, bias_key))
    mask = weights.get_layer(weight_key).mask.clone()
    is_new = torch.tensor([row is None for row in rows])
    fixed_logits = F.linear(features, weight[~is_new], bias[~is_new])
    labels = is_new.argsort(stable=True).argsort()[labels]  # The known classes come first.
    final_count, new_mask = _count_row(mask), torch.ones_like(mask[is_new])
    while True:
        new_weight, new_bias = fit_linear_head(features, labels, len(rows), new_mask, fixed_logits)
        if (count := _count_row(new_mask)) == final_count:
            break
        new_mask = select_largest(new_weight.abs() * features.std(0), max(count // 2, final_count))
    weight[is_new], bias[is_new], mask[is_new] = new_weight, new_bias, new_mask
    masks = {weight_key: mask} if weight_key in weights.layers else {}
    return _replace_head(weights, {weight_key: weight, bias_key: bias}, masks)


def _count_row(mask: Tensor) -> int:
    return int(mask.flatten(1).sum(1).max())


def _replace_head(
    weights: Weights, tensors: dict[str, Tensor], masks: dict[str, Tensor]
) -> Weights:
    layers = {
        key: replace(MaskedTensor.from_tensor(tensors[key] * mask, mask), is_head=True)
        for key, mask in masks.items()
    }
    return Weights.from_layers(weights.layers | layers, weights.others | tensors)
