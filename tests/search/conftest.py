"""One finished search on the real Ray, which all xdist workers share and no test may modify."""

import os
import pickle
import tempfile

import pytest
from filelock import FileLock

from tests.support.commands import get_private_ray_environment, run_lottery
from tests.support.sample_search import TRIALS, write_workspace


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """The temporary directory of this pytest invocation, which contains every worker's."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def workspace(shared_directory):
    """A working directory with images, a spec, and a module that must not shadow `search`."""
    directory = shared_directory / "workspace"
    with FileLock(shared_directory / "workspace.lock"):
        if not directory.exists():
            write_workspace(directory)
            (directory / "search.py").write_text("raise SystemExit('shadowed the package')")
    return directory


@pytest.fixture(scope="session")
def search_process(shared_directory, workspace):
    """The completed `lottery search` process. Its stage cache is `shared_directory/cache`."""
    path = shared_directory / "search.pickle"
    with FileLock(shared_directory / "search.lock"):
        if not path.exists():
            options = {"cwd": workspace, "env": get_private_ray_environment(shared_directory)}
            process = run_lottery("search", "spec.toml", "--trials", TRIALS, **options)
            path.write_bytes(pickle.dumps(process))
    return pickle.loads(path.read_bytes())


@pytest.fixture(scope="session")
def run(workspace, search_process):
    """The run directory of the finished search."""
    return workspace / "results" / "spec"


@pytest.fixture
def ray_tmpdir():
    """A value for RAY_TMPDIR. Pytest's temporary paths are too long for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield directory
