"""Pickling an object with the definitions that it uses from local modules."""

import functools
import io
import marshal
import sys
import threading
from collections import ChainMap
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from lottery.user_code.modules import list_local_modules

_IMPORT_ATTRIBUTES = {"__builtins__", "__loader__", "__spec__", "__cached__"}


def _create_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


REDUCERS: ChainMap[type, Callable[[Any], Any]] = ChainMap(
    {
        threading.Lock: lambda _: (_create_lock, (False,)),
        type(threading.RLock()): lambda _: (_create_lock, (True,)),
    },
    cloudpickle.Pickler.dispatch_table,
)
"""The pickled form by type. A lock, as Optuna's genetic samplers have, becomes a new one."""


def pickle_by_value(value: object) -> bytes:
    """Return a pickle that loads where the local modules, and `__main__`, cannot be imported."""
    modules, stream = list_local_modules(), io.BytesIO()
    registered = cloudpickle.list_registry_pickle_by_value()
    added = {module for module in modules.values() if module.__name__ not in registered}
    try:
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        _Pickler(stream).dump(value)
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Adds modules that import each other, and cached functions, to what cloudpickle supports."""

    dispatch_table = REDUCERS

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ModuleType) and _is_pickled_by_value(value.__name__):
            state = {k: v for k, v in vars(value).items() if k not in _IMPORT_ATTRIBUTES}
            return _create_module, (value.__name__,), state
        is_cached = isinstance(value, functools._lru_cache_wrapper)
        if is_cached and (value.__module__ == "__main__" or _is_pickled_by_value(value.__module__)):
            return _cache_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _is_pickled_by_value(module_name: str) -> bool:
    """A module that was itself unpickled is not in `sys.modules`."""
    return (
        module_name in cloudpickle.list_registry_pickle_by_value() or module_name not in sys.modules
    )


def _create_module(name: str) -> ModuleType:
    return ModuleType(name)


def _cache_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
