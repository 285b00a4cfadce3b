"""Counting the parameters and multiply-adds from which a network's costs are computed."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lottery.data.pixels import Size
from lottery.int8.footprint import Footprint
from lottery.metrics.costs import COSTS, ParameterCounts
from lottery.models.architecture import Architecture
from lottery.models.layers import get_weighted_layers
from lottery.models.weights import Weights


class CostCounter:
    """Computes the costs of any weights of one architecture at one input size."""

    def __init__(self, model: nn.Module, size: Size) -> None:
        self._parameter_sizes = {name: value.numel() for name, value in model.named_parameters()}
        self.use_counts: Counter[str] = Counter()
        """For each layer, the multiply-adds that one of its weights takes part in per image."""
        hooks = [
            layer.register_forward_hook(partial(self._count_uses, name))
            for name, layer in get_weighted_layers(model).items()
        ]
        with torch.no_grad(), _FunctionalMacCounter(model, self.use_counts) as functional:
            model.eval()(torch.zeros(1, 3, *size, device=next(model.parameters()).device))
        for hook in hooks:
            hook.remove()
        for name, macs in functional.macs.items():  # A hook has counted each plain layer too.
            self.use_counts[name] = max(self.use_counts[name], macs // self._parameter_sizes[name])
        self.dense_macs = sum(
            self._parameter_sizes[name] * uses for name, uses in self.use_counts.items()
        )

    def _count_uses(self, name: str, layer: nn.Module, inputs: object, output: Tensor) -> None:
        self.use_counts[name] += output.numel() // len(layer.get_parameter("weight"))

    def count_costs(self, weights: Weights, footprint: Footprint | None = None) -> dict[str, Any]:
        nonzero, parameters = self._count_nonzero(weights), sum(self._parameter_sizes.values())
        counts = ParameterCounts(
            nonzero=nonzero,
            uses=self.use_counts,
            total=parameters,
            frozen=weights.frozen_count,
            footprint=footprint,
        )
        return {name: cost.compute(counts) for name, cost in COSTS.items()} | {
            "parameters": parameters
        }

    def count_by_layer(self, weights: Weights) -> dict[str, tuple[int, int]]:
        """Return each layer's non-zero and total weight counts, in execution order."""
        nonzero = self._count_nonzero(weights)
        return {name: (nonzero[name], self._parameter_sizes[name]) for name in self.use_counts}

    def _count_nonzero(self, weights: Weights) -> dict[str, int]:
        others = {
            n: value.numpy() for n, value in weights.others.items() if n in self._parameter_sizes
        }
        values = others | {name: layer.values for name, layer in weights.layers.items()}
        return {name: int(np.count_nonzero(array != 0)) for name, array in values.items()}


class _FunctionalMacCounter(TorchFunctionMode):
    """Counts each parameter's multiply-adds in functional calls, which hooks do not observe."""

    def __init__(self, model: nn.Module, execution_order: Counter[str]) -> None:
        """`execution_order` gets a key for each parameter when it is first used."""
        super().__init__()
        self.macs: Counter[str] = Counter()
        self._names: dict[object, str] = {value: name for name, value in model.named_parameters()}
        self._execution_order = execution_order

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        # A ticket's graph calls ATen operators, such as `linear.default`.
        if getattr(func, "__name__", "").partition(".")[0] in ("conv2d", "linear"):
            weight = args[1] if len(args) > 1 else kwargs["weight"]
            self._add_macs(weight, result.numel() * weight.shape[1:].numel())
        elif func is F.multi_head_attention_forward:
            call = inspect.signature(func).bind(*args, **kwargs).arguments
            query, key, value = call["query"], call["key"], call["value"]
            for prefix, inputs in {"q": query, "k": key, "v": value, "out": query}.items():
                weight = call.get(f"{prefix}_proj_weight")
                weight = call["in_proj_weight"] if weight is None else weight
                self._add_macs(weight, inputs.numel() * query.shape[-1])
        return result

    def _add_macs(self, weight: Tensor, count: int) -> None:
        """`weight` is a parameter, a view of one, or a computed tensor, which is ignored."""
        if name := self._names.get(weight) or self._names.get(weight._base):
            self.macs[name] += count
            self._execution_order.setdefault(name, 0)


def count_dense_macs(architecture: Architecture, size: Size) -> int:
    """Return the multiply-adds for one image. Raise `InputError` if `size` is not supported."""
    with architecture.translate_size_errors(size):
        return CostCounter(architecture.with_input_size(size).build_model(2), size).dense_macs
