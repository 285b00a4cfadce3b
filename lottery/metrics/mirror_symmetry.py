"""Deciding from predictions whether mirroring an image preserves its label."""

import numpy as np

from lottery.metrics.scores import Score

_SIGNIFICANCE = 2.0
"""In standard errors."""


def is_mirror_symmetric(score: Score, mirrored_score: Score) -> bool:
    """Return whether a classifier that was fitted without mirroring also knows mirrored images.

    Mirroring directional data makes it unlearnable, whereas omitting it costs little. The result
    is therefore False unless the mirrored images score above chance and no class loses most of its
    recall.
    """
    counts, correct = np.array(score.image_counts), np.array(score.correct_counts)
    chance = 1 / len(counts)
    chance_error = np.sqrt(chance * (1 - chance) * (1 / counts).sum()) / len(counts)
    is_above_chance = mirrored_score.recalls.mean() > chance + _SIGNIFICANCE * chance_error
    lost = correct - mirrored_score.correct_counts
    is_directional = (lost > correct / 2) & (lost > _SIGNIFICANCE * np.sqrt(abs(lost)))
    return bool(is_above_chance and not is_directional.any())
