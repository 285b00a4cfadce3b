"""Construction of modules that have shapes and no values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FILL_FUNCTIONS = ("kaiming_normal_", "kaiming_uniform_", "normal_", "uniform_")


@contextmanager
def use_meta_device() -> Iterator[None]:
    """Create tensors on the meta device, and skip their random initialization.

    On that device, initialization runs in Python and imports SymPy, which takes a second.
    """
    with torch.device("meta"), _SkipInitialization():
        yield


class _SkipInitialization(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _FILL_FUNCTIONS:
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **kwargs)
