"""Measuring how much the logits depend on each channel."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from lottery.errors import Diverged
from lottery.pruning.channel_groups import ChannelGroup
from lottery.pruning.channel_selection import ChannelValues


def measure_channel_effects(
    model: nn.Module,
    batches: Iterable[Tensor],
    groups: Sequence[ChannelGroup],
    seed: int,
    on_batch: Callable[[], None],
) -> ChannelValues:
    """Return the first-order change in the logits if a channel is replaced by its mean.

    That is the root mean square over the images, each with a random projection of its logits. The
    mean is excluded because a later bias can replace it.
    """
    generator, gates = torch.Generator().manual_seed(seed), dict[ChannelGroup, Tensor]()
    slopes: dict[ChannelGroup, list[Tensor]] = {group: [] for group in groups}

    def insert_gate(group: ChannelGroup, layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        axis = 1 if isinstance(layer, nn.Conv2d) else -1
        values = inputs[0].movedim(axis, -1)
        deviations = (values - values.mean(tuple(range(values.ndim - 1)))).detach()
        shape = len(values), *[1] * (values.ndim - 2), values.shape[-1]
        if group not in gates:
            gates[group] = values.new_zeros(len(values), shape[-1], requires_grad=True)
        return values.addcmul(deviations, gates[group].view(shape)).movedim(-1, axis)

    model.eval().requires_grad_(False)
    with ExitStack() as hooks, torch.enable_grad():
        for group in groups:
            for layer in map(model.get_submodule, group.consumers):
                hooks.enter_context(layer.register_forward_pre_hook(partial(insert_gate, group)))
        for images in batches:
            gates.clear()
            logits = model(images)
            direction = torch.randn(logits.shape, generator=generator).to(logits.device)
            direction -= direction.mean(1, keepdim=True)  # A common shift changes no probability.
            gradients = torch.autograd.grad(
                logits, [gates[group] for group in groups], direction, materialize_grads=True
            )
            for group, gradient in zip(groups, gradients, strict=True):
                slopes[group].append(gradient)
            on_batch()
    effects = {group: torch.cat(rows).square().mean(0).sqrt() for group, rows in slopes.items()}
    if not all(effect.isfinite().all() for effect in effects.values()):
        raise Diverged("Training diverged: a gradient is not finite. Lower the learning rate.")
    return {group: effect.cpu().numpy() for group, effect in effects.items()}
