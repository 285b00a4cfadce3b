"""Parsing a spec file, a preset or a data path, with `--set` overrides, into a validated spec."""

import copy
import posixpath
import re
import shlex
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lottery.data import NAMED_DATASETS, describe_data_sources, find_data_source
from lottery.errors import InputError
from lottery.records import format_validation_error
from lottery.storage import RemotePath, expand_user, fetch_file, is_uri
from search.formatting import escape_unprintable
from search.run_layout import SPEC_FILE, is_run_directory
from search.spec.schema import DEFAULT_SPACE, Spec
from search.spec.space import Space
from search.spec.user_code import import_user_code

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}

_BOOLEANS = {"true": True, "false": False}

# The keys that hold a path, and the reserved names that each accepts instead of a path.
_PATH_KEYS = {
    ("target", "data"): NAMED_DATASETS,
    ("source", "data"): NAMED_DATASETS,
    ("model", "weights"): ("imagenet", "none"),
    ("update", "ticket"): (),
}

# In double quotes, TOML reads the start of a Windows path component such as \new as an escape.
_TOML_ESCAPES = str.maketrans({"\b": r"\b", "\t": r"\t", "\n": r"\n", "\f": r"\f", "\r": r"\r"})


def read_spec(
    location: str,
    overrides: Sequence[str] = (),
    budget: dict[str, Any] | None = None,
    *,
    require_data: bool = True,
) -> Spec:
    """Return the spec for `location`: a data source, a spec file or a preset.

    Each of `overrides` is KEY=VALUE. A non-empty `budget` replaces the whole `[budget]` table.
    Without `require_data`, a preset may leave its data unspecified. The user's code that the spec
    names is imported.
    """
    path, code_directories = _locate_input(location), [Path.cwd()]
    if is_uri(location) and path.suffix == ".toml":
        table = _read_toml(fetch_file(location))
        _resolve_paths(table, RemotePath.parse_uri(location).parent)
    elif not is_uri(location) and path.is_file() and not find_data_source(str(path)):
        table = _read_toml(path)
        _resolve_paths(table, path.parent)
        code_directories.insert(0, path.parent.resolve())
    else:
        table = {"target": {"data": location}}
    for override in overrides:
        _apply_override(table, override)
    _resolve_paths(table, Path.cwd())
    for role in () if require_data else {"target"} | table.keys() & {"source"}:
        if isinstance(table.setdefault(role, {}), dict):
            table[role].setdefault("data", "unspecified")
    try:
        spec = Spec.model_validate(table | ({"budget": budget} if budget else {}))
    except ValidationError as error:
        raise InputError(format_validation_error(error)) from error
    Space(spec.space).validate_for_spec(spec)
    return spec.with_user_code(import_user_code(spec, code_directories))


def get_default_run_directory(location: str) -> Path:
    path = _locate_input(location)
    return Path("results", path.stem if path.is_file() or is_uri(location) else path.resolve().name)


def iter_path_entries(table: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the table and the key of each value of a parsed spec that is a path or a URI."""
    for (section, key), reserved_names in _PATH_KEYS.items():
        if (text := table.get(section, {}).get(key)) and text not in reserved_names:
            yield table[section], key


def _locate_input(location: str) -> Path:
    """Return the path of `location`. A preset takes precedence over a run of the same name."""
    if is_uri(location):
        return RemotePath.parse_uri(location).local_copy
    path = expand_user(location)
    is_run = is_run_directory(path)
    if location in PRESETS and (is_run or not path.exists()):
        return PRESETS[location]
    if is_run:
        command = shlex.join(["lottery", "search", str(path / SPEC_FILE), "--out", str(path)])
        raise InputError(f"{location} is a run directory, not data. To resume it: {command}")
    if not (path.is_file() or find_data_source(location)):
        raise InputError(
            f"{location} does not exist. Give a spec file, a preset ({', '.join(PRESETS)}), "
            f"{describe_data_sources()}."
        )
    return path


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text. Give a spec file in UTF-8, {describe_data_sources()}."
        ) from error
    except tomllib.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1].strip()
        remedy = (
            "In double quotes a backslash starts an escape: write paths with forward slashes."
            if "\\" in line
            else 'Write key = value, with text in straight quotes, as in data = "leaves".'
        )
        quoted = f"\n  {escape_unprintable(line[:200])}" if line else ""
        raise InputError(f"{path} is not a TOML spec: {error}. {remedy}{quoted}") from error
    except ValueError as error:  # An integer with more digits than Python converts.
        raise InputError(f"{path} has a number that is too large: {error}") from error


def _apply_override(table: dict[str, Any], override: str) -> None:
    key, separator, text = (part.strip() for part in override.partition("="))
    if not (key and separator and text):
        raise InputError(f'--set takes KEY=VALUE, as in train.epochs=5, not "{override}".')
    *parent_keys, last_key = key.split(".")
    value = _parse_override_value(key, text)
    if (*parent_keys, last_key) in _PATH_KEYS and not isinstance(value, str):
        value = text  # A directory may be named 2024.
    defaults: Any = {"space": DEFAULT_SPACE}
    for depth, parent_key in enumerate(parent_keys):
        # Setting one bound of a default range keeps its other keys.
        defaults = defaults.get(parent_key, {})
        table = table.setdefault(parent_key, copy.deepcopy(defaults) if depth else {})
        if not isinstance(table, dict):
            raise InputError(f"{key}: {parent_key} is not a table. Set {parent_key} as a whole.")
    table[last_key] = value


def _parse_override_value(key: str, text: str) -> Any:
    """Parse `text` as a TOML value, a Python-style boolean or fraction, or a bare string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError as error:
        if text[0] in "[{":
            raise InputError(
                f"{key}: {text} is not a TOML list or table. Its strings need quotes that the "
                'shell does not remove, as in \'space.freeze=["zero", "trend"]\'.'
            ) from error
        return _BOOLEANS.get(text.lower(), float(text) if re.fullmatch(r"\.\d+", text) else text)


def _resolve_paths(table: dict[str, Any], base_directory: Path | RemotePath) -> None:
    """Make every path in `table` absolute, in place."""
    for (section, key), reserved_names in _PATH_KEYS.items():
        text = table[section].get(key) if isinstance(table.get(section), dict) else None
        if not (isinstance(text, str) and text):
            continue
        if is_uri(text):
            table[section][key] = str(RemotePath.parse_uri(text))
            continue
        if isinstance(base_directory, RemotePath):
            if text not in reserved_names and not expand_user(text).is_absolute():
                object_key = posixpath.normpath(f"/{base_directory.key}/{text}").lstrip("/")
                table[section][key] = str(replace(base_directory, key=object_key))
            continue
        path = base_directory / expand_user(text)
        if not path.exists() and "\\" in (typed_text := text.translate(_TOML_ESCAPES)):
            path = base_directory / expand_user(typed_text.replace("\\", "/"))
            if not path.exists():
                raise InputError(
                    f"{section}.{key}: {typed_text} does not exist, also with each backslash read "
                    f"as a separator ({path}). Write the path with forward slashes."
                )
        if text not in reserved_names or (key == "data" and path.is_dir()):
            table[section][key] = str(path.resolve())
