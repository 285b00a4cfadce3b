"""Zeroing the unprunable parameters of channels that pruning disconnected. No logit changes."""

from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lottery.data.dataset import Dataset
from lottery.models.architecture import Architecture
from lottery.models.channels import is_depthwise
from lottery.models.inputs import to_inputs
from lottery.models.layers import get_weighted_layers
from lottery.models.weights import Weights

_PROBE_NORM_VALUES = {"weight": 0.25, "bias": 0.25, "running_mean": 0, "running_var": 1}


class DeadChannelTracer:
    """Finds the disconnected channels in any weights of one architecture, on the CPU."""

    def __init__(self, architecture: Architecture, data: Dataset) -> None:
        self._model = architecture.build_model(len(data.classes)).eval()
        self._images = to_inputs(torch.tensor(data.splits["train"].images[:2]))
        self._norms = {
            name: module
            for name, module in self._model.named_modules()
            if isinstance(module, nn.BatchNorm2d) and module.affine and module.track_running_stats
        }
        self._depthwise_kernels = {
            norm_name: f"{name}.weight"
            for (name, conv), (norm_name, norm) in pairwise(self._model.named_modules())
            if is_depthwise(conv) and isinstance(norm, nn.BatchNorm2d)
            if conv.groups == norm.num_features
        }
        """The key of the depthwise convolution before a batch norm, by the name of that norm."""

    def clear_dead_channels(self, weights: Weights) -> Weights:
        """Zero the scale of channels with no input, and all parameters of those with no output."""
        if not self._norms or weights.kept_count == weights.prunable_count:
            return weights
        tensors = weights.others | {name: layer.tensor for name, layer in weights.layers.items()}
        cleared = {}
        for name, (has_input, has_output) in self._trace_channels(tensors).items():
            scale, bias, mean, variance = (tensors[f"{name}.{part}"] for part in _PROBE_NORM_VALUES)
            constant = bias - scale * mean / (variance + self._norms[name].eps).sqrt()
            cleared[f"{name}.weight"] = torch.where(has_input & has_output, scale, 0)
            cleared[f"{name}.bias"] = torch.where(
                has_output, torch.where(has_input, bias, constant), 0
            )
            if kernel := self._depthwise_kernels.get(name):
                cleared[kernel] = tensors[kernel] * has_output.view(-1, 1, 1, 1)
        # The trace can be wrong for a network that squares, subtracts or saturates.
        with torch.no_grad():
            before, after = (
                self._compute_logits(state_dict, self._images)
                for state_dict in (tensors, tensors | cleared)
            )
        is_equivalent = torch.allclose(before, after, rtol=1e-4, atol=1e-4)
        return Weights(weights.layers, weights.others | cleared) if is_equivalent else weights

    def _trace_channels(self, tensors: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        """For each batch norm, return which channels have an input and which reach a logit.

        The probe network has the same zeros as `tensors`, and small positive values elsewhere.
        No sum cancels and no activation saturates in it, so a zero means that there is no path.
        """
        probe = {name: (value != 0).to(value.dtype) for name, value in tensors.items()}
        for name in get_weighted_layers(self._model):
            rows = probe[name].flatten(1)
            rows /= rows.sum(1, keepdim=True).clamp(min=1)
        for name in self._norms:
            for part, value in _PROBE_NORM_VALUES.items():
                probe[f"{name}.{part}"].fill_(value)
        biases = {name: probe[f"{name}.bias"].requires_grad_() for name in self._norms}
        has_input: dict[str, Tensor] = {}

        def record_input(name: str, norm: nn.Module, inputs: tuple[Tensor]) -> None:
            has_input[name] = inputs[0].transpose(0, 1).flatten(1).any(1) | has_input.get(
                name, False
            )
            if inputs[0].requires_grad:  # The gradient of a long path would underflow.
                inputs[0].register_hook(torch.sign)

        with ExitStack() as hooks, torch.enable_grad():
            for name, norm in self._norms.items():
                hooks.enter_context(norm.register_forward_pre_hook(partial(record_input, name)))
            total = self._compute_logits(probe, torch.ones_like(self._images[:1])).sum()
        gradients = torch.autograd.grad(total, list(biases.values()), materialize_grads=True)
        has_output = dict(zip(biases, (gradient != 0 for gradient in gradients), strict=True))
        return {name: (input_mask, has_output[name]) for name, input_mask in has_input.items()}

    def _compute_logits(self, tensors: dict[str, Tensor], images: Tensor) -> Tensor:
        logits: Tensor = functional_call(self._model, tensors, images, tie_weights=False)
        return logits


def reinitialize_dead_channels(weights: Weights) -> Weights:
    """Give cleared channels their layer's mean scale, because a ReLU at 0 passes no gradient."""
    others = dict(weights.others)
    for name in (key.removesuffix("running_var") for key in others if key.endswith("running_var")):
        scale, bias = others.get(f"{name}weight"), others.get(f"{name}bias")
        if scale is not None and bias is not None:
            mean_scale = scale[scale != 0].abs().mean().nan_to_num(1)
            others[f"{name}weight"] = torch.where((scale == 0) & (bias == 0), mean_scale, scale)
    return Weights(weights.layers, others)
