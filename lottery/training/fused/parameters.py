"""The parameters of all convolutions in a few flat arrays, so that a step has few operations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lottery.training.fused.kernels import Floats, Indices, split_correlations


@dataclass(frozen=True)
class LayerParameters:
    """One convolution's part of `FlatParameters`. The kernels document these arrays."""

    indices: NDArray[np.intp]
    starts: Indices
    values: Floats
    correlations: Floats
    scales: Floats
    biases: Floats


class FlatParameters:
    """Replaces the tensors of each convolution and its batch norm with views of its arrays.

    A convolution's `indices` are those of the weights that it stores, and make its weight flat.
    With None, it stores all of them in their usual shape. The caller must then load the values.
    """

    def __init__(
        self,
        modules: Sequence[tuple[nn.Conv2d, nn.BatchNorm2d | None]],
        indices: Sequence[NDArray[np.intp] | None],
    ) -> None:
        shapes = [(c.out_channels, c.in_channels // c.groups, *c.kernel_size) for c, _ in modules]
        stored = [
            np.arange(np.prod(shape)) if each is None else each
            for shape, each in zip(shapes, indices, strict=True)
        ]
        self._weight_counts, self._channel_counts = list(map(len, stored)), [s[0] for s in shapes]
        self._values, self._correlations = np.zeros((2, sum(self._weight_counts)), np.float32)
        self._channels = np.zeros((7, sum(self._channel_counts)), np.float32)
        self._channels[[0, 3]] = 1  # Without a batch norm, the scale is 1.
        self.layers: list[LayerParameters] = []
        self.tensors: list[Tensor] = []
        """For each convolution, its weight, its batch norm's weight if any, and the bias."""
        self._has_norm = [norm is not None for _, norm in modules]
        first_weight, first_channel, all_starts = 0, 0, []
        for index, (conv, norm) in enumerate(modules):
            weights = slice(first_weight, first_weight + len(stored[index]))
            channels = self._channels[:, first_channel : first_channel + conv.out_channels]
            values = torch.from_numpy(self._values[weights])
            conv.weight = nn.Parameter(values.view(shapes[index] if indices[index] is None else -1))
            weight, bias, mean, variance, eps = map(torch.from_numpy, channels[:5])
            (norm or conv).bias = nn.Parameter(bias)
            if norm:
                norm.weight, norm.running_mean, norm.running_var = (
                    nn.Parameter(weight),
                    mean,
                    variance,
                )
                eps.fill_(norm.eps)
            self.tensors += [*conv.parameters(), *(norm.parameters() if norm else ())]
            row_starts = np.arange(conv.out_channels + 1) * np.prod(shapes[index][1:])
            starts = np.searchsorted(stored[index], row_starts).astype(np.int32)
            all_starts.append(starts[1:] + first_weight)
            arrays = self._values[weights], self._correlations[weights], *channels[5:]
            self.layers.append(LayerParameters(stored[index], starts, *arrays))
            first_weight, first_channel = weights.stop, first_channel + conv.out_channels
        self._starts = np.concatenate([[0], *all_starts], dtype=np.int32)

    def fold_batch_norms(self) -> None:
        """Compute the layers' `scales` and `biases`."""
        weight, bias, mean, variance, eps, scales, biases = self._channels
        np.divide(weight, np.sqrt(variance + eps), out=scales)
        np.subtract(bias, mean * scales, out=biases)

    def compute_gradients(self, bias_gradients: Floats) -> list[Tensor]:
        """Return the gradients of `tensors`, from the layers' `correlations`."""
        _, _, mean, variance, eps, scales, _ = self._channels
        value_gradients, scale_gradients = split_correlations(
            self._correlations, self._starts, self._values, scales
        )
        weight_gradients = (scale_gradients - bias_gradients * mean) / np.sqrt(variance + eps)
        rows = zip(
            torch.from_numpy(value_gradients).split(self._weight_counts),
            torch.from_numpy(weight_gradients).split(self._channel_counts),
            torch.from_numpy(bias_gradients).split(self._channel_counts),
            self._has_norm,
            strict=True,
        )
        gradients = (
            gradient
            for value, weight, bias, has_norm in rows
            for gradient in ((value, weight, bias) if has_norm else (value, bias))
        )
        return [
            g.view_as(t) if t.ndim > 1 else g for g, t in zip(gradients, self.tensors, strict=True)
        ]
