"""Evaluation of a `Sum`'s terms with PyTorch's convolution."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lottery.layer_graph.layers import IntArray, Shape, Terms


class Convolution:
    """The geometry of one `Terms`. It is depthwise if each output channel reads one channel."""

    def __init__(self, terms: Terms, shape: Shape) -> None:
        top, left = int(terms.dy.min()), int(terms.dx.min())
        height, width = int(terms.dy.max()) - top + 1, int(terms.dx.max()) - left + 1
        bottom = (shape[1] - 1) * terms.stride[0] + top + height - terms.source.size[0]
        right = (shape[2] - 1) * terms.stride[1] + left + width - terms.source.size[1]
        self._stride, self._padding = terms.stride, (-left, right, -top, bottom)
        self._size = shape[1:]
        channels = np.zeros(shape[0], np.intp)
        channels[terms.out] = terms.channel
        is_depthwise = (channels[terms.out] == terms.channel).all()
        self._channels = channels if is_depthwise else None
        self._groups = shape[0] if is_depthwise else 1
        self._kernel_shape = (shape[0], 1 if is_depthwise else terms.source.shape[0], height, width)
        indices = (terms.out, terms.channel * (not is_depthwise), terms.dy - top, terms.dx - left)
        self._kernel_indices = tuple(map(torch.from_numpy, indices))

    def create_kernel(self, weights: Tensor) -> Tensor:
        """Return the dense kernel that has one of `weights` for each term."""
        kernel = weights.new_zeros(self._kernel_shape).index_put(self._kernel_indices, weights)
        return kernel.contiguous(memory_format=torch.channels_last)

    def convolve(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        if self._channels is not None:
            inputs = select_channels(inputs, self._channels)
        left, right, top, bottom = self._padding
        if min(self._padding) >= 0 and right <= left and bottom <= top:
            outputs = functional.conv2d(
                inputs, kernel, None, self._stride, (top, left), 1, self._groups
            )
            return outputs[..., : self._size[0], : self._size[1]]
        inputs = functional.pad(inputs, self._padding)  # A negative padding crops.
        return functional.conv2d(inputs, kernel, stride=self._stride, groups=self._groups)


def select_channels(maps: Tensor, channels: IntArray) -> Tensor:
    """Return `maps[:, channels]`, in the channels-last layout that convolutions prefer."""
    if np.array_equal(channels, np.arange(maps.shape[1])):
        return maps
    rows = maps.permute(0, 2, 3, 1).flatten(0, 2).index_select(1, torch.from_numpy(channels))
    return rows.view(len(maps), *maps.shape[2:], -1).permute(0, 3, 1, 2)
