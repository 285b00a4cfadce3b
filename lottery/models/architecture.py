"""Classifier architectures. Each takes RGB floats from 0 to 1 and normalizes them itself."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any, Self, cast

import timm
import torch
from timm.layers import to_2tuple
from timm.models.resnet import BasicBlock, ResNet
from torch import Tensor, nn

from lottery.data.pixels import Size
from lottery.errors import InputError
from lottery.models.channels import LayerChannels, read_layer_channels, shrink_layers
from lottery.models.graph.schema import Graph
from lottery.models.layers import (
    copy_with_new_head,
    get_head_keys,
    get_head_layers,
    get_prunable_weights,
    reinitialize_parameters,
)
from lottery.models.meta_device import use_meta_device
from lottery.models.names import TORCHVISION_PREFIX, is_user_network
from lottery.models.torchvision_networks import (
    build_torchvision_model,
    get_normalization,
    list_torchvision_networks,
)
from lottery.models.truncation import find_output_name, supports_truncation, truncate_model
from lottery.models.user_modules import capture_module, find_accepted_size, validate_module
from lottery.models.weights import MaskedTensor, Weights
from lottery.user_code import UserCode, use_user_code
from lottery.user_code.randomness import use_torch_seed

TINY_NETWORK = "resnet_tiny"
"""A narrow ResNet-10 for small images. It has no pretrained weights."""

_MIN_IMAGE_SIDE = 32
"""The smallest image side for networks that halve their feature maps five times without padding."""
_MIN_PATCHES_PER_SIDE = 4
"""The fewest patches along each side of an image size that `get_nearest_size` returns."""

STEMS = ("stock", "no_pool", "3x3")

ChannelValues = tuple[float, float, float]


@dataclass(frozen=True)
class Architecture:
    name: str
    stem: str = "stock"
    mean: ChannelValues = (0.485, 0.456, 0.406)
    std: ChannelValues = (0.229, 0.224, 0.225)
    size: Size | None = None
    """The input size, if tensors like position embeddings depend on it. See `with_input_size`."""
    module: nn.Module | None = field(default=None, repr=False)
    """The user's module, or the `GraphNetwork` that a ticket has in its place."""
    depth_ratio: float = 1.0
    """The fraction of the network's blocks that is kept."""
    code: UserCode | None = field(default=None, repr=False)
    """`module` in the form that workers receive, if a search names it."""
    channels: LayerChannels = ()
    """The layers from which channels have been removed."""

    def __post_init__(self) -> None:
        if self.module is None:
            _validate_library_name(self.name)
        if self.stem not in STEMS:
            raise InputError(f"model.stem: should be one of {', '.join(STEMS)}, not {self.stem!r}.")
        if self.depth_ratio != 1 and not self.is_truncatable:
            raise InputError(
                f"depth_ratio: {self.name} cannot be truncated to {self.depth_ratio:g}. Use 1, or "
                "a ResNet, or one of timm's MobileNets and EfficientNets."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"module": None} if self.code else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, module=state["code"].load() if state["code"] else state["module"])

    @classmethod
    def from_name(cls, name: str, stem: str = "stock") -> Self:
        """Return the architecture with the normalization that its pretrained weights expect."""
        architecture = cls(name, stem)
        if architecture.is_torchvision:
            return cls(name, stem, *get_normalization(name))
        try:
            config = timm.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise InputError(f"model.name: {error} See timm.list_pretrained().") from error
        if not config:
            return architecture
        mean, std = (cast(ChannelValues, values) for values in (config.mean, config.std))
        return cls(name, stem, mean, std)

    @property
    def is_torchvision(self) -> bool:
        return self.name.startswith(TORCHVISION_PREFIX)

    @property
    def has_layer_norm(self) -> bool:
        """Whether the model contains a `LayerNorm`, as transformers and ConvNeXts do."""
        return any(isinstance(module, nn.LayerNorm) for module in self._meta_model.modules())

    @property
    def is_truncatable(self) -> bool:
        return self.module is None and supports_truncation(self._meta_model)

    @property
    def linear_head_name(self) -> str | None:
        """The module name of the head, or None unless it is one linear layer with a bias."""
        heads = get_head_layers(self._meta_model)
        name, head = heads.popitem() if len(heads) == 1 else (None, None)
        return name if isinstance(head, nn.Linear) and head.bias is not None else None

    @property
    def head_widths(self) -> dict[str, int]:
        """The number of weights per class in each layer of the head, by state dict key."""
        heads = get_head_layers(self.shape_model)
        return {f"{name}.weight": head.weight.shape[1:].numel() for name, head in heads.items()}

    @property
    def shape_model(self) -> nn.Module:
        """A shared model, for reading the keys and shapes of the body and the head's inputs."""
        if self.module is not None:
            return self.module
        return _build_meta_model(
            Architecture(self.name, self.stem, depth_ratio=self.depth_ratio, channels=self.channels)
        )

    def find_truncated_output(self) -> str | None:
        """Return the name of the last module before the pooling, or None at the full depth."""
        return (
            None if self.depth_ratio == 1 else find_output_name(self._meta_model, self.depth_ratio)
        )

    def with_input_size(self, size: Size) -> Self:
        """Return the architecture for images of `size`. Most architectures do not depend on it."""
        return replace(self, size=size) if self._is_resizable else self

    def with_channels_of(self, weights: Weights) -> Self:
        """Return the architecture whose layers have as many channels as those of `weights`."""
        if self.module is not None:
            return self
        return replace(self, channels=read_layer_channels(self._meta_model, weights))

    def get_nearest_size(self, size: Size) -> Size:
        """Return the size nearest to `size` that the model accepts without ignoring any pixel."""
        if self.code:
            with self.use_code():
                return find_accepted_size(self.code.load(), size)
        config = getattr(self._meta_model, "pretrained_cfg", {})
        if not self._is_resizable and config.get("fixed_input_size"):
            return config["input_size"][1], config["input_size"][2]
        if not self._is_resizable:
            is_too_small = min(size) < _MIN_IMAGE_SIDE and not _is_valid_input_size(self, size)
            return (
                (max(size[0], _MIN_IMAGE_SIDE), max(size[1], _MIN_IMAGE_SIDE))
                if is_too_small
                else size
            )
        # The patch size of EfficientViT is one int.
        patch_side = to_2tuple(self._meta_model.patch_embed.patch_size)[0]
        height, width = (
            patch_side * max(_MIN_PATCHES_PER_SIDE, round(side / patch_side)) for side in size
        )
        return height, width

    def resize_weights(self, weights: Weights, size: Size) -> Weights:
        """Convert `weights` of this architecture to those of `with_input_size(size)`."""
        if self.with_input_size(size) == self:
            return weights
        model: Any = self.with_channels_of(weights).build_model(2)
        head_keys = get_head_keys(model)
        body = {key: value for key, value in weights.others.items() if key not in head_keys}
        model.load_state_dict(body, strict=False)
        model.set_input_size(img_size=size)
        resized = {key: value for key, value in model.state_dict().items() if key in body}
        return Weights(weights.layers, weights.others | resized)

    def compute_module_signature(self, size: Size) -> tuple[str, str] | None:
        """Return the `repr` of `module`, and a hash of its output, which reflects its code."""
        if self.module is None or self.code:
            return None
        image = torch.linspace(0, 1, 3 * size[0] * size[1]).view(1, 3, *size)
        with torch.no_grad():
            logits = copy.deepcopy(self.module).eval()(image).half()
        return repr(self.module), hashlib.sha256(logits.numpy()).hexdigest()

    def capture_graph(self, class_count: int, size: Size) -> Graph | None:
        """Return the graph that tickets store in place of `module`, if there is a module.

        Where that is impossible, a search is refused. The tickets of a chain need the module again.
        """
        if self.module is None:
            return None
        try:
            with self.use_code():
                return capture_module(self.module, self.name, class_count, size)
        except InputError:
            if self.code:
                raise
            return None

    def use_code(self) -> AbstractContextManager[None]:
        """Return a context for forward passes, which may import the user's other modules."""
        return use_user_code([self.code] if self.code else [])

    def build_model(self, class_count: int, seed: int = 0) -> nn.Module:
        """Build the model with random weights that depend only on `seed`."""
        with use_torch_seed(seed):
            model: Any
            if self.module is not None:
                model = copy_with_new_head(self.module, class_count)
            elif self.is_torchvision:
                model = build_torchvision_model(self.name, class_count)
            elif self.name == TINY_NETWORK:
                block: Any = BasicBlock
                model = ResNet(block, (1, 1, 1, 1), class_count, channels=(16, 32, 48, 64))
            else:
                model = timm.create_model(self.name, num_classes=class_count)
            if self.channels:
                shrink_layers(model, self.channels)
            if self.depth_ratio != 1:
                truncate_model(model, self.depth_ratio)
            if self.stem != "stock":
                self._replace_stem(model)
            if self.size:
                model.set_input_size(img_size=self.size)
        # Not persistent, so that the state dict has timm's keys and no others.
        for name, values in (("input_mean", self.mean), ("input_std", self.std)):
            model.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)
        model.register_forward_pre_hook(_normalize_input)
        return cast(nn.Module, model)

    def create_initial_weights(
        self, class_count: int, seed: int, body: Weights | None = None
    ) -> Weights:
        """Return random weights from `seed`. If `body` is given, only the head is random."""
        model = self.build_model(class_count, seed)
        if body is None and self.module is not None:
            reinitialize_parameters(model, seed)
        tensors, head_keys, layers = dict(model.state_dict()), get_head_keys(model), {}
        if body is not None:
            tensors |= {name: value for name, value in body.others.items() if name not in head_keys}
            layers = body.layers
        prunable = {name: tensors.pop(name) for name in get_prunable_weights(model)}
        return Weights(
            {n: layers.get(n) or MaskedTensor.from_tensor(w) for n, w in prunable.items()}, tensors
        )

    def validate_input_size(self, size: tuple[int, int]) -> None:
        if self.code:
            validate_module(self.code, size)
            return
        with self.translate_size_errors(size), torch.no_grad():
            self.with_input_size(size).build_model(2).eval()(torch.zeros(1, 3, *size))

    @contextmanager
    def translate_size_errors(self, size: tuple[int, int]) -> Iterator[None]:
        """Raise `InputError` if building or running the model at `size` fails in the block."""
        try:
            yield
        except (AssertionError, RuntimeError, ValueError, ZeroDivisionError) as error:
            raise InputError(
                f"size: {self.name} does not accept images of {size[0]}×{size[1]} ({error}). "
                "Set size to a value that it supports."
            ) from error

    @property
    def _meta_model(self) -> Any:
        """`shape_model` with the stock stem, and with every block and channel."""
        return (
            self.module if self.module is not None else _build_meta_model(Architecture(self.name))
        )

    @property
    def _is_resizable(self) -> bool:
        if self.module is not None or not hasattr(self._meta_model, "set_input_size"):
            return False
        return hasattr(getattr(self._meta_model, "patch_embed", None), "patch_size")

    def _replace_stem(self, model: nn.Module) -> None:
        if not isinstance(model, ResNet):
            raise InputError(
                f'model.stem: "{self.stem}" is for ResNets from timm, and {self.name} is not one. '
                'Use "stock".'
            )
        model.add_module("maxpool", nn.Identity())
        if self.stem == "3x3":
            conv = nn.Conv2d(3, len(model.get_parameter("bn1.weight")), 3, padding=1, bias=False)
            nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
            model.add_module("conv1", conv)


