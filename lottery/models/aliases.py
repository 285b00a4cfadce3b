"""Tensors that a module registers under several keys, as when a layer is also in a `Sequential`.

A second key would hold an unpruned copy of the weight, and overwrite the pruned one on loading.
"""

from typing import Any

from torch import Tensor, nn


def find_aliases(model: nn.Module) -> dict[str, str]:
    """Map each repeated key of a parameter or a buffer to its first key."""
    tensors = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    first_keys = {id(tensor): key for key, tensor in reversed(tensors)}
    return {key: first_keys[id(t)] for key, t in tensors if key != first_keys[id(t)]}


def hide_aliases(model: nn.Module) -> None:
    """Make `model` save each tensor under its first key only, and load such a state dict."""
    if find_aliases(model):
        model.register_state_dict_post_hook(_remove_aliases)
        model.register_load_state_dict_pre_hook(_add_aliases)


def _remove_aliases(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for alias in find_aliases(model):
        state.pop(prefix + alias, None)


def _add_aliases(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for alias, key in find_aliases(model).items():
        if prefix + key in state:
            state.setdefault(prefix + alias, state[prefix + key])
