"""The keys of a spec that may name the user's code, and importing that code."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from lottery.errors import InputError
from lottery.pruning import METHOD_SETTINGS, validate_method_signature
from lottery.user_code import UserCode, is_reference, read_user_code
from search.spec.optuna_objects import create_pruner, create_sampler
from search.spec.schema import Spec, flatten_table

CODE_VARIABLE = "LOTTERY_USER_CODE"
"""The environment variable with the path of objects that the calling process has serialized."""
PATH_VARIABLE = "LOTTERY_USER_PATH"
"""The environment variable with the directories that the calling process imports from."""
CODE_KEYS = (
    *(f"space.{setting}" for setting in METHOD_SETTINGS),
    *("space.network", "model.name", "search.sampler", "search.pruner"),
)


def iter_references(spec: Spec) -> Iterator[tuple[str, str]]:
    """Yield the key and the reference of each of the user's objects that `spec` names."""
    values = dict(flatten_table(spec.model_dump(include={"space", "model", "search"})))
    for key in CODE_KEYS:
        entry = values.get(key)
        for value in entry if isinstance(entry, list) else [entry]:
            if is_reference(value) and not str(value).startswith("torchvision:"):
                yield key, str(value)


def import_user_code(spec: Spec, directories: Sequence[Path]) -> dict[str, UserCode]:
    """Return the objects that `spec` names, by reference. This runs the user's modules."""
    path = os.environ.get(CODE_VARIABLE)
    provided, codes = read_user_code(Path(path)) if path else {}, {}
    inherited = os.environ.get(PATH_VARIABLE, "").split(os.pathsep)
    directories = [*directories, *map(Path, filter(None, inherited))]
    for key, reference in iter_references(spec):
        try:
            if reference not in provided:
                provided[reference] = UserCode.from_reference(reference, directories)
            codes[reference] = code = provided[reference]
            if (setting := key.removeprefix("space.")) in METHOD_SETTINGS:
                validate_method_signature(setting, code)
            elif key == "search.sampler":
                create_sampler(code, seed=0)
            elif key == "search.pruner":
                create_pruner(code)
        except InputError as error:
            raise InputError(f"{key}: {error}") from error
    return codes


def list_worker_references(spec: Spec) -> set[str]:
    """Return the references that stages depend on: all but the sampler and the pruner."""
    return {name for key, name in iter_references(spec) if not key.startswith("search.")}
