"""Selecting the blocks of a ResNet that run as sparse layers on a CPU."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from itertools import accumulate

import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from lottery.data.pixels import Size
from lottery.models.weights import MaskedTensor, Weights
from lottery.training.hardware import PatchConv2d, compute_input_positions, has_native_bf16

# The unit of these costs is one multiply-add of a dense float32 convolution.
SPARSE_COST = 2.6
"""The cost of a sparse multiply-add."""
BF16_COST = 0.5
"""The cost of a dense multiply-add in bf16."""
DENSE_WEIGHT_COST, SPARSE_WEIGHT_COST = 60, 200
"""The cost per weight and step that does not depend on the batch size."""
MIN_SAVING = 10**8
"""The smallest saving per step, a few milliseconds, that justifies compiling the kernels."""

_ROW_LAYOUT_MODULES = {
    *(BasicBlock, Bottleneck, nn.Sequential, nn.Identity),
    *(nn.Conv2d, PatchConv2d, nn.BatchNorm2d, nn.ReLU),
}


class SparseBlocks:
    """Makes a suffix of the blocks sparse. More layout conversions would cancel the saving.

    The suffix comes from a cost model, not from timings, so that
    a stage always gives the same result.
    """

    @staticmethod
    def supports_model(model: nn.Module, device: torch.device) -> bool:
        if device.type != "cpu" or not isinstance(model, ResNet):
            return False
        return all(
            type(m) in _ROW_LAYOUT_MODULES for b in _get_blocks(model).values() for m in b.modules()
        )

    def __init__(self, model: nn.Module, size: Size, batch_size: int) -> None:
        self._model, self._batch_size, self._blocks = (
            model,
            batch_size,
            list(_get_blocks(model).values()),
        )
        self._convolutions = [
            {name: m for name, m in block.named_modules(prefix=prefix) if isinstance(m, nn.Conv2d)}
            for prefix, block in _get_blocks(model).items()
        ]
        self._dense_cost = BF16_COST if has_native_bf16(torch.device("cpu")) else 1
        self._input_sizes: dict[str, Size] = {}
        self._restore_stack = ExitStack()
        with ExitStack() as hooks, torch.no_grad():
            for block in self._convolutions:
                for name, conv in block.items():
                    hooks.enter_context(
                        conv.register_forward_pre_hook(partial(self._record_input_size, name))
                    )
            model.eval()(torch.zeros(1, 3, *size))

    def install_sparse_layers(self, weights: Weights) -> Collection[str]:
        """Install the layers that suit `weights`, and return the keys that now hold flat values."""
        self._restore_stack.close()
        savings = accumulate(
            sum(
                self._estimate_saving(n, conv, weights.layers[f"{n}.weight"])
                for n, conv in block.items()
            )
            for block in reversed(self._convolutions)
        )
        saving, block_count = max(
            (saving, block_count) for block_count, saving in enumerate(savings, start=1)
        )
        if saving < MIN_SAVING:
            return ()
        from lottery.training.sparse.convolution import (  # Imports Numba.
            SparseConv2d,
            from_row_layout,
            to_row_layout,
        )

        first, last = self._blocks[-block_count], self._blocks[-1]
        self._restore_stack.enter_context(
            first.register_forward_pre_hook(lambda _, x: to_row_layout(*x))
        )
        self._restore_stack.enter_context(
            last.register_forward_hook(lambda _, x, y: from_row_layout(y))
        )
        selected = {
            n: conv for block in self._convolutions[-block_count:] for n, conv in block.items()
        }
        for name, conv in selected.items():
            self._restore_stack.callback(self._model.set_submodule, name, conv)
            sparse = SparseConv2d(conv, weights.layers[f"{name}.weight"], self._input_sizes[name])
            self._model.set_submodule(name, sparse)
        return {f"{name}.weight" for name in selected}

    def _record_input_size(self, name: str, conv: nn.Module, inputs: tuple[Tensor]) -> None:
        self._input_sizes[name] = inputs[0].shape[2], inputs[0].shape[3]

    def _estimate_saving(self, name: str, conv: nn.Conv2d, layer: MaskedTensor) -> float:
        ys, xs = (
            compute_input_positions(conv, axis, side)
            for axis, side in enumerate(self._input_sizes[name])
        )
        use_count = self._batch_size * len(ys) * len(xs)
        # Sparse layers skip the padding. Dense ones skip only the taps that read only padding.
        unpadded_fraction, active_tap_fraction = (ys >= 0).mean() * (xs >= 0).mean(), 1.0
        if isinstance(conv, PatchConv2d):
            active_tap_fraction = float((ys >= 0).any(0).mean() * (xs >= 0).any(0).mean())
        dense_cost = layer.size * (
            use_count * active_tap_fraction * self._dense_cost + DENSE_WEIGHT_COST
        )
        return float(
            dense_cost
            - len(layer.indices)
            * (use_count * unpadded_fraction * SPARSE_COST + SPARSE_WEIGHT_COST)
        )


def _get_blocks(model: nn.Module) -> dict[str, nn.Module]:
    return {
        f"{name}.{index}": block
        for name in ("layer1", "layer2", "layer3", "layer4")
        for index, block in model.get_submodule(name).named_children()
    }
