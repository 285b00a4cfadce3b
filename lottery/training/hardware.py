"""Device selection, and the precision, memory layout and kernels that suit each device."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from lottery.data.pixels import Size
from lottery.training.norm_folding import fold_batch_norms


def select_device(device: str | torch.device | None) -> torch.device:
    """Return `device`, or by default a GPU if there is one that PyTorch can use."""
    if not device and torch.cuda.is_available() and (problem := diagnose_gpu()):
        warnings.warn(f"Training on the CPU. {problem}", stacklevel=1)
        return torch.device("cpu")
    return torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))


@cache
def diagnose_gpu() -> str | None:
    """Return why a kernel cannot run on the current GPU and what to install, or None if it can."""
    build = f"torch {torch.__version__}"
    if not torch.version.cuda and not torch.version.hip:
        return f"{build} is built without CUDA. Install a CUDA build of torch."
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        return (
            f"{build} cannot initialize CUDA {torch.version.cuda}: {str(error).splitlines()[0]} "
            "Update the NVIDIA driver, or install the build of torch for the CUDA version that "
            "nvidia-smi shows, such as cu126."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        major, minor = torch.cuda.get_device_capability()
        architecture, supported = f"sm_{major}{minor}", torch.cuda.get_arch_list()
        # A GPU also runs the kernels of lower minor versions, as an L4 (sm_89) does for sm_86.
        if any(f"sm_{major}{lower_minor}" in supported for lower_minor in range(minor + 1)):
            return f"{torch.cuda.get_device_name()} failed: {str(error).splitlines()[0]}"
        return (
            f"{build} has no kernels for the {torch.cuda.get_device_name()} ({architecture}), only "
            f"for {', '.join(supported)}. Install a build of torch that has: cu126 supports GPUs "
            "from sm_50."
        )
    return None


def get_gpu_memory(device: torch.device) -> float:
    """Return the bytes of `device` that this process may use: fewer if trials share it."""
    index = torch.cuda.current_device() if device.index is None else device.index
    total_bytes: int = torch.cuda.get_device_properties(index).total_memory
    return total_bytes * torch.cuda.get_per_process_memory_fraction(index)


def fits_on_device(device: torch.device, image_bytes: int) -> bool:
    """Return whether the images fit in a quarter of a GPU's memory, which leaves the steps room."""
    return device.type != "cuda" or image_bytes <= get_gpu_memory(device) / 4


def get_inference_batch_size(device: torch.device, size: Sequence[int]) -> int:
    """Return a batch size whose activations stay in a CPU's cache, or that fills a GPU."""
    pixel_count = min(2**23, get_gpu_memory(device) / 1024) if device.type == "cuda" else 2**19
    return max(1, int(pixel_count) // (size[0] * size[1]))


def select_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the fastest precision for training on `device`, or None for float32."""
    if has_native_bf16(device):
        return torch.bfloat16
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    return torch.float16 if has_tensor_cores else None


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is many times slower."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_strided_conv_on_one_pixel(model: nn.Module, size: Size) -> bool:
    """Return whether a strided convolution has an input whose height or width is 1.

    For such a convolution, oneDNN's bf16 gradients are uninitialized memory.
    """
    is_one_pixel = []

    def record_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        is_one_pixel.append(1 in inputs[0].shape[2:])

    strided = [m for m in model.modules() if isinstance(m, nn.Conv2d) and max(m.stride) > 1]
    with ExitStack() as hooks, torch.no_grad():
        for layer in strided:
            hooks.enter_context(layer.register_forward_pre_hook(record_input))
        model.eval()(torch.zeros(1, 3, *size))
    return any(is_one_pixel)


@contextmanager
def use_device(device: torch.device, *, exact: bool) -> Iterator[None]:
    """Make `device` current, with the fastest cuDNN kernels, or without TF32 if `exact`."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))  # Graphs use the current GPU.
            fast = not exact
            stack.enter_context(torch.backends.cudnn.flags(True, benchmark=fast, allow_tf32=fast))
        yield


@contextmanager
def fork_seeded_rng(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore their states on exit."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        # torch.manual_seed would also reseed every other GPU, whose state is not restored.
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def move_to_device(model: nn.Module, device: torch.device) -> nn.Module:
    """Move `model` to `device` in the fastest layout. Its state dict keys do not change."""
    if device.type == "cpu":
        fold_batch_norms(model)
    if device.type == "cpu" and not has_native_bf16(device):
        for layer in model.modules():
            if type(layer) is nn.Conv2d and PatchConv2d.supports_layer(layer):
                layer.__class__ = PatchConv2d
    moved: nn.Module = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return moved


def compute_input_positions(conv: nn.Conv2d, axis: int, side: int) -> NDArray[np.int64]:
    """Return the input index along `axis` for each output index and tap, or -1 in the padding."""
    taps, padding = np.arange(conv.kernel_size[axis]) * conv.dilation[axis], int(conv.padding[axis])
    positions = np.arange(-padding, side + padding - taps[-1], conv.stride[axis])[:, None] + taps
    return np.where((positions >= 0) & (positions < side), positions, -1)


class PatchConv2d(nn.Conv2d):
    """A wide 3×3 convolution that runs as one matrix product when its output is 2×2 or less.

    At that size, oneDNN spends longer reordering the weights at every step than convolving.
    """

    @staticmethod
    def supports_layer(layer: nn.Conv2d) -> bool:
        geometry = (
            layer.kernel_size,
            layer.padding,
            layer.dilation,
            layer.groups,
            layer.padding_mode,
        )
        return geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros") and layer.weight.numel() >= 2**18

    def forward(self, input: Tensor) -> Tensor:
        (height, width), (stride_y, stride_x) = input.shape[2:], self.stride
        if height > 2 * stride_y or width > 2 * stride_x:
            return super().forward(input)
        padded = F.pad(input.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        # With a single output row or column, some taps read only padding.
        top, left = int(height <= stride_y), int(width <= stride_x)
        bottom, right = 2 + (height > 1), 2 + (width > 1)
        taps = [
            padded[:, y : y + height : stride_y, x : x + width : stride_x]
            for y in range(top, bottom)
            for x in range(left, right)
        ]
        weight = self.weight.permute(0, 2, 3, 1)[:, top:bottom, left:right].flatten(1)
        return F.linear(torch.cat(taps, dim=3), weight, self.bias).permute(0, 3, 1, 2)
