"""The starting point of a chain: an architecture with random, pretrained or a ticket's weights."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn

from lottery.data.pixels import Size
from lottery.errors import InputError
from lottery.models.architecture import Architecture
from lottery.models.layers import get_head_keys, get_prunable_weights
from lottery.models.names import CUSTOM_NETWORK, is_user_network
from lottery.models.pretrained import (
    get_weights_origin,
    has_torchvision_weights,
    load_dense_weights,
)
from lottery.models.user_modules import create_module, has_linear_output, prepare_module
from lottery.models.weights import Weights
from lottery.pruning.dead_channels import reinitialize_dead_channels
from lottery.pruning.settings import Settings
from lottery.storage.remote import fetch_file
from lottery.tickets.card import Card, is_ticket, read_card
from lottery.tickets.ticket import Ticket
from lottery.user_code import UserCode, use_user_code

DEFAULT_NETWORK = "resnet18"

# Most of timm's own weights were trained with LAMB or RMSProp, and SGD fine-tunes them too slowly.
_CONVOLUTIONAL_TRAINING = {"optimizer": "adamw", "lr": 1e-3}
_TRANSFORMER_TRAINING = {"optimizer": "adamw"}


@dataclass(frozen=True)
class Network:
    architecture: Architecture
    body: Weights | None
    """The starting weights without a head, or None for random initialization."""
    layer_count: int
    """The number of prunable layers."""
    prunable_count: int
    """The number of prunable weights, including those of channels that have been removed."""
    kept_count: int
    """The number of prunable weights that are not frozen at the start."""
    training: dict[str, Any] = field(default_factory=dict)
    """The optimizer and learning rate that suit this network, as overrides for `Recipe`."""
    prune_head: bool = True
    """Whether the rounds that train on the target prune the head too."""
    start_card: Card | None = None
    """The card of the ticket that `body` comes from, which lists the images that trained it."""
    weights_tag: str | None = None
    """The name of the pretrained weights, if the network starts from those."""
    weights_license: str | None = None

    @cached_property
    def is_screenable(self) -> bool:
        """Whether it has trained weights whose features a linear head can be fitted to."""
        architecture = self.architecture
        if self.body is None or architecture.linear_head_name is None:
            return False
        with architecture.use_code():
            return architecture.module is None or has_linear_output(architecture.module)

    def validate_user_code(self, class_count: int, size: Size) -> None:
        """Raise `InputError` if the user's network cannot be trained at `size`, or be stored."""
        if self.architecture.code:
            self.architecture.validate_input_size(size)
            self.architecture.capture_graph(class_count, size)

    @property
    def fingerprint(self) -> str:
        return self.body.fingerprint if self.body else "none"

    @property
    def frozen_nonzero_count(self) -> int:
        layers = self.body.layers.values() if self.body else ()
        return sum(int((~layer.kept).sum()) for layer in layers)

    def resize_body(self, size: Size) -> Weights | None:
        return self.body and self.architecture.resize_weights(self.body, size)

    def truncate_blocks(self, depth_ratio: float) -> Network:
        """Return the network with only the first `depth_ratio` of its blocks."""
        if depth_ratio == self.architecture.depth_ratio:
            return self
        if depth_ratio > self.architecture.depth_ratio:
            raise InputError(
                f"depth_ratio: the starting ticket has {self.architecture.depth_ratio:g} of its "
                f"network's blocks, so it cannot have {depth_ratio:g}. Use a lower value."
            )
        architecture = replace(self.architecture, depth_ratio=depth_ratio)
        model = architecture.shape_model
        keys, body = model.state_dict().keys() - get_head_keys(model), self.body
        if body:
            body = Weights(
                {key: layer for key, layer in body.layers.items() if key in keys},
                {key: tensor for key, tensor in body.others.items() if key in keys},
            )
        counts = _count_prunable_weights(architecture, body)
        return replace(self, architecture=architecture, body=body, **counts)

    def compute_kept_counts(self, settings: Settings, start: int | None = None) -> list[int]:
        """Return the number of weights that each round keeps, in a chain or after `start`."""
        start = start or self.kept_count
        return settings.compute_kept_counts(self.prunable_count, start, self.layer_count)