def _validate_library_name(name: str) -> None:
    if is_user_network(name):
        raise InputError(
            f'model.name: "{name}" is code of your own, which is imported only where a spec or an '
            "option of `lottery search` names it. In Python, pass the module itself."
        )
    if name.startswith(TORCHVISION_PREFIX):
        if name in (names := list_torchvision_networks()):
            return
        listing_call = "torchvision.models.list_models(torchvision.models)"
    # timm would fetch a name with a source prefix, such as "hf-hub:".
    elif name == TINY_NETWORK or (":" not in name and timm.is_model(name)):
        return
    else:
        names, listing_call = [TINY_NETWORK, *timm.list_models()], "timm.list_models()"
    matches = get_close_matches(name.lower(), names, n=1)
    remedy = f'Did you mean "{matches[0]}"?' if matches else f"See {listing_call}."
    raise InputError(f'model.name: there is no network "{name}". {remedy}')


def _normalize_input(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return (inputs[0] - model.get_buffer("input_mean")) / model.get_buffer("input_std")


@lru_cache(maxsize=64)
def _build_meta_model(architecture: Architecture) -> nn.Module:
    with use_meta_device():
        return architecture.build_model(2)


@cache
def _is_valid_input_size(architecture: Architecture, size: Size) -> bool:
    try:
        architecture.validate_input_size(size)
    except InputError:
        return False
    return True
