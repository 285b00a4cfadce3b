"""Traversing the code and the values that an object depends on, to hash them.

Comments, line numbers, file names and unused definitions do not enter the hash. An object of an
installed library enters it by name.
"""

import dis
import hashlib
import importlib.util
import linecache
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import CO_HAS_DOCSTRING
from itertools import takewhile
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from lottery.user_code.modules import is_local_package, list_local_modules
from lottery.user_code.serialization import REDUCERS

_PRIMITIVE_TYPES = (type(None), bool, int, float, complex, str)
_CLASS_METADATA = ("__doc__", "__firstlineno__")
"""The body of a class stores these, also if a function defines the class."""
_IGNORED_ATTRIBUTES = {
    *_CLASS_METADATA,
    *("__module__", "__dict__", "__weakref__", "__slotnames__"),
    *("__annotations__", "__annotations_cache__", "__annotate__", "__annotate_func__", "_abc_impl"),
    *("__builtins__", "__loader__", "__spec__", "__cached__", "__file__", "__path__"),
    "__warningregistry__",
}


class Dependencies:
    """Everything that `root` reaches through globals, closures, attributes and imports."""

    def __init__(self, root: object) -> None:
        self.sources: dict[str, list[str]] = {}
        """The lines of each file or notebook cell that defines a reached function."""
        self.imported_modules: dict[str, ModuleType] = {}
        """The local modules that a reached function imports when it is called."""
        self._local_modules, self._hash = list_local_modules(), hashlib.sha256()
        self._visited: dict[int, tuple[int, object]] = {}
        """By `id`, the order of the visit, and the object so that its `id` is not reused."""
        self._visit(root)
        if self._is_installed(root):  # Its name alone would hide an upgrade that changes it.
            self._visit(_read_module_source(root.__module__))
        self.digest = self._hash.hexdigest()

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in _PRIMITIVE_TYPES:
            self._hash.update(f"{value!r}\0".encode())
        elif kind in (bytes, bytearray):
            self._hash.update(b"%d bytes\0%b" % (len(value), value))
        elif kind is tuple:
            self._visit(f"{len(value)} items")
            for item in value:
                self._visit(item)
        elif kind in (set, frozenset):
            self._visit(("set", *sorted(value, key=repr)))
        elif id(value) in self._visited:
            self._visit(("visited", self._visited[id(value)][0]))
        else:
            self._visited[id(value)] = len(self._visited), value
            self._visit(self._list_parts(value))

    def _list_parts(self, value: Any) -> tuple[Any, ...]:
        """Return the values that determine the behaviour of `value`."""
        if type(value) is list:
            return "list", *value
        if type(value) is dict:
            return "dict", *value.items()
        if isinstance(value, ModuleType):
            is_local = self._is_local_module(value)
            return "module", value.__name__, *(_list_attributes(value) if is_local else ())
        if self._is_installed(value):
            return "installed", value.__module__, value.__qualname__
        if isinstance(value, type):
            return "class", type(value), value.__bases__, *_list_attributes(value)
        if isinstance(value, FunctionType):
            closure = tuple(value.__closure__ or ())
            code = tuple(self._iter_code_parts(value.__code__, value.__globals__))
            return "function", code, closure, value.__defaults__, value.__kwdefaults__, vars(value)
        if "__wrapped__" in getattr(value, "__dict__", ()):  # Caches and compilers have state.
            return type(value), value.__wrapped__
        if type(getattr(value, "__self__", None)).__name__ in ("Random", "RandomState"):
            return "random", value.__name__  # `from random import random` binds a global state.
        if isinstance(value, np.random.Generator) and _is_unseeded(value):
            return "random", type(value.bit_generator)  # Its state differs after every import.
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            # The pickle of a tensor contains its address.
            content = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return "tensor", str(value.dtype), tuple(value.shape), content.tobytes()
        reducer = REDUCERS.get(type(value))
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(parts, str):
            return "global", pickle.whichmodule(value, parts), parts  # type: ignore[attr-defined]
        return tuple(tuple(part) if isinstance(part, Iterator) else part for part in parts)

    def _is_local_module(self, module: ModuleType) -> bool:
        """An unpickled module is local too, although its package is not in `sys.modules`."""
        name = module.__name__
        return name in self._local_modules or name.partition(".")[0] not in sys.modules

    def _is_installed(self, value: Any) -> bool:
        """Return whether `value` is a function or a class that any node can import."""
        if not isinstance(value, type | FunctionType):
            return False
        if value.__module__ == "__main__" or value.__module__ in self._local_modules:
            return False
        found: Any = sys.modules.get(value.__module__)
        for name in value.__qualname__.split("."):
            found = getattr(found, name, None)
        return found is value or value.__module__ == "builtins"

    def _iter_code_parts(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
        if lines := linecache.getlines(code.co_filename):
            self.sources[code.co_filename] = lines
        self.sources.setdefault(code.co_filename, [])
        argument_count = code.co_argcount + code.co_kwonlyargcount
        yield code.co_argcount, code.co_varnames[:argument_count], code.co_flags & ~CO_HAS_DOCSTRING
        yield code.co_exceptiontable
        instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            operation, argument = instruction.opname, instruction.argval
            if isinstance(argument, CodeType):
                yield tuple(self._iter_code_parts(argument, namespace))
                continue
            following = instructions[(index + 1) % len(instructions)]
            if following.opname == "STORE_NAME" and following.argval in _CLASS_METADATA:
                continue
            yield operation, argument
            if operation in ("LOAD_GLOBAL", "LOAD_NAME") and argument in namespace:
                yield self._resolve_attributes(namespace[argument], instructions[index + 1 :])
            elif operation == "IMPORT_NAME":
                level, names = (previous.argval for previous in instructions[index - 2 : index])
                yield self._import_module("." * level + argument, names, namespace)

    def _resolve_attributes(self, value: Any, following: Sequence[dis.Instruction]) -> Any:
        """Return the attribute that is read from a local module, and not the whole module."""
        for instruction in takewhile(lambda i: i.opname == "LOAD_ATTR", following):
            if not (isinstance(value, ModuleType) and self._is_local_module(value)):
                break
            value = vars(value).get(instruction.argval, value)
        return value

    def _import_module(
        self, name: str, attributes: Sequence[str] | None, namespace: Mapping[str, Any]
    ) -> Any:
        """Run an import statement of a function if its module is local, and return its result."""
        try:
            name = importlib.util.resolve_name(name, namespace.get("__package__"))
            if not is_local_package(package := name.partition(".")[0]):
                return None
            module = __import__(name, fromlist=attributes or ())
        except ImportError:  # The function may handle it, or never reach the statement.
            return None
        self._local_modules = list_local_modules()
        self.imported_modules |= {
            n: m for n, m in self._local_modules.items() if n.partition(".")[0] == package
        }
        return tuple(getattr(module, n, None) for n in attributes) if attributes else module


def _list_attributes(owner: type | ModuleType) -> list[tuple[str, Any]]:
    """Return the attributes by name, as unpickling a class changes their order."""
    return [(n, vars(owner)[n]) for n in sorted(vars(owner).keys() - _IGNORED_ATTRIBUTES)]


def _is_unseeded(generator: np.random.Generator) -> bool:
    """Return whether `generator` has the operating system's 128 bits of entropy as its seed."""
    entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy.bit_length() > 64


def _read_module_source(name: str) -> str:
    with suppress(KeyError, AttributeError):
        return "".join(linecache.getlines(sys.modules[name].__file__ or ""))
    return ""
