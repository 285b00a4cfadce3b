"""A sparse convolution for the CPU, which skips the weights that are frozen at zero.

Its input and output are in *row layout*: height × channels × width × images. The channels remain
dimension 1, so batch normalization, activations and sums work on that layout unchanged.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lottery.models.weights import MaskedTensor
from lottery.training.hardware import compute_input_positions
from lottery.training.numba_kernels import share_torch_threads
from lottery.training.sparse.kernels import Floats, Indices, convolve, correlate


def to_row_layout(features: Tensor) -> Tensor:
    if (
        features.requires_grad
    ):  # The preceding dense layers need a channels-last gradient for speed.
        features.register_hook(
            lambda gradient: gradient.contiguous(memory_format=torch.channels_last)
        )
    return features.float().permute(2, 1, 3, 0).clone(memory_format=torch.contiguous_format)


def from_row_layout(features: Tensor) -> Tensor:
    return features.permute(3, 1, 0, 2)


class SparseConv2d(nn.Module):
    """Replaces `conv` for inputs of `size`. Its `weight` holds the flat values of `layer`."""

    def __init__(self, conv: nn.Conv2d, layer: MaskedTensor, size: tuple[int, int]) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.tensor(layer.values)), conv.bias
        ys, xs = (compute_input_positions(conv, axis, size[axis]) for axis in (0, 1))
        out_channels, group_channels, kernel_height, kernel_width = conv.weight.shape
        # A horizontal stride becomes that many channels, so every tap reads a contiguous run.
        self._phases, self._width = conv.stride[1], len(xs)
        offsets = np.arange(kernel_width) * conv.dilation[1] - int(conv.padding[1])
        shift, phase = np.divmod(offsets, self._phases)
        first, length = (xs >= 0).argmax(0), (xs >= 0).sum(0)
        runs = np.tile(np.stack([first, first + shift, length], axis=1), (kernel_height, 1))
        sources = np.where(runs[:, 2] > 0, ys.repeat(kernel_width, axis=1), -1)
        targets = np.full((size[0], kernel_height * kernel_width), -1)
        output_ys, taps = np.nonzero(sources >= 0)
        targets[sources[output_ys, taps], taps] = output_ys

        pair, tap = np.divmod(layer.indices, kernel_height * kernel_width)
        used = np.flatnonzero(sources.max(0)[tap] >= 0)  # Some taps read only padding.
        (out_channel, in_channel), tap = np.divmod(pair[used], group_channels), tap[used]
        in_channel += out_channel // (out_channels // conv.groups) * group_channels
        in_channel, phase_channels = (
            in_channel * self._phases + phase[tap % kernel_width],
            conv.in_channels * self._phases,
        )
        self._forward_pattern = _SparsityPattern.from_coordinates(
            used, out_channel, tap, in_channel, out_channels, sources, runs
        )
        self._backward_pattern = _SparsityPattern.from_coordinates(
            used, in_channel, tap, out_channel, phase_channels, targets, runs[:, [1, 0, 2]]
        )

    def forward(self, features: Tensor) -> Tensor:
        if self._phases > 1:
            if padding := -features.shape[2] % self._phases:
                features = F.pad(features, (0, 0, 0, padding))
            features = features.unflatten(2, (-1, self._phases)).transpose(2, 3).flatten(1, 2)
        output: Tensor = _SparseConvolution.apply(
            features.contiguous(),
            self.weight,
            self._forward_pattern,
            self._backward_pattern,
            self._width,
        )
        return output if self.bias is None else output + self.bias.view(-1, 1, 1)


@dataclass(frozen=True)
class _SparsityPattern:
    """The positions of the weights, in the compressed form that `kernels` documents."""

    order: Indices
    starts: Indices
    channels: Indices
    sources: Indices
    runs: Indices

    @classmethod
    def from_coordinates(
        cls,
        weight_indices: Indices,
        out_channel: Indices,
        tap: Indices,
        channel: Indices,
        out_channels: int,
        sources: Indices,
        runs: Indices,
    ) -> _SparsityPattern:
        groups = out_channels * len(runs)
        group = (out_channel * len(runs) + tap).astype(
            np.min_scalar_type(groups)
        )  # Sorts by radix.
        order = group.argsort(kind="stable")
        starts = np.append(0, np.bincount(group, minlength=groups).cumsum())
        return cls(
            weight_indices[order], starts, channel[order], sources, np.ascontiguousarray(runs)
        )

    def convolve(self, inputs: Tensor, weight: Tensor, width: int) -> Tensor:
        out_channels = (len(self.starts) - 1) // len(self.runs)
        outputs = inputs.new_empty(len(self.sources), out_channels, width, inputs.shape[3])
        self._run_kernel(convolve, outputs, inputs, weight.detach().numpy().take(self.order))
        return outputs

    def correlate(self, outputs: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        sorted_gradient, gradient = np.zeros(len(self.order), np.float32), torch.zeros_like(weight)
        self._run_kernel(correlate, outputs, inputs, sorted_gradient)
        gradient.numpy()[self.order] = sorted_gradient
        return gradient

    def _run_kernel(self, kernel: Any, outputs: Tensor, inputs: Tensor, values: Floats) -> None:
        y, x = (features.detach().flatten(2).numpy() for features in (outputs, inputs))
        runs = self.runs * inputs.shape[3]
        with share_torch_threads():
            kernel(y, x, values, self.starts, self.channels, self.sources, runs)


class _SparseConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        forward: _SparsityPattern,
        backward: _SparsityPattern,
        width: int,
    ) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.patterns = forward, backward
        return forward.convolve(features, weight, width)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (features, weight), (forward, backward) = ctx.saved_tensors, ctx.patterns
        gradient = gradient.contiguous()
        input_gradient = backward.convolve(gradient, weight, features.shape[2])
        return input_gradient, forward.correlate(gradient, features, weight), None, None, None
