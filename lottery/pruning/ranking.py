"""Selecting an exact number of the highest scores."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Values = NDArray[np.float32]
"""A flat array with one entry for each weight that is still kept."""


def select_top_scores(scores: Values, count: int, rng: Generator) -> NDArray[np.bool_]:
    """Return a mask of the `count` highest `scores`, with ties broken at random."""
    rank = len(scores) - count
    threshold = np.partition(scores, rank)[rank]
    mask: NDArray[np.bool_] = scores > threshold
    tied_indices = np.flatnonzero(scores == threshold)
    mask[rng.choice(tied_indices, count - np.count_nonzero(mask), replace=False)] = True
    return mask
