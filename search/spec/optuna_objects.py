"""Creating the Optuna sampler and pruner that a spec names."""

import inspect
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler

from lottery.errors import InputError
from lottery.user_code import UserCode, UserCodeError


def create_sampler(code: UserCode, seed: int) -> BaseSampler:
    """Return the sampler. A class or function with a parameter `seed` receives `seed`."""
    sampler: BaseSampler = _create_instance(code, BaseSampler, {"seed": seed})
    return sampler


def create_pruner(code: UserCode) -> BasePruner:
    pruner: BasePruner = _create_instance(code, BasePruner, {})
    return pruner


@contextmanager
def translate_errors(code: UserCode) -> Iterator[None]:
    """Attribute any exception of the block to the sampler or pruner `code`."""
    try:
        yield
    except Exception as error:
        raise UserCodeError.from_exception(code.reference, error) from error


def _create_instance(code: UserCode, base: type, optional_arguments: dict[str, Any]) -> Any:
    value = code.load()
    if isinstance(value, base):
        return value
    if callable(value) and (not isinstance(value, type) or issubclass(value, base)):
        names = inspect.signature(value).parameters.keys() & optional_arguments.keys()
        value = code.call(**{name: optional_arguments[name] for name in names})
    if not isinstance(value, base):
        raise InputError(
            f"{code.reference} should be a subclass of Optuna's {base.__name__}, an instance, or a "
            f"function that returns one, not {reprlib.repr(value)}."
        )
    return value
