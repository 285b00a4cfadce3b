"""An import of timm that omits TorchDynamo, for commands that only run a network."""

import importlib
import sys
from types import SimpleNamespace
from typing import Any

_DYNAMO_UTILS = "torch._dynamo.utils"
_OPTIONAL_MODULES = ("torch.nn.attention.flex_attention", "torch.nn.attention.varlen")


def import_timm_without_dynamo() -> None:
    """Import timm and torchvision in half of their usual time, unless either is imported already.

    They import TorchDynamo for a decorator, for one function and for two optional attention
    backends. The first two are deferred to their first call. The backends become unavailable to
    timm in this process, which is why only the commands call this, and not the library.
    """
    import torch

    if sys.modules.keys() & {"timm", "torchvision", "torch._dynamo"}:
        return
    modules: dict[str, Any] = sys.modules
    compiler: Any = torch.compiler
    disable, compiler.disable = compiler.disable, torch._compile._disable_dynamo
    modules[_DYNAMO_UTILS] = SimpleNamespace(is_compile_supported=_is_compile_supported)
    modules.update(dict.fromkeys(_OPTIONAL_MODULES))
    try:
        importlib.import_module("timm")
    finally:
        compiler.disable = disable
        for name in (_DYNAMO_UTILS, *_OPTIONAL_MODULES):
            del modules[name]


def _is_compile_supported(device_type: str) -> Any:
    return importlib.import_module(_DYNAMO_UTILS).is_compile_supported(device_type)
