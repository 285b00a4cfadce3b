import importlib.util

import numba

from lottery.training.numba_kernels import compile_kernel


def import_function(directory, value):
    """Return a function of an unchanging file, whose result is the global `value`."""
    path = directory / "kernel.py"
    if not path.exists():
        path.write_text("def get_value():\n    return VALUE\n")
    spec = importlib.util.spec_from_file_location("kernel", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.VALUE = value
    return module.get_value


def test_a_cached_kernel_is_reused_until_a_dependency_changes(tmp_path):
    dependency, results = tmp_path / "dependency.py", []
    for value, text in enumerate(["old", "old", "new"]):
        dependency.write_text(text)
        results.append(compile_kernel(dependency)(import_function(tmp_path, value))())
    assert results == [0, 0, 2]


def test_a_kernel_runs_without_a_writable_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    assert compile_kernel()(import_function(tmp_path, 7))() == 7
