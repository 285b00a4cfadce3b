import compileall
import os
import zlib

import pytest

from tests.support.seeds import SEED

os.environ["HF_HUB_OFFLINE"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("PYTHONHASHSEED", str(SEED))  # For xdist workers and child processes.
os.environ["OMP_NUM_THREADS"] = "1"  # Each xdist worker has one core. torch reads this on import.
# As in a search's workers, glibc keeps freed memory, so that a training step has no page faults.
os.environ |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32 - 1)}

SLOW_MODULES = [
    *("test_multi_node.py", "test_recovery.py", "test_jobs.py", "test_docs.py", "test_wheel.py"),
    *("test_driver.py", "test_launch.py", "test_api.py", "test_stored.py", "test_chain.py"),
]
"""They run first, in this order, so that no xdist worker ends long after the others."""


def pytest_configure(config):
    config.option.loadscopereorder = False  # Otherwise xdist starts with the most numerous tests.
    if not hasattr(config, "workerinput"):
        # With PYTHONDONTWRITEBYTECODE, each child process would compile the packages again.
        for name in ("benchmarks", "lottery", "search"):
            compileall.compile_dir(config.rootpath / name, quiet=1)


def pytest_collection_modifyitems(items):
    """Run each module on one xdist worker, which sets up its fixtures once."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
    ranks = {name: rank for rank, name in enumerate(SLOW_MODULES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def seed_generators(offset=0):
    from lottery.user_code.randomness import seed_global_generators

    return seed_global_generators((SEED + offset) % 2**32)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """Seed the draws that a module makes on import."""
    with seed_generators(1):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    """Seed each fixture by its name, so that it is the same whichever test requests it first."""
    with seed_generators(zlib.crc32(fixturedef.argname.encode())):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with seed_generators():
        return (yield)


@pytest.fixture(scope="module", autouse=True)
def isolate_cache(tmp_path_factory):
    """Give each module an empty cache, whichever modules ran before it."""
    os.environ["LOTTERY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def storage(tmp_path_factory, monkeypatch):
    """Serve s3:// and gs:// from a local directory, with an empty cache."""
    from tests.support.object_storage import FakeStorage

    fake = FakeStorage(tmp_path_factory.mktemp("storage"))
    monkeypatch.setattr("lottery.storage.remote._create_filesystem", lambda *_: fake)
    monkeypatch.setenv("LOTTERY_CACHE", str(tmp_path_factory.mktemp("cache")))
    return fake
