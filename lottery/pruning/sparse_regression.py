"""Least squares with a limit on the number of free weights, solved by ADMM."""

from collections.abc import Callable

import torch
from torch import Tensor

_ITERATIONS, _PRUNING_ITERATIONS = 24, 16
"""The mask shrinks on a cubic schedule during the first iterations, and is fixed in the rest."""
_RIDGE, _RIDGE_PER_FEATURE = 0.01, 0.1
"""The pull toward the original weights. It grows with the ratio of features to samples."""

SelectMask = Callable[[Tensor, Tensor, float], Tensor]
"""Maps standardized weights, their scale and the fraction of pruning still to do to a mask."""


def solve_sparse_regression(
    inputs: Tensor, targets: Tensor, weight: Tensor, frozen: Tensor, select_mask: SelectMask
) -> tuple[Tensor, Tensor]:
    """Return a weight matrix near `weight` that maps `inputs` to `targets`, and its mask.

    `inputs` and `targets` have a row for each sample. A weight outside the mask equals `frozen`.
    """
    input_scale, target_scale = _compute_scale(inputs), _compute_scale(targets)
    inputs, targets = inputs / input_scale, targets / target_scale
    scale = input_scale / target_scale[:, None]
    sample_count, feature_count = inputs.shape
    ridge = _RIDGE + _RIDGE_PER_FEATURE * feature_count / sample_count
    gram = inputs.T @ inputs / sample_count
    gram.diagonal().add_(ridge + 1)  # The 1 is ADMM's penalty parameter.
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    estimate, dual = weight * scale, torch.zeros_like(weight)
    correlation = targets.T @ inputs / sample_count + ridge * estimate
    for iteration in range(1, _ITERATIONS + 1):
        if iteration <= _PRUNING_ITERATIONS:
            mask = select_mask(estimate + dual, scale, (1 - iteration / _PRUNING_ITERATIONS) ** 3)
        projected = torch.where(mask, estimate + dual, frozen * scale)
        dual += estimate - projected
        estimate = (correlation + projected - dual) @ inverse
    return torch.where(mask, (estimate + dual) / scale, frozen), mask


def _compute_scale(samples: Tensor) -> Tensor:
    """Return each column's root mean square, with a floor for the columns that are constant."""
    scale = samples.square().mean(0).sqrt()
    return scale + 1e-3 * scale.mean() + 1e-8
