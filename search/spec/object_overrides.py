"""Passing the objects among the overrides of `find_tickets` to the process that runs the search."""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from itertools import count
from pathlib import Path
from typing import Any

from lottery.errors import InputError
from lottery.user_code import UserCode, create_reference, write_user_code
from search.spec.user_code import CODE_KEYS, CODE_VARIABLE, PATH_VARIABLE


@contextmanager
def share_objects(
    overrides: Mapping[str, object],
) -> Iterator[tuple[dict[str, object], dict[str, str]]]:
    """Yield `overrides` with references for its objects, and the environment that resolves them."""
    codes: dict[str, UserCode] = {}
    values = {key: _replace_objects(key, value, codes) for key, value in overrides.items()}
    prefixes = sys.prefix, sys.base_prefix
    directories = [str(Path(d).resolve()) for d in sys.path if not str(d).startswith(prefixes)]
    with tempfile.TemporaryDirectory() as directory:
        write_user_code(path := Path(directory, "code.pickle"), codes)
        yield values, {CODE_VARIABLE: str(path), PATH_VARIABLE: os.pathsep.join(directories)}


def _replace_objects(key: str, value: Any, codes: dict[str, UserCode]) -> object:
    """Return `value` with a reference for each object, and add the object to `codes`."""
    if isinstance(value, Mapping):
        return {name: _replace_objects(f"{key}.{name}", v, codes) for name, v in value.items()}
    if key not in CODE_KEYS:
        return value
    if isinstance(value, list | tuple):
        return [_replace_objects(key, item, codes) for item in value]
    if isinstance(value, str) and value.startswith("__main__:"):
        try:
            found = reduce(getattr, value.partition(":")[2].split("."), sys.modules["__main__"])
        except AttributeError as error:
            raise InputError(f"{key}: {value} is not defined.") from error
        return _add_object(found, value, codes)
    if value is None or isinstance(value, str | int | float) or hasattr(value, "tolist"):
        return value
    return _add_object(value, create_reference(value), codes)


def _add_object(value: object, name: str, codes: dict[str, UserCode]) -> str:
    """Add `value` to `codes` and return its reference. Objects of the same name are numbered."""
    for number in count(1):
        code = UserCode.from_object(value, name if number == 1 else f"{name}#{number}")
        if codes.setdefault(code.reference, code) == code:
            break
    return code.reference
