"""Fitting a linear head to fixed features by logistic regression."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

FIT_IMAGES, MIN_FIT_IMAGES_PER_CLASS = 3000, 10
"""A head is fitted to more than `FIT_IMAGES` if there are too many classes for those."""
L2_PENALTY = 10.0
"""The weight of half the squared norm of the standardized head, against the summed loss."""
_MIN_ITERATIONS, _MAX_ITERATIONS, _MAX_ROW_ITERATIONS = 12, 40, 4000
"""A head of over 100 rows gets fewer iterations: their cost grows as the square of the classes."""
_STD_FLOOR = 0.05
"""This fraction of the mean standard deviation is added to each feature's own.

A nearly constant feature would otherwise get a huge weight, which destabilizes later training.
"""


def select_fit_indices(labels: NDArray[np.int64], min_count: int = 0) -> NDArray[np.int64]:
    """Return the images that a head is fitted to, taken from each class in turn."""
    by_class = labels.argsort(kind="stable")
    ranks = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    count = max(FIT_IMAGES, MIN_FIT_IMAGES_PER_CLASS * (labels.max() + 1), min_count)
    return np.sort(by_class[ranks.argsort(kind="stable")[:count]])


def fit_linear_head(
    features: Tensor,
    labels: Tensor,
    class_count: int,
    mask: Tensor | int = 1,
    fixed_logits: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias for unstandardized `features`. All classes weigh equally.

    The weights outside `mask` are 0. `fixed_logits` are those of the first classes, and then only
    the rows of the others are fitted and returned.
    """
    row_count = class_count - (0 if fixed_logits is None else fixed_logits.shape[1])
    mean, std = features.mean(0), features.std(0)
    std = std + _STD_FLOOR * std.mean() + 1e-12
    standardized = (features - mean) / std
    weight = features.new_zeros(row_count, features.shape[1], requires_grad=True)
    bias = features.new_zeros(row_count, requires_grad=True)
    class_weights = 1 / torch.bincount(labels, minlength=class_count).clamp(min=1)
    iteration_count = max(_MIN_ITERATIONS, min(_MAX_ITERATIONS, _MAX_ROW_ITERATIONS // row_count))
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=iteration_count, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = F.linear(standardized, weight * mask, bias)
        if fixed_logits is not None:
            logits = torch.cat([fixed_logits, logits], 1)
        loss = F.cross_entropy(logits, labels, class_weights)
        loss = loss + L2_PENALTY / (2 * len(labels)) * weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    folded = weight.detach() / std
    return folded, bias.detach() - folded @ mean
