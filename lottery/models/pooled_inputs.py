"""The channel means of layers' inputs, which are the features of the out-of-distribution test."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lottery.data.pixels import Size
from lottery.models.layers import get_weighted_layers

_PROBE_BATCH_SIZE = 2


class FeatureNetwork(nn.Module):
    """Returns the logits of `model`, and the concatenated pooled inputs of its `layers`."""

    def __init__(self, model: nn.Module, layers: Sequence[str]) -> None:
        super().__init__()
        self.model, self.layers, self.training = model, layers, model.training

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        with record_pooled_inputs(self.model, self.layers) as pooled:
            logits = self.model(images)
        return logits, torch.cat([pooled[name] for name in self.layers] or [logits[:, :0]], 1)


@contextmanager
def record_pooled_inputs(model: nn.Module, layers: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that receives a matrix of images × channels whenever one of `layers` runs."""
    pooled: dict[str, Tensor] = {}

    def record_input(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        pooled[name] = _pool_input(layer, inputs[0])

    with ExitStack() as hooks:
        for name in layers:
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(record_input, name)))
        yield pooled


def select_feature_layers(model: nn.Module, size: Size) -> list[str]:
    """Return the layers that read a map or tokens and do not narrow them, in execution order.

    In a MobileNet, those are the first layers of the blocks, whose inputs are cheap to pool. If
    there are none, return the last layer. The first layer reads the image, and is never returned.
    """
    is_selected: dict[str, bool] = {}

    def record_input(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        batch, weight = inputs[0], layer.get_parameter("weight")
        if len(batch) == _PROBE_BATCH_SIZE:
            has_positions = batch[0].numel() > weight.shape[1]
            is_grouped = getattr(layer, "groups", 1) > 1
            is_selected[name] = has_positions and len(weight) >= weight.shape[1] and not is_grouped

    with ExitStack() as hooks, torch.no_grad():
        for key, layer in get_weighted_layers(model).items():
            record = partial(record_input, key.removesuffix(".weight"))
            hooks.enter_context(layer.register_forward_pre_hook(record))
        device = next(model.parameters()).device
        model.eval()(torch.zeros(_PROBE_BATCH_SIZE, 3, *size, device=device))
    names = list(is_selected)
    return [name for name in names[1:] if is_selected[name]] or names[-1:]


def _pool_input(layer: nn.Module, batch: Tensor) -> Tensor:
    if isinstance(layer, nn.Linear):
        return batch.mean(tuple(range(1, batch.ndim - 1))) if batch.ndim > 2 else batch
    if isinstance(layer, nn.Conv2d):
        return batch.mean((2, 3))
    return batch.mean((0, 2)).T  # `SparseConv2d` reads height × channels × width × images.
