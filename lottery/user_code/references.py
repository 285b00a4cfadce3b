"""References, which name the user's objects as `module:attribute`."""

import re
from functools import partial

_DOTTED_NAME = r"[^\W\d][\w.]*"
_IMPORTABLE_PATTERN = re.compile(rf"[\w.-]+:{_DOTTED_NAME}")
_REFERENCE_PATTERN = re.compile(r"[\w.-]+:[\w.<>]+(\([\w.,=+-]*\))?(#\d+)?")


def is_reference(value: object) -> bool:
    """Return whether `value` has the form `module:attribute`, or is from `create_reference`."""
    return isinstance(value, str) and bool(_REFERENCE_PATTERN.fullmatch(value))


def is_importable_reference(reference: str) -> bool:
    return bool(_IMPORTABLE_PATTERN.fullmatch(reference))


def create_reference(value: object) -> str:
    """Name `value`. An instance has its class's name, and a partial adds its numeric keywords."""
    if isinstance(value, partial):
        numbers = [f"{k}={v}" for k, v in value.keywords.items() if isinstance(v, int | float)]
        return f"{create_reference(value.func).partition('(')[0]}({','.join(numbers)})"
    is_named = isinstance(getattr(value, "__qualname__", None), str)
    named = value if is_named else type(value)
    name = named.__qualname__.rpartition("<locals>.")[2]  # type: ignore[attr-defined]
    return f"{getattr(named, '__module__', None) or '__main__'}:{name}{'' if is_named else '()'}"
