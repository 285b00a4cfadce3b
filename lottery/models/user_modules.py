"""Creating a module from the user's code, and checking that chains can train and store it."""

import copy
import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from lottery.data.pixels import Size
from lottery.errors import InputError
from lottery.models.aliases import find_aliases
from lottery.models.graph.capture import capture_graph
from lottery.models.graph.schema import Graph
from lottery.models.layers import (
    copy_with_new_head,
    get_head_layers,
    get_prunable_weights,
    get_weighted_layers,
)
from lottery.models.library_output import suppress_library_output
from lottery.user_code import UserCode, UserCodeError, use_user_code
from lottery.user_code.randomness import use_torch_seed

_RESERVED_NAMES = ("input_mean", "input_std", "classes", "transform")
"""The attributes that `Architecture.build_model` and `Ticket.model` set."""
_PROBE_SIDES = (32, 28, 16, 8, 64, 96, 128, 160, 224)
_LIBRARY_PACKAGES = ("torch", "lottery", "contextlib", "sympy")


def create_module(code: UserCode) -> nn.Module:
    """Return the instance that `code` is or returns. Its random weights are the same each time."""
    module = code.load()
    if callable(module) and not isinstance(module, nn.Module):
        try:
            inspect.signature(module).bind()
        except TypeError as error:
            raise InputError(
                f"{code.reference} is called without arguments, and is {error}. Give it a default: "
                "the number of classes does not matter, as the head is replaced."
            ) from error
        with use_torch_seed(0):
            module = code.call()
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{code.reference} gives a {type(module).__name__}. A network is an nn.Module, or a "
            "function or a class that returns one."
        )
    for name in _RESERVED_NAMES:
        if isinstance(getattr(module, name, None), nn.Module | Tensor):
            raise InputError(
                f"{code.reference} has `{name}`, which a ticket's model sets. Rename it."
            )
    return module


def prepare_module(module: nn.Module, subject: str) -> nn.Module:
    """Return a copy that chains can train. Raise `InputError` if they cannot prune `module`."""
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise InputError(f"{subject} has lazy layers without weights. Run one batch through it.")
    if not get_prunable_weights(module):
        raise InputError(
            f"{subject} has no prunable layer. It needs a Conv2d or Linear layer as its head, and "
            "at least one more before the head."
        )
    aliases, parameters = find_aliases(module), dict(module.named_parameters())
    for key in get_weighted_layers(module):
        if key not in parameters:
            cause = f"is tied to {aliases[key]}" if key in aliases else "is computed, not stored"
            raise InputError(
                f"{subject}: {key} {cause}, so it cannot be pruned. Give each layer a plain weight "
                "of its own."
            )
    module = copy.deepcopy(module).cpu().float()
    _support_channels_last(module)
    return module


def _support_channels_last(module: nn.Module) -> None:
    """Keep the feature maps of `module` contiguous, unless it runs in the layout of training.

    The usual `x.view(len(x), -1)` fails on a map whose channels are last.
    """
    probe: Any = copy.deepcopy(module)
    images = _find_accepted_images(probe)
    probe.to(memory_format=torch.channels_last)
    if images is None or _run_or_none(probe, images.to(memory_format=torch.channels_last)) is None:
        module.register_forward_pre_hook(_make_input_contiguous)
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                layer.register_forward_hook(_make_output_contiguous)


def validate_module(code: UserCode, size: Size) -> None:
    """Raise `InputError` unless the module `code` trains and predicts at `size`, with any head."""
    module = code.load()
    with _translate_module_errors(code, size):
        outputs = _run_in_both_modes(copy.deepcopy(module), size)
    for output in outputs:
        if not (isinstance(output, Tensor) and output.ndim == 2 and len(output) == 2):
            found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"{code.reference} should return one tensor of images × classes, in training and "
                f"in eval mode. For 2 images of {size[0]}×{size[1]} it returns {found}."
            )
    class_count = outputs[0].shape[1] + 1
    with suppress(Exception), use_user_code([code]):
        outputs = _run_in_both_modes(copy_with_new_head(module, class_count), size)
    if any(getattr(output, "shape", None) != (2, class_count) for output in outputs):
        head = next(iter(get_head_layers(module)), "")
        raise InputError(
            f"{code.reference}: its head is taken to be `{head}`, but that layer's outputs are "
            "not the logits. Define the head last, or return it from a method `get_classifier`."
        )


