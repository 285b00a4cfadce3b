"""Division of a network's logits by the temperature that calibrates them."""

from functools import partial

import torch
from torch import Tensor, nn

from lottery.models.layers import get_head_layers


def apply_temperature(model: nn.Module, temperature: float, *, is_custom: bool) -> None:
    """Change `model` in place. A linear head is scaled, so that the state dict is calibrated too.

    The user's own network may compute more after its head, so its output is scaled instead.
    """
    heads = list(get_head_layers(model).values())
    if not is_custom and len(heads) == 1 and isinstance(heads[0], nn.Linear):
        fold_temperature(model, temperature)
    else:
        model.register_forward_hook(partial(_scale_logits, 1 / temperature))


@torch.no_grad()
def fold_temperature(model: nn.Module, temperature: float) -> None:
    for head in get_head_layers(model).values():
        for parameter in head.parameters():
            parameter.div_(temperature)


def _scale_logits(factor: float, model: nn.Module, inputs: object, logits: Tensor) -> Tensor:
    return logits * factor
