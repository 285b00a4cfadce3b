"""Rounding of weights such that their errors cancel on the calibration images.

Global pooling averages out the noise of single pixels, but not the error in a map's mean, which
differs from image to image. Channel means are correlated, so one weight can offset another's error.
"""

import numpy as np

from lottery.layer_graph.layers import FloatArray, IntArray, Terms

MAX_WEIGHT = 127
_SWEEP_COUNT = 2
_DAMPING = 0.15
"""The penalty on each weight's own error, relative to the variance of its source channel."""


def round_weights(terms: Terms, weights: FloatArray, image_means: FloatArray) -> IntArray:
    """Round each of `weights` up or down, to minimize the variance of each output's mean error.

    `image_means` has a row for each source channel, and a column for each image.
    """
    features = image_means - image_means.mean(1, keepdims=True)
    variances = (features**2).sum(1)
    rounded = weights.round()
    # Without these bounds, a nearly constant channel would get a weight far from its own.
    lowest, highest = np.floor(weights).clip(-MAX_WEIGHT), np.ceil(weights).clip(max=MAX_WEIGHT)
    counts = np.bincount(terms.out)
    starts = counts.cumsum() - counts
    errors = np.zeros((len(counts), len(features)))
    np.add.at(errors, (terms.out, terms.channel), rounded - weights)
    residuals = errors @ features
    for rank in [*range(counts.max())] * _SWEEP_COUNT:
        outputs = np.flatnonzero(counts > rank)
        indices = starts[outputs] + rank
        channels, current = terms.channel[indices], rounded[indices]
        slopes = np.einsum("ij,ij->i", residuals[outputs], features[channels])
        slopes /= variances[channels] + 1e-9
        optimum = current - (slopes + _DAMPING * (current - weights[indices])) / (1 + _DAMPING)
        rounded[indices] = optimum.round().clip(lowest[indices], highest[indices])
        changed = np.flatnonzero(changes := rounded[indices] - current)
        residuals[outputs[changed]] += changes[changed, None] * features[channels[changed]]
    return rounded.astype(np.intp)