@contextmanager
def _translate_module_errors(code: UserCode, size: Size) -> Iterator[None]:
    """Raise `UserCodeError` if a forward or a backward pass at `size` fails in the block."""
    try:
        with use_user_code([code]):
            yield
    except Exception as caught:
        error = caught.__cause__ if isinstance(caught, UserCodeError) else caught
        assert error is not None
        entry = error.__traceback__
        while entry and _is_library_frame(entry.tb_frame):
            entry = entry.tb_next
        subject = f"{code.reference}, on images of {size[0]}×{size[1]} (see target.size),"
        raise UserCodeError.from_exception(subject, error.with_traceback(entry)) from error


def find_accepted_size(module: nn.Module, size: Size) -> Size:
    """Return `size`, or a usual size if `module` accepts that one and not `size`."""
    images = _find_accepted_images(copy.deepcopy(module), size)
    return size if images is None else (images.shape[2], images.shape[3])


def has_linear_output(module: nn.Module) -> bool:
    """Return whether `module` ranks classes as one call of its head does."""
    with use_torch_seed(0):
        model, calls = copy_with_new_head(module, 8), list[Tensor]()
    for head in get_head_layers(model).values():
        head.register_forward_hook(lambda head, inputs, output: calls.append(output.clone()))
    images = _find_accepted_images(model)
    calls.clear()
    logits = None if images is None else _run_or_none(model, images)
    return len(calls) == 1 and logits is not None and calls[0].argsort().equal(logits.argsort())


@lru_cache(maxsize=32)
def capture_module(module: nn.Module, subject: str, class_count: int, size: Size) -> Graph:
    """Return the graph of `module` with a head for `class_count` classes, or raise `InputError`."""
    try:
        with use_torch_seed(0), suppress_library_output():
            return capture_graph(copy_with_new_head(module, class_count), size)
    except Exception as error:  # The exporter has many exception types, and passes on the user's.
        raise InputError(
            f"{subject} cannot be stored in a ticket, which holds a graph and no code: "
            f"{_describe_capture_error(error)}\nIn eval mode, `forward` must take any batch size, "
            "be deterministic, use standard torch operators, and not branch on a tensor's values."
        ) from error


def _is_library_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARY_PACKAGES


def _describe_capture_error(error: Exception) -> str:
    """Return the first line of `error`, and the user's innermost frame if there is one."""
    frames = [
        (frame, line_number)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if not _is_library_frame(frame)
    ]
    cause = str(error).strip().partition("\n")[0]
    return "\n".join([cause, *traceback.StackSummary.extract(frames[-1:]).format()]).rstrip()


def _find_accepted_images(model: nn.Module, *preferred_sizes: Size) -> Tensor | None:
    """Return contiguous images of the first preferred or usual size that `model` accepts."""
    sizes = [*preferred_sizes, *((side, side) for side in _PROBE_SIDES)]
    batches = (_create_images(size).contiguous() for size in sizes)
    return next((images for images in batches if _run_or_none(model, images) is not None), None)


@torch.no_grad()
def _run_or_none(model: nn.Module, images: Tensor) -> Tensor | None:
    """Return a row of outputs for each image, or None. `validate_module` reports any cause."""
    with suppress(Exception):
        outputs: Tensor = model.eval()(images)
        return outputs if outputs.shape[0] == len(images) else None
    return None


def _make_input_contiguous(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].contiguous()


def _make_output_contiguous(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return output.contiguous()


def _run_in_both_modes(model: nn.Module, size: Size) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        outputs = [model.requires_grad_().train()(_create_images(size))]
        if isinstance(outputs[0], Tensor):
            outputs[0].sum().backward()
        return [*outputs, model.eval()(_create_images(size))]


def _create_images(size: Size) -> Tensor:
    images = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))
    return images.contiguous(memory_format=torch.channels_last)
