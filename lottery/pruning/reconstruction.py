"""Layer-wise reconstruction: recovering from pruning without a backward pass.

Each layer, in execution order, gets the sparse weights with which the pruned network's inputs best
reproduce the unpruned network's outputs. A layer thereby also corrects the errors before it.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lottery.models.layers import get_weighted_layers
from lottery.models.weights import MaskedTensor, Weights
from lottery.pruning.ranking import select_top_scores
from lottery.pruning.rounds import Gradients
from lottery.pruning.settings import Settings
from lottery.pruning.sparse_regression import solve_sparse_regression

MAX_SAMPLES = 16_384
"""The number of output positions, over all images, that one layer is fitted to."""

Layer = nn.Conv2d | nn.Linear


@dataclass(frozen=True, kw_only=True)
class PruningStep:
    """The weights that a reconstruction reads."""

    initial: Weights
    """θi."""
    unpruned: Weights
    """θn, whose outputs are reproduced."""
    pruned: Weights
    """θn after one-shot pruning, which sets the number of weights that each layer keeps."""
    settings: Settings
    gradients: Gradients | None = None
    kept_outputs: Mapping[str, Tensor] | None = None
    """If channels were removed, the outputs of `unpruned` that `pruned` has, by layer name."""


@torch.no_grad()
def reconstruct_weights(
    model: nn.Module,
    images: Tensor,
    step: PruningStep,
    seed: int,
    on_layer: Callable[[], None],
    shrunk_model: nn.Module | None = None,
) -> Weights:
    """Return `step.pruned` with refitted masks and values. The tensors of `model` are overwritten.

    A layer that is no plain matrix product, or that runs more than once, keeps its one-shot mask.
    If `step` removes channels, `shrunk_model` has the shapes of `step.pruned`. Its head is fitted
    too, and no mask changes.
    """
    reconstruction = _Reconstruction(step, seed, on_layer)
    layers = {
        name: layer
        for name, layer in get_weighted_layers(model.eval()).items()
        if (shrunk_model is not None or name in step.pruned.layers) and _is_matrix_product(layer)
    }
    model.load_state_dict(step.unpruned.tensors)
    with ExitStack() as hooks:
        for name, layer in layers.items():
            record = partial(reconstruction.record_output, name)
            hooks.enter_context(layer.register_forward_hook(record))
        for name, norm in model.named_modules():
            if isinstance(norm, nn.BatchNorm2d) and norm.track_running_stats:
                record = partial(reconstruction.record_norm, name)
                hooks.enter_context(norm.register_forward_pre_hook(record))
        model(images)

    model = model if shrunk_model is None else shrunk_model.eval()
    model.load_state_dict(step.pruned.tensors)
    with ExitStack() as hooks:
        for name, layer in get_weighted_layers(model).items():
            if reconstruction.call_counts[name] == 1:
                fit = partial(reconstruction.fit_layer, model, name)
                hooks.enter_context(layer.register_forward_pre_hook(fit))
        model(images)
    tensors = {
        name: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in model.state_dict().items()
    }
    return Weights.from_layers(step.pruned.layers | reconstruction.fitted_layers, tensors)


class _Reconstruction:
    """The hooks of the two forward passes, and the state that they share."""

    def __init__(self, step: PruningStep, seed: int, on_layer: Callable[[], None]) -> None:
        self._step, self._rng, self._on_layer = step, np.random.default_rng(seed), on_layer
        self.call_counts: Counter[str] = Counter()
        self.fitted_layers: dict[str, MaskedTensor] = {}
        self._targets: dict[str, tuple[tuple[Tensor, ...], Tensor]] = {}
        """For each layer, the sampled output positions and the unpruned outputs there."""
        self._norms: dict[str, str] = {}
        """The name of the batch norm that directly follows a layer."""
        self._latest: tuple[str, Tensor] | None = None

    def record_output(self, name: str, layer: Layer, inputs: object, output: Tensor) -> None:
        self.call_counts[name] += 1
        self._latest = name, output
        rows = output.movedim(1, -1) if isinstance(layer, nn.Conv2d) else output
        row_count = rows.shape[:-1].numel()
        sample = np.sort(self._rng.choice(row_count, min(row_count, MAX_SAMPLES), replace=False))
        positions = tuple(
            torch.from_numpy(axis).to(output.device)
            for axis in np.unravel_index(sample, rows.shape[:-1])
        )
        outputs = (self._step.kept_outputs or {}).get(name.removesuffix(".weight"), slice(None))
        self._targets[name] = positions, rows[positions][:, outputs]
        self._on_layer()

    def record_norm(self, name: str, norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        if self._latest and inputs[0] is self._latest[1]:
            self._norms[self._latest[0]] = name

    def fit_layer(self, model: nn.Module, name: str, layer: Layer, inputs: tuple[Tensor]) -> None:
        positions, targets = self._targets.pop(name)
        rows = _gather_input_rows(layer, inputs[0], positions)
        norm: Any = model.get_submodule(self._norms[name]) if name in self._norms else None
        has_intercept = layer.bias is not None or norm is not None
        input_mean, target_mean = (samples.mean(0) * has_intercept for samples in (rows, targets))
        weight, mask = self._solve_layer(name, rows - input_mean, targets - target_mean)
        intercept = target_mean - weight @ input_mean
        layer.weight.copy_(weight.view(layer.weight.shape))
        if layer.bias is not None:
            layer.bias.copy_(intercept)
        elif norm is not None and norm.running_mean is not None:
            norm.running_mean -= intercept
        fitted = MaskedTensor.from_tensor(
            *(matrix.cpu().reshape(layer.weight.shape) for matrix in (weight, mask))
        )
        if pruned := self._step.pruned.layers.get(name):
            self.fitted_layers[name] = replace(fitted, is_head=pruned.is_head)
        self._on_layer()

    def _solve_layer(self, name: str, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        pruned = self._step.pruned.get_layer(name)
        if self._step.kept_outputs is not None:
            weight, mask = (t.flatten(1).to(inputs.device) for t in (pruned.tensor, pruned.mask))
            return solve_sparse_regression(inputs, targets, weight, weight, lambda *_: mask)
        settings = (
            Settings(criterion="magnitude", freeze="zero")
            if pruned.is_head
            else self._step.settings
        )
        unpruned = self._step.unpruned.get_layer(name)
        initial, final, was_kept = (
            tensor.flatten(1).numpy()
            for tensor in (
                self._step.initial.get_layer(name).tensor,
                unpruned.tensor,
                unpruned.mask,
            )
        )
        frozen = final.copy()
        frozen[was_kept] = settings.get_freezing_policy()(initial[was_kept], final[was_kept])
        criterion, gradient = settings.get_criterion(), (self._step.gradients or {}).get(name)
        # Each class keeps an equal number of a head's weights. Any other layer is one group.
        groups = [np.flatnonzero(was_kept)]
        if pruned.is_head:
            groups = np.array_split(groups[0], len(was_kept))

        def select_mask(estimate: Tensor, scale: Tensor, remaining: float) -> Tensor:
            factors = scale.cpu().numpy().ravel()
            before, after = initial.ravel() * factors, estimate.cpu().numpy().ravel()
            mask, final_count = np.zeros(was_kept.size, np.bool_), pruned.kept_count // len(groups)
            for group in groups:
                count = round(final_count + remaining * (len(group) - final_count))
                # The gradient with respect to a standardized weight has the inverse scale.
                slope = None if gradient is None else gradient[group] / factors[group]
                scores = criterion(before[group], after[group], slope)
                mask[group] = select_top_scores(scores, count, self._rng)
            return torch.from_numpy(mask).view(estimate.shape).to(estimate.device)

        weight, frozen_values = (torch.tensor(a, device=inputs.device) for a in (final, frozen))
        return solve_sparse_regression(inputs, targets, weight, frozen_values, select_mask)


def _is_matrix_product(layer: Layer) -> bool:
    if isinstance(layer, nn.Linear):
        return type(layer) is nn.Linear
    has_zero_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    return type(layer) is nn.Conv2d and layer.groups == 1 and has_zero_padding


def _gather_input_rows(layer: Layer, inputs: Tensor, positions: tuple[Tensor, ...]) -> Tensor:
    """Return the inputs under each output position, in the order of a flattened weight row."""
    if isinstance(layer, nn.Linear):
        return inputs[positions]
    padding_y, padding_x = map(int, layer.padding)
    patches = inputs
    if padding_y or padding_x:
        patches = F.pad(inputs, (padding_x, padding_x, padding_y, padding_y))
    for axis in (0, 1):
        extent = layer.dilation[axis] * (layer.kernel_size[axis] - 1) + 1
        patches = patches.unfold(2 + axis, extent, layer.stride[axis])[..., :: layer.dilation[axis]]
    return patches.movedim(1, 3)[positions].flatten(1)
