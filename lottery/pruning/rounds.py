"""The operations of a round before it trains: pruning, freezing and rewinding."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lottery.models.weights import MaskedTensor, Weights, select_entries
from lottery.pruning.allocations import LayerScores
from lottery.pruning.freezing import FreezingPolicy
from lottery.pruning.ranking import Values, select_top_scores
from lottery.pruning.settings import Settings

Gradients = Mapping[str, Values]
"""The flat gradient of the loss at θn for all weights of each layer, pruned ones included."""


def score_layers(
    initial: Weights, final: Weights, settings: Settings, gradients: Gradients | None = None
) -> dict[str, LayerScores]:
    """Score the weights that `final` keeps. Give `gradients` if `settings.needs_gradients`."""
    criterion, scored = settings.get_criterion(), {}
    for name, layer in final.body.items():
        gradient = gradients[name][layer.indices[layer.kept]] if gradients else None
        scores = criterion(*_get_kept_values(initial.layers[name], layer), gradient)
        scored[name] = LayerScores(layer.shape, scores)
    return scored


def prune_weights(
    initial: Weights,
    final: Weights,
    kept_count: int,
    settings: Settings,
    seed: int,
    gradients: Gradients | None = None,
) -> Weights:
    """Keep the `kept_count` highest-scoring weights of `final`, and freeze the others."""
    rng, layers = np.random.default_rng(seed), dict(final.layers)
    scored, freeze = (
        score_layers(initial, final, settings, gradients),
        settings.get_freezing_policy(),
    )
    counts = settings.get_allocation()(list(scored.values()), kept_count, rng)
    for name, count in zip(scored, counts, strict=True):
        keep_mask = select_top_scores(scored[name].scores, count, rng)
        values = _get_kept_values(initial.layers[name], layers[name])
        layers[name] = _freeze_pruned(layers[name], keep_mask, *values, freeze)
    return Weights(layers, final.others)


def prune_at_random(
    initial: Weights, final: Weights, reference: Weights, freeze: FreezingPolicy, seed: int
) -> Weights:
    """Keep random weights of `final`, as many in each layer as `reference` keeps."""
    rng, layers = np.random.default_rng(seed), dict(final.layers)
    for name, layer in final.body.items():
        initial_values, final_values = _get_kept_values(initial.layers[name], layer)
        keep_mask = select_top_scores(
            np.zeros_like(final_values), reference.layers[name].kept_count, rng
        )
        layers[name] = _freeze_pruned(layer, keep_mask, initial_values, final_values, freeze)
    return Weights(layers, final.others)


def rewind_weights(pruned: Weights, early: Weights) -> Weights:
    """Reset every value that is not frozen to its value in `early` (θj)."""
    layers = {}
    for name, layer in pruned.layers.items():
        restored = early.get_layer(name).get_values_at(*select_entries(layer.kept, layer.indices))
        layers[name] = replace(layer, values=_replace_kept(layer.values, layer.kept, restored))
    return Weights.from_layers(layers, early.others)


def reinitialize_weights(pruned: Weights, random: Weights) -> Weights:
    """Keep the masks and frozen zeros of `pruned`, and take all other values from `random`."""
    layers = {
        name: replace(layer, values=random.get_layer(name).get_values_at(layer.indices))
        for name, layer in pruned.layers.items()
    }
    return Weights.from_layers(layers, random.others)


def _get_kept_values(initial: MaskedTensor, final: MaskedTensor) -> tuple[Values, Values]:
    """Return θi and θn of the weights that `final` keeps."""
    indices, final_values = select_entries(final.kept, final.indices, final.values)
    return initial.get_values_at(indices), final_values


def _freeze_pruned(
    layer: MaskedTensor,
    keep_mask: NDArray[np.bool_],
    initial: Values,
    final: Values,
    policy: FreezingPolicy,
) -> MaskedTensor:
    values = np.where(keep_mask, final, policy(initial, final))
    return MaskedTensor.from_entries(
        layer.shape,
        layer.indices,
        _replace_kept(layer.values, layer.kept, values),
        _replace_kept(layer.kept, layer.kept, keep_mask),
    )


def _replace_kept(
    array: NDArray[Any], kept: NDArray[np.bool_], replacement: NDArray[Any]
) -> NDArray[Any]:
    """Return `array` with `replacement` where `kept` is True."""
    if len(replacement) == len(array):
        return replacement
    array = array.copy()
    array[np.flatnonzero(kept)] = replacement
    return array
