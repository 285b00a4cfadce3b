"""An object of the user's, in a form that runs in any process and that stage keys can name."""

import importlib
import linecache
import pickle
import re
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from lottery.errors import InputError
from lottery.user_code.modules import import_from_directories, provide_modules
from lottery.user_code.references import create_reference, is_importable_reference

_INTERNAL_PACKAGES = ("lottery", "search", "importlib")
"""The frames of these packages are omitted from the start of a user's traceback."""


class UserCodeError(InputError):
    """The user's code raised an exception. The message is one line, followed by its traceback."""

    @classmethod
    def from_exception(cls, subject: str, error: BaseException) -> Self:
        entry = error.__traceback__
        while entry and _is_internal(entry.tb_frame.f_globals):
            entry = entry.tb_next
        text = "".join(traceback.format_exception(type(error), error, entry)).rstrip()
        return cls(f"{subject} raised {type(error).__name__}.\n{text}")


@dataclass(frozen=True, kw_only=True)
class UserCode:
    """One function, class or instance, with the definitions that it uses from local modules."""

    reference: str
    """The name that specs, runs and tickets store: usually `module:attribute`."""
    digest: str
    """The hash of the code and the values that the object depends on."""
    payload: bytes = field(repr=False, compare=False)
    """The pickle of the object, and of the modules that it imports when it is called."""
    sources: Mapping[str, list[str]] = field(repr=False, compare=False)
    """The lines of its source files, for tracebacks on nodes that lack them."""

    @classmethod
    def from_reference(cls, reference: str, directories: Sequence[Path] = ()) -> Self:
        """Import `reference` from the first of `directories` that has it, or from `sys.path`."""
        with import_from_directories(directories):
            return cls._capture_object(_import_object(reference, directories), reference)[0]

    @classmethod
    def from_object(cls, value: object, reference: str | None = None) -> Self:
        code, modules = cls._capture_object(value, reference or create_reference(value))
        vars(code)["_content"] = value, modules  # Unpickling here would redefine its classes.
        return code

    @classmethod
    def _capture_object(cls, value: object, reference: str) -> tuple[Self, dict[str, ModuleType]]:
        from lottery.user_code.dependencies import Dependencies
        from lottery.user_code.serialization import pickle_by_value

        try:
            dependencies = Dependencies(value)
            payload = pickle_by_value((value, dependencies.imported_modules))
        except Exception as error:
            raise InputError(
                f"{reference} cannot be sent to workers: {type(error).__name__}: {error}. Create "
                "objects such as open files and generators inside the function that uses them."
            ) from error
        digest, sources = dependencies.digest, dependencies.sources
        code = cls(reference=reference, digest=digest, payload=payload, sources=sources)
        return code, dependencies.imported_modules

    def with_result(self, value: object, digest_source: object) -> Self:
        """Wrap `value`, which this code created. Its digest adds `digest_source`."""
        from lottery.user_code.dependencies import Dependencies
        from lottery.user_code.serialization import pickle_by_value

        content = value, self._content[1]
        digest = Dependencies((self.digest, digest_source)).digest
        code = replace(self, digest=digest, payload=pickle_by_value(content))
        vars(code)["_content"] = content
        return code

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_content"}

    @cached_property
    def _content(self) -> tuple[Any, dict[str, ModuleType]]:
        for name, lines in self.sources.items():
            # An entry without a modification time is never compared with a file.
            linecache.cache[name] = sum(map(len, lines)), None, lines, name
        try:
            content: tuple[Any, dict[str, ModuleType]] = pickle.loads(self.payload)
        except ImportError as error:
            raise InputError(
                f"{self.reference} needs a library that this node lacks: {error}. Install it on "
                "every node."
            ) from error
        return content

    def load(self) -> Any:
        """Return the object. Each process unpickles it once."""
        return self._content[0]

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        """Call the object, and raise `UserCodeError` if it raises an exception."""
        function, modules = self._content
        try:
            with provide_modules(modules):
                return function(*arguments, **keywords)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise UserCodeError.from_exception(self.reference, error) from error


@contextmanager
def use_user_code(codes: Collection[UserCode]) -> Iterator[None]:
    """Support calls of `codes` that do not go through `UserCode.call`, such as a forward pass.

    An exception that they raise, or a library that they call, becomes a `UserCodeError`.
    """
    with ExitStack() as stack:
        for code in codes:
            stack.enter_context(provide_modules(code._content[1]))
        try:
            yield
        except InputError, MemoryError:
            raise
        except Exception as error:
            for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
                if _is_internal(frame.f_globals) or type(error).__name__ == "OutOfMemoryError":
                    break
                for code in codes:
                    if frame.f_code.co_filename in code.sources:
                        raise UserCodeError.from_exception(code.reference, error) from error
            raise


def write_user_code(path: Path, codes: Mapping[str, UserCode]) -> None:
    """Write `codes` for another process of the same search. No run directory has such a file."""
    path.write_bytes(pickle.dumps(dict(codes)))


def read_user_code(path: Path) -> dict[str, UserCode]:
    return dict(pickle.loads(path.read_bytes()))


def _import_object(reference: str, directories: Sequence[Path]) -> Any:
    module_name, _, attribute = reference.partition(":")
    if module_name == "__main__" or not is_importable_reference(reference):
        raise InputError(
            f"{reference} cannot be imported. Pass the object itself in the overrides of "
            "find_tickets, or define it in a file and write module:attribute."
        )
    if module_name.endswith(".py"):
        raise InputError(f"write {module_name.removesuffix('.py')}:{attribute}, without .py.")
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        missing_name = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing_name and re.match(rf"{re.escape(missing_name)}(\.|$)", module_name):
            locations = "".join(f"in {path}, " for path in dict.fromkeys(directories))
            raise InputError(
                f"there is no module {module_name} {locations}on PYTHONPATH or installed."
            ) from error
        raise UserCodeError.from_exception(f"importing {module_name}", error) from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError as error:
        origin = getattr(module, "__file__", None) or module_name
        raise InputError(f"{origin} has no attribute {attribute}.") from error


def _is_internal(namespace: Mapping[str, Any]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] in _INTERNAL_PACKAGES
