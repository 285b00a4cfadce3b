"""A MobileNetV3 as a list of fused layers, which autograd sees as one operation."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lottery.data.pixels import Size
from lottery.models.weights import Weights
from lottery.training.fused.feature_map import FeatureMap, allocate_maps
from lottery.training.fused.kernels import HARD_SIGMOID, HARD_SWISH, IDENTITY, RELU
from lottery.training.fused.layers import Calls, Convolution, Gating, MeanPooling
from lottery.training.fused.parameters import FlatParameters
from lottery.training.numba_kernels import share_torch_threads

_ACTIVATIONS = {
    nn.Identity: IDENTITY,
    nn.ReLU: RELU,
    nn.Hardswish: HARD_SWISH,
    nn.Hardsigmoid: HARD_SIGMOID,
}


class FusedNetwork:
    """Replaces the forward pass of `model`, for at most `LANE_COUNT` images of `size`.

    The batch norms always use their stored statistics. A backward pass overwrites the feature maps,
    so it must directly follow its forward pass. The weights of `model` must be loaded again.
    """

    def __init__(self, model: Any, size: Size) -> None:
        self._classifier, self._input = model.classifier, FeatureMap(*size, 3)
        self._layers: list[Convolution | MeanPooling | Gating] = []
        self._module_outputs: dict[nn.Module, FeatureMap] = {}
        """The output of each block and batch norm."""
        self._add_convolution(model.conv_stem, model.bn1, model.bn1.act)
        for stage in model.blocks:
            for block in stage:
                self._add_block(block)
        self._layers.append(MeanPooling(self._output))
        if isinstance(model.conv_head, nn.Conv2d):
            self._add_convolution(model.conv_head, None, model.act2)
            self._layers.append(MeanPooling(self._output))  # It applies the derivative of act2.
        names = {module: name for name, module in model.named_modules()}
        self._convolutions = {
            f"{names[layer.conv]}.weight": layer
            for layer in self._layers
            if isinstance(layer, Convolution)
        }
        self._bias_sums = allocate_maps([layer.output for layer in self._convolutions.values()])
        others = (layer.output for layer in self._layers if not isinstance(layer, Convolution))
        allocate_maps([self._input, *others])
        self._indices: list[Any] = []
        self.install_sparse_layers(Weights({}, {}))
        model.register_forward_pre_hook(_move_images_last, prepend=True)
        model.forward = self._compute_logits

    def install_sparse_layers(self, weights: Weights) -> Collection[str]:
        """Adopt the patterns of `weights`, and return the keys that now hold flat values."""
        masked, layers = weights.layers, self._convolutions.values()
        indices: list[Any] = [
            masked[key].indices if key in masked else None for key in self._convolutions
        ]
        if not self._indices or not all(map(np.array_equal, indices, self._indices, strict=True)):
            self._indices = indices
            self._parameters = FlatParameters([(each.conv, each.norm) for each in layers], indices)
            for layer, parameters in zip(layers, self._parameters.layers, strict=True):
                layer.parameters = parameters
            for name in ("_forward_calls", "_backward_calls"):
                vars(self).pop(name, None)
        return self._convolutions.keys() & masked.keys()

    def run_forward(self, images: Tensor) -> Tensor:
        """Return the features that the classifier reads."""
        image_count = len(images)
        self._input.tensor[:image_count] = images
        self._input.tensor[image_count:] = 0
        self._parameters.fold_batch_norms()
        _run_calls(self._forward_calls)
        self._call_hooks(image_count)
        return self._output.tensor[:image_count, :, 0, 0].clone(
            memory_format=torch.contiguous_format
        )

    def run_backward(self, gradient: Tensor) -> list[Tensor]:
        """Return the gradients of the parameters, from that of the result of `run_forward`."""
        self._output.tensor.zero_()[: len(gradient), :, 0, 0] = gradient
        self._bias_sums.fill(0)
        _run_calls(self._backward_calls)
        return self._parameters.compute_gradients(self._bias_sums.sum(1))

    @cached_property
    def _forward_calls(self) -> Calls:
        return [call for layer in self._layers for call in layer.list_forward_calls()]

    @cached_property
    def _backward_calls(self) -> Calls:
        return [call for layer in reversed(self._layers) for call in layer.list_backward_calls()]

    @property
    def _output(self) -> FeatureMap:
        return self._layers[-1].output if self._layers else self._input

    def _compute_logits(self, images: Tensor) -> Any:
        return self._classifier(_FusedFunction.apply(self, images, *self._parameters.tensors))

    def _call_hooks(self, image_count: int) -> None:
        """Call the hooks that record a convolution's input, or one of `_module_outputs`."""
        for layer in self._convolutions.values():
            for hook in layer.conv._forward_pre_hooks.values():
                hook(layer.conv, (layer.source.tensor[:image_count],))
        for module, output in self._module_outputs.items():
            for hook in module._forward_hooks.values():
                hook(module, (), output.tensor[:image_count])

    def _add_block(self, block: Any) -> None:
        children = [child for child in block.children() if not isinstance(child, nn.Identity)]
        convolutions = []
        for index, child in enumerate(children):
            if isinstance(child, nn.Conv2d):
                norm = children[index + 1]
                convolutions.append(self._add_convolution(child, norm, norm.act))
            elif not isinstance(child, nn.BatchNorm2d):  # It is a squeeze-and-excitation.
                self._layers.append(pooling := MeanPooling(self._output))
                self._add_convolution(child.conv_reduce, None, child.act1)
                self._add_convolution(child.conv_expand, None, child.gate)
                self._layers.append(Gating(pooling, self._output))
        if getattr(block, "has_skip", False):
            first, last = convolutions[0], convolutions[-1]
            first.bypass, last.shortcut = last.output, first.source
        self._module_outputs[block] = self._output

    def _add_convolution(self, conv: nn.Conv2d, norm: Any, activation: Any) -> Convolution:
        layer = Convolution(conv, norm, _ACTIVATIONS[type(activation)], self._output)
        self._layers.append(layer)
        if norm:
            self._module_outputs[norm] = layer.output
        return layer


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: FusedNetwork, images: Tensor, *parameters: Tensor) -> Tensor:
        ctx.network = network
        return network.run_forward(images)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, None, *ctx.network.run_backward(gradient)


def _move_images_last(model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Return the batch in the layout of a feature map, where its normalization is vectorized."""
    batch = inputs[0].permute(0, 2, 3, 1)
    transposed = batch.flatten(1).T.contiguous()  # Torch is fastest at transposing a matrix.
    return transposed.view(*batch.shape[1:], len(batch)).permute(3, 2, 0, 1)


def _run_calls(calls: Calls) -> None:
    with share_torch_threads() as thread_count:
        for call in calls:
            call(thread_count)