def open_network(
    name: str | nn.Module | UserCode | None = None,
    weights: str | Path = "imagenet",
    stem: str | None = None,
    prune_head: bool = True,
) -> Network:
    """Load a network. `weights` is "imagenet", "none", or a safetensors state dict or ticket.

    `name` and `stem` default to the ticket's, or else to a stock ResNet-18. If `name` is a module,
    the network starts from that module's weights, except for those of its head. So does a
    search's `UserCode`, unless `weights` is "none" or a file.
    """
    is_file = weights not in ("imagenet", "none")
    weights = fetch_file(weights) if is_file else weights
    body: Weights | None
    training: dict[str, Any] = {}
    start_card = weights_tag = weights_license = None
    custom = _wrap_user_network(name, stem) if isinstance(name, nn.Module | UserCode) else None
    if custom and (weights == "imagenet" or not custom.code):
        architecture, body = custom, _read_own_weights(custom)
    elif is_file and _is_ticket_file(Path(weights)):
        ticket = _read_start_ticket(weights, custom)
        start_card = ticket.card
        architecture = custom or ticket.architecture
        body = reinitialize_dead_channels(ticket.weights)
        weights_tag, weights_license = ticket.card.weights_tag, ticket.card.weights_license
        if ticket.card.recipe["optimizer"] == "adamw":
            training = _CONVOLUTIONAL_TRAINING
        for key, requested in () if custom else (("name", name), ("stem", stem)):
            if requested not in (None, stored := getattr(architecture, key)):
                raise InputError(
                    f'model.{key} is "{requested}", but the ticket {weights} has "{stored}". '
                    f"Omit model.{key}."
                )
    else:
        architecture = custom or Architecture.from_name(
            str(name or DEFAULT_NETWORK), stem or "stock"
        )
        body = None if weights == "none" else load_dense_weights(architecture, weights)
        if weights == "imagenet":
            weights_tag, weights_license = get_weights_origin(architecture)
            training = {} if has_torchvision_weights(architecture) else _CONVOLUTIONAL_TRAINING
    if architecture.has_layer_norm:
        training = _TRANSFORMER_TRAINING
    return Network(
        architecture,
        body,
        **_count_prunable_weights(architecture, body),
        training=training,
        prune_head=prune_head,
        start_card=start_card,
        weights_tag=weights_tag,
        weights_license=weights_license,
    )


def _count_prunable_weights(architecture: Architecture, body: Weights | None) -> dict[str, Any]:
    """Return the counts among the fields of `Network`."""
    model = replace(architecture, channels=()).shape_model
    sizes = {key: weight.numel() for key, weight in get_prunable_weights(model).items()}
    layers = body.layers if body else {}
    return {
        "layer_count": len(sizes),
        "prunable_count": sum(sizes.values()),
        "kept_count": sum(layers[k].kept_count if k in layers else n for k, n in sizes.items()),
    }


def _wrap_user_network(source: nn.Module | UserCode, stem: str | None) -> Architecture:
    """Return an architecture around a copy of the module that `source` is or gives."""
    wrap = partial(Architecture, stem="stock", mean=(0, 0, 0), std=(1, 1, 1))
    if isinstance(source, nn.Module):
        return wrap(CUSTOM_NETWORK, module=prepare_module(source, "The module"))
    name = source.reference
    if stem not in (None, "stock"):
        raise InputError(f'model.stem: "{stem}" is for ResNets from timm. Omit it for {name}.')
    original = create_module(source)
    with use_user_code([source]):
        module = prepare_module(original, name)
    # The copy may have hooks, whose keys differ between processes.
    return wrap(name, module=module, code=source.with_result(module, digest_source=original))


def _read_own_weights(architecture: Architecture) -> Weights:
    """Return the weights of the user's module, without those of its head."""
    model = architecture.build_model(2)
    head_keys = get_head_keys(model)
    return Weights({}, {k: value for k, value in model.state_dict().items() if k not in head_keys})


def _read_start_ticket(path: str | Path, custom: Architecture | None) -> Ticket:
    if not custom and is_user_network(network := read_card(path).network):
        raise InputError(
            f"model.weights: the ticket {path} is of your own network {network}. Training needs "
            "its code, which no ticket holds or imports. Give it as model.name too."
        )
    return Ticket.read(path, custom.module if custom else None)


def _is_ticket_file(path: Path) -> bool:
    """Tell a ticket from a state dict. Raise `InputError` if `path` is no safetensors file."""
    if not path.is_file():
        raise InputError(
            f'model.weights: there is no file {path}. Use "imagenet", "none" or a '
            ".safetensors file."
        )
    try:
        return is_ticket(path)
    except SafetensorError as error:
        raise InputError(
            f"model.weights: {path} is not a valid .safetensors file ({error}). Pickled weights "
            "are never loaded: convert them with safetensors.torch.save_file."
        ) from error
