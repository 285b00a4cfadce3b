"""Rescaling a screened network before its fine-tuning. Its predicted classes do not change."""

import statistics
from dataclasses import replace
from typing import cast

from torch import nn

from lottery.models.architecture import Architecture
from lottery.models.weights import Weights
from lottery.training.norm_folding import find_normalized_convolutions
from lottery.training.recipe import Recipe

HEAD_FACTOR = 0.25
"""A head that is fitted without augmentation is overconfident, which damages the features."""
MIN_WEIGHT_RMS = 0.3
"""AdamW's step does not depend on a weight's size, and the default rates suit this size.

Batch statistics would compensate for steps that are too large, but stored statistics do not.
"""
_MEASURED_LAYER_COUNT = 12
"""The scale is measured on the first layers, so that it is nearly the same at every depth."""


def rescale_for_fine_tuning(architecture: Architecture, fitted: Weights, recipe: Recipe) -> Weights:
    """Return `fitted` with a smaller head, and with larger convolutions if `recipe` needs them."""
    factors = {
        f"{architecture.linear_head_name}.{part}": HEAD_FACTOR for part in ("weight", "bias")
    }
    model, others = architecture.shape_model, dict(fitted.others)
    norm_names = find_normalized_convolutions(model)
    if norm_names and recipe.freeze_norm and recipe.optimizer == "adamw":
        measured = list(norm_names)[:_MEASURED_LAYER_COUNT]
        rms = statistics.median(_compute_rms(fitted, f"{name}.weight") for name in measured)
        if 0 < rms < MIN_WEIGHT_RMS:
            factor = MIN_WEIGHT_RMS / rms
            for conv_name, norm_name in norm_names.items():
                factors |= {f"{conv_name}.weight": factor, f"{norm_name}.running_mean": factor}
                key, norm = f"{norm_name}.running_var", model.get_submodule(norm_name)
                eps = cast(nn.BatchNorm2d, norm).eps
                others[key] = others[key] * factor**2 + eps * (factor**2 - 1)
    layers = dict(fitted.layers)
    for key, factor in factors.items():
        if key in layers:
            layers[key] = replace(layers[key], values=layers[key].values * factor)
        else:
            others[key] = others[key] * factor
    return Weights(layers, others)


def _compute_rms(weights: Weights, key: str) -> float:
    """Return the root mean square of a layer's stored weights, which exclude frozen zeros."""
    return float((weights.get_layer(key).values ** 2).mean() ** 0.5)
