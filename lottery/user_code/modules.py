"""Local modules: those that are not installed, and that another node therefore lacks."""

import importlib.util
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import invalidate_caches
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

_OWN_PACKAGES = {"lottery", "search"}
"""A search sends these to its workers, wherever they are installed."""
_INSTALLATION_DIRECTORIES = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def list_local_modules() -> dict[str, ModuleType]:
    """Return the imported local modules. A package with compiled code cannot be sent."""
    modules = {n: m for n, m in sys.modules.copy().items() if isinstance(m, ModuleType)}
    packages = {name for name in modules if "." not in name and is_local_package(name)}
    modules = {n: m for n, m in modules.items() if n.partition(".")[0] in packages}
    compiled = {
        name.partition(".")[0]
        for name, module in modules.items()
        if str(vars(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
    }
    return {n: m for n, m in modules.items() if n.partition(".")[0] not in compiled}


def is_local_package(name: str) -> bool:
    """Return whether the top-level module `name` exists outside the installed libraries."""
    if name in _OWN_PACKAGES or name in ("__main__", "__mp_main__"):
        return False
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # The module was created at run time.
        return False
    if spec is None:
        return False
    locations = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(
        _INSTALLATION_DIRECTORIES.isdisjoint(path.parts)
        and not path.is_relative_to(_STANDARD_LIBRARY)
        for path in map(Path, filter(None, locations))
    )


@contextmanager
def import_from_directories(directories: Sequence[Path]) -> Iterator[None]:
    """Search `directories` first for imports, and forget the new local modules afterwards.

    Objects from a forgotten module are always pickled by value, by Ray too.
    """
    path, known_names, setting = sys.path.copy(), set(sys.modules), sys.dont_write_bytecode
    sys.path[:0] = map(str, directories)
    sys.dont_write_bytecode = True  # Cached bytecode misses an edit within the same second.
    invalidate_caches()
    try:
        yield
    finally:
        for name in list_local_modules().keys() - known_names:
            del sys.modules[name]
        sys.path[:], sys.dont_write_bytecode = path, setting


@contextmanager
def provide_modules(modules: Mapping[str, ModuleType]) -> Iterator[None]:
    """Make `modules` importable within the block, unless they already are imported."""
    added = {name: module for name, module in modules.items() if name not in sys.modules}
    sys.modules.update(added)
    try:
        yield
    finally:
        for name in added:
            sys.modules.pop(name, None)
