"""Step 3: how many weights each layer keeps, out of a total.

Every allocation gives a layer at least one weight, and at most its current kept count.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from lottery.pruning.ranking import Values, select_top_scores


@dataclass(frozen=True)
class LayerScores:
    shape: tuple[int, ...]
    scores: Values


Allocation = Callable[[Sequence[LayerScores], int, Generator], list[int]]


def allocate_uniformly(layers: Sequence[LayerScores], total: int, rng: Generator) -> list[int]:
    return apportion_total([len(layer.scores) for layer in layers], layers, total)


def allocate_by_erk(layers: Sequence[LayerScores], total: int, rng: Generator) -> list[int]:
    # A density of sum(shape) / prod(shape) is a count of sum(shape).
    return apportion_total([sum(layer.shape) for layer in layers], layers, total)


def allocate_by_global_threshold(
    layers: Sequence[LayerScores], total: int, rng: Generator
) -> list[int]:
    all_scores = np.concatenate([layer.scores for layer in layers])
    boundaries = np.cumsum([len(layer.scores) for layer in layers[:-1]], dtype=int)
    for scores in np.split(all_scores, boundaries):
        scores[scores.argmax()] = np.inf
    return [
        int(np.count_nonzero(part))
        for part in np.split(select_top_scores(all_scores, total, rng), boundaries)
    ]


def allocate_by_lamp(layers: Sequence[LayerScores], total: int, rng: Generator) -> list[int]:
    rescored = [LayerScores(layer.shape, compute_lamp_scores(layer.scores)) for layer in layers]
    return allocate_by_global_threshold(rescored, total, rng)


def compute_lamp_scores(scores: Values) -> Values:
    """Divide each squared score by the sum of those at or above it, in descending order."""
    ranked = np.sort(scores)[::-1]
    squares = np.subtract(ranked, min(ranked[-1], 0), dtype=np.float64) ** 2
    if squares[0]:
        squares /= squares.cumsum()
    return squares.astype(np.float32)


def apportion_total(
    proportions: Sequence[int], layers: Sequence[LayerScores], total: int
) -> list[int]:
    """Divide `total` by `proportions` within each layer's bounds, by largest remainder."""
    max_counts = np.array([len(layer.scores) for layer in layers])
    low, high = 0.0, float(max_counts.max())
    for _ in range(100):
        scale = (low + high) / 2
        quotas = np.clip(np.multiply(proportions, scale), 1, max_counts)
        low, high = (scale, high) if quotas.sum() < total else (low, scale)
    counts = quotas.astype(int)
    counts[np.argsort(counts - quotas, kind="stable")[: total - counts.sum()]] += 1
    return [int(count) for count in counts]


ALLOCATIONS: dict[str, Allocation] = {
    "layer": allocate_uniformly,
    "global": allocate_by_global_threshold,
    "erk": allocate_by_erk,
    "lamp": allocate_by_lamp,
}
"""The keys are the values of `Settings.allocation`, which specs and tickets store."""
