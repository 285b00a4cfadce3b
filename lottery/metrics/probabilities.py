"""Probabilities from logits, and the temperature that calibrates them."""

import math

import numpy as np
from numpy.typing import NDArray

MAX_TEMPERATURE = 20.0
"""The temperature is between this and its reciprocal."""

type Logits = NDArray[np.float32]
"""A matrix of images × classes."""


def compute_top_probabilities(logits: Logits, temperature: float = 1) -> NDArray[np.float64]:
    """Return the softmax probability of each image's predicted class."""
    margins = (logits - logits.max(1, keepdims=True)).astype(np.float64)
    probabilities: NDArray[np.float64] = 1 / np.exp(margins / temperature).sum(1)
    return probabilities


def fit_temperature(logits: Logits, labels: NDArray[np.int64]) -> float:
    """Return the divisor of `logits` at which the mean top probability equals the accuracy.

    Unlike the likelihood, that has a finite optimum if no image is misclassified, and a few wrong
    labels do not dominate it. The accuracy is Jeffreys' estimate, which is never 1.
    """
    accuracy = (np.count_nonzero(logits.argmax(1) == labels) + 0.5) / (len(labels) + 1)
    low, high = 1 / MAX_TEMPERATURE, MAX_TEMPERATURE
    margins = logits - logits.max(1, keepdims=True)  # With many classes, float64 takes seconds.
    while high / low > 1.001:
        middle = math.sqrt(low * high)
        if (1 / np.exp(margins / middle).sum(1, dtype=np.float64)).mean() > accuracy:
            low = middle
        else:
            high = middle
    return float(f"{high:.3g}")


def rank_errors(logits: Logits, labels: NDArray[np.int64]) -> NDArray[np.intp]:
    """Return the indices of the misclassified images, the most confident first."""
    indices = np.flatnonzero(logits.argmax(1) != labels)
    return indices[np.argsort(-compute_top_probabilities(logits[indices]), kind="stable")]
