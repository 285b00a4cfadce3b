"""Steps 2 and 3 for whole channels: scoring them, and choosing those that each group keeps."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from lottery.models.weights import MaskedTensor, Weights
from lottery.pruning.allocations import LayerScores, allocate_by_global_threshold
from lottery.pruning.channel_groups import CHANNEL_MULTIPLE, ChannelGroup, ChannelSelection
from lottery.pruning.ranking import Values, select_top_scores
from lottery.pruning.rounds import Gradients, score_layers
from lottery.pruning.settings import Settings

ChannelValues = Mapping[ChannelGroup, Values]
"""One value for each channel of each group."""


def score_channels(
    initial: Weights,
    final: Weights,
    effects: ChannelValues,
    settings: Settings,
    gradients: Gradients | None = None,
) -> ChannelValues:
    """Return the mean of the criterion over the weights that produce each channel.

    A batch norm makes the scale of those weights arbitrary. They are therefore scaled so that
    their mean magnitude is the channel's effect on the logits.
    """
    scores = {}
    for group, effect in effects.items():
        means = []
        for key in (f"{name}.weight" for name in group.producers):
            layer = final.layers[key]
            average = partial(_average_by_channel, layer)
            factors = effect / average(abs(layer.values[layer.kept])).clip(min=1e-12)
            before, after = (
                Weights({key: _scale_channels(weights.layers[key], factors)}, {})
                for weights in (initial, final)
            )
            # The gradient with respect to a scaled weight has the inverse scale.
            divisors = factors.clip(min=1e-12)[:, None]
            scaled = gradients and {
                key: (gradients[key].reshape(len(factors), -1) / divisors).ravel()
            }
            means.append(average(score_layers(before, after, settings, scaled)[key].scores))
        scores[group] = np.mean(means, axis=0, dtype=np.float32)
    return scores


def compute_channel_costs(
    weights: Weights,
    groups: Sequence[ChannelGroup],
    uses: Mapping[str, int],
    *,
    includes_memory: bool = False,
) -> dict[ChannelGroup, float]:
    """Return the fraction of the weights plus that of the multiply-adds that a channel costs.

    `uses` has the multiply-adds of one weight of each layer. `includes_memory` adds the fraction of
    the squared sizes of the feature maps, which is dominated by those that set the peak.
    """
    layers = {key: weights.get_layer(key) for key in uses}
    measures = [
        {key: layer.kept_count for key, layer in layers.items()},
        {key: layer.kept_count * uses[key] for key, layer in layers.items()},
    ]
    squared_sizes = {key: (layer.shape[0] * uses[key]) ** 2 for key, layer in layers.items()}

    def compute_fraction(measure: Mapping[str, int], names: Sequence[str]) -> float:
        return sum(measure.get(f"{name}.weight", 0) for name in names) / sum(measure.values())

    costs = {}
    for group in groups:
        outputs = (*group.producers, *group.followers)
        cost = sum(compute_fraction(measure, (*outputs, *group.consumers)) for measure in measures)
        cost += 2 * includes_memory * compute_fraction(squared_sizes, outputs)
        costs[group] = cost / group.count_channels(weights)
    return costs


def select_top_channels(
    weights: Weights,
    scores: ChannelValues,
    costs: Mapping[ChannelGroup, float],
    kept_count: int,
    settings: Settings,
    seed: int,
) -> ChannelSelection:
    """Return the most channels that leave at most `kept_count` weights, or else the fewest.

    To the allocation, each group is a layer and each channel is a weight. A score is divided by
    the root of its cost, as the loss grows with the square of a channel's effect.
    """
    # LAMP would discard the scale of each group's scores, and so remove nearly all of a shortcut.
    is_lamp = settings.allocation == "lamp"
    allocate = allocate_by_global_threshold if is_lamp else settings.get_allocation()
    groups = list(scores)
    layers = [
        LayerScores(
            weights.layers[f"{group.producers[0]}.weight"].shape, values / costs[group] ** 0.5
        )
        for group, values in scores.items()
    ]
    kept_counts = {key: layer.kept_count for key, layer in weights.body.items()}

    def allocate_channels(total: int) -> list[int]:
        counts = allocate(layers, total, np.random.default_rng(seed))
        return [_round_count(n, len(layer.scores)) for n, layer in zip(counts, layers, strict=True)]

    def count_kept_weights(total: int) -> int:
        remaining: dict[str, float] = dict(kept_counts)
        for group, count in zip(groups, allocate_channels(total), strict=True):
            for key in (f"{name}.weight" for name in (*group.producers, *group.consumers)):
                if key in remaining:
                    remaining[key] *= count / len(scores[group])
        return round(sum(remaining.values()))

    totals = range(len(groups), sum(map(len, scores.values())) + 1)
    total = totals[max(0, bisect_right(totals, kept_count, key=count_kept_weights) - 1)]
    return _select_by_count(scores, allocate_channels(total), seed)


def select_random_channels(
    weights: Weights, reference: Weights, groups: Sequence[ChannelGroup], seed: int
) -> ChannelSelection:
    """Return random channels of `weights`, as many in each group as `reference` has."""
    scores = {group: np.zeros(group.count_channels(weights), np.float32) for group in groups}
    return _select_by_count(scores, [group.count_channels(reference) for group in groups], seed)


def _select_by_count(scores: ChannelValues, counts: Sequence[int], seed: int) -> ChannelSelection:
    rng = np.random.default_rng(seed)
    return {
        group: np.flatnonzero(select_top_scores(values, count, rng)).tolist()
        for (group, values), count in zip(scores.items(), counts, strict=True)
    }


def _round_count(count: int, max_count: int) -> int:
    multiples = max(1, (count + CHANNEL_MULTIPLE // 2) // CHANNEL_MULTIPLE)
    return max_count if count == max_count else min(max_count, CHANNEL_MULTIPLE * multiples)


def _get_output_channels(layer: MaskedTensor) -> np.ndarray:
    return layer.indices // (layer.size // layer.shape[0])


def _average_by_channel(layer: MaskedTensor, values: Values) -> Values:
    """Return the sum over each output channel of `values`, one for each kept weight, per weight."""
    sums = np.bincount(_get_output_channels(layer)[layer.kept], values, layer.shape[0])
    return (sums * layer.shape[0] / layer.size).astype(np.float32)


def _scale_channels(layer: MaskedTensor, factors: Values) -> MaskedTensor:
    return replace(layer, values=layer.values * factors[_get_output_channels(layer)])
