"""Accuracy scores, with their standard errors and confidence intervals."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import sqrt
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_IMAGES_FOR_MISS = 10
"""Among many classes, even a good network gets every image of some smaller class wrong."""
MAX_CLASSES_FOR_ANY_MISS = 10
"""Among this many classes or fewer, zero recall counts as a miss in a class of any size."""


@dataclass(frozen=True)
class Score:
    correct_counts: list[int]
    """The number of correct predictions in each class. Classes without images are omitted."""
    image_counts: list[int]
    """The number of images in each of the same classes."""
    confusion: list[tuple[int, int, int]] = field(default_factory=list, compare=False)
    """The non-zero cells of the confusion matrix: true class, predicted class and image count."""

    @classmethod
    def from_predictions(cls, predicted: NDArray[np.int64], labels: NDArray[np.int64]) -> Self:
        image_counts = np.bincount(labels)
        correct_counts = np.bincount(labels[predicted == labels], minlength=len(image_counts))
        pair_counts = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
        confusion = [(*pair, count) for pair, count in sorted(pair_counts.items())]
        has_images = image_counts > 0
        return cls(
            correct_counts[has_images].tolist(), image_counts[has_images].tolist(), confusion
        )

    @classmethod
    def from_logits(cls, logits: ArrayLike, labels: NDArray[np.int64]) -> Self:
        return cls.from_predictions(np.asarray(logits).argmax(1), labels)

    @staticmethod
    def build_confusion_matrix(
        confusion: Iterable[tuple[int, int, int]], class_count: int
    ) -> NDArray[np.int64]:
        """Expand `confusion` to one row per true class and one column per predicted class."""
        matrix = np.zeros((class_count, class_count), np.int64)
        for true_class, predicted_class, image_count in confusion:
            matrix[true_class, predicted_class] = image_count
        return matrix

    @property
    def accuracy(self) -> float:
        return sum(self.correct_counts) / sum(self.image_counts)

    @property
    def accuracy_error(self) -> float:
        return sqrt(self.accuracy * (1 - self.accuracy) / sum(self.image_counts))

    @property
    def recalls(self) -> NDArray[np.float64]:
        return np.divide(self.correct_counts, self.image_counts)

    @property
    def balanced_accuracy(self) -> float:
        # Rounded, so that equal recalls in another order tie exactly.
        return round(float(self.recalls.mean()), 12)

    @property
    def balanced_accuracy_error(self) -> float:
        recalls = self.recalls
        return sqrt((recalls * (1 - recalls) / self.image_counts).sum()) / len(recalls)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval of the accuracy, which has a non-zero width at 0% and 100%."""
        return _compute_wilson_intervals([sum(self.correct_counts)], [sum(self.image_counts)])[0]

    @property
    def class_intervals(self) -> list[tuple[float, float]]:
        """Wilson's 95% interval of each of the `recalls`."""
        return _compute_wilson_intervals(self.correct_counts, self.image_counts)

    @property
    def is_at_chance(self) -> bool:
        """Whether the interval of the balanced accuracy reaches down to that of guessing.

        A search scores many networks, so some exceed the 95% bound by luck. A score that is at most
        halfway from chance to 1 must therefore exceed the 99.9% bound, and none may owe its whole
        margin to a single image.
        """
        chance = 1 / len(self.image_counts)
        image_weights = np.minimum(self.correct_counts, 1) * chance / np.array(self.image_counts)
        if self.balanced_accuracy - image_weights.max() <= chance + 1e-9:
            return True
        confidence = 0.95 if self.balanced_accuracy > (1 + chance) / 2 + 1e-9 else 0.999
        return self.compute_balanced_interval(confidence)[0] <= chance

    @property
    def misses_class(self) -> bool:
        """Whether some class has zero recall, other than a small class among many."""
        has_few_classes = len(self.image_counts) <= MAX_CLASSES_FOR_ANY_MISS
        return any(
            not correct_count and (has_few_classes or image_count >= MIN_IMAGES_FOR_MISS)
            for correct_count, image_count in zip(
                self.correct_counts, self.image_counts, strict=True
            )
        )

    def compute_balanced_interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """Return Jeffreys' interval of the balanced accuracy, at its effective sample size.

        Small classes weigh as much as large ones: 300 images and 1 image are worth only 4.
        """
        from scipy.special import betaincinv  # It imports three times as fast as `scipy.stats`.

        score, variance = self.balanced_accuracy, self.balanced_accuracy_error**2
        sample_size = len(self.image_counts) ** 2 / sum(1 / count for count in self.image_counts)
        if variance:
            sample_size = min(sample_size, score * (1 - score) / variance)
        successes = score * sample_size
        tails = (1 - confidence) / 2, (1 + confidence) / 2
        low, high = betaincinv(successes + 0.5, sample_size - successes + 0.5, tails)
        return min(float(low), score), max(float(high), score)


def _compute_wilson_intervals(successes: ArrayLike, trials: ArrayLike) -> list[tuple[float, float]]:
    """The formula replaces `scipy.stats`, whose import would double the time of `evaluate`."""
    counts, totals, z = np.asarray(successes), np.asarray(trials), NormalDist().inv_cdf(0.975)
    centre = (counts + z**2 / 2) / (totals + z**2)
    radius = z * np.sqrt(counts * (1 - counts / totals) + z**2 / 4) / (totals + z**2)
    low, high = np.where(counts, centre - radius, 0), np.where(counts < totals, centre + radius, 1)
    return list(zip(low.tolist(), high.tolist(), strict=True))


def get_accuracy_fields(val: Score, test: Score) -> dict[str, Any]:
    """Return the fields of a card's `Figures` that derive from the two scores."""
    return {
        "val_accuracy": val.accuracy,
        "val_balanced_accuracy": val.balanced_accuracy,
        "val_accuracy_error": val.accuracy_error,
        "val_balanced_accuracy_error": val.balanced_accuracy_error,
        "val_least_recall": float(val.recalls.min()),
        "val_images": sum(val.image_counts),
        "val_at_chance": val.is_at_chance,
        "val_misses_class": val.misses_class,
        **get_test_fields(test),
    }


def get_test_fields(test: Score) -> dict[str, Any]:
    """Return the fields of a card's `Figures` that derive from the test score."""
    return {
        "test_accuracy": test.accuracy,
        "test_balanced_accuracy": test.balanced_accuracy,
        "test_interval": test.interval,
        "test_balanced_interval": test.compute_balanced_interval(),
        "test_images": sum(test.image_counts),
        "test_min_class_images": min(test.image_counts),
    }
