import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from lottery import DiskCache, InputError
from tests.support.commands import get_isolation_prefix


def test_the_first_write_wins(tmp_path):
    cache = DiskCache(tmp_path)
    assert (cache.get("ab"), cache.put("ab", b"first")) == (None, None)
    assert cache.put("ab", b"second") == DiskCache(tmp_path).get("ab") == b"first"


def test_of_threads_that_write_one_key_just_one_wins(tmp_path):
    cache, contents = DiskCache(tmp_path), [bytes([n]) * 10**6 for n in range(8)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(partial(cache.put, "ab"), contents))
    assert results.count(contents[results.index(None)]) == 7


def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path):
    cache = DiskCache(tmp_path)
    cache.put("ab", b"content")
    (path,) = cache.directory.iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert (cache.get("ab"), cache.put("ab", b"again"), cache.get("ab")) == (None, None, b"again")


def test_eviction_removes_only_the_least_recently_used_entries(tmp_path):
    cache = DiskCache(tmp_path, budget=2500)
    (cache.directory / "notes.txt").write_bytes(bytes(9000))
    for age, key in enumerate("ab"):
        cache.put(key, bytes(1000))
        os.utime(cache.directory / f"{key}.stage", (age, age))
    cache.get("a")
    cache.put("c", bytes(1000))
    assert sorted(path.stem for path in cache.directory.iterdir()) == ["a", "c", "notes"]


def test_lottery_cache_sets_the_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LOTTERY_CACHE", str(tmp_path))
    assert DiskCache().directory.parent == tmp_path


def test_the_budget_holds_after_every_write(tmp_path):
    cache = DiskCache(tmp_path, budget=2_000_000)
    for number in range(600):
        cache.put(f"{number:x}", bytes(number * 7919 % 20_000))
        assert sum(entry.stat().st_size for entry in os.scandir(cache.directory)) <= cache.budget
    assert len(list(cache.directory.iterdir())) > 150


@pytest.mark.skipif(not get_isolation_prefix("--mount"), reason="needs a mount namespace")
def test_the_cache_leaves_half_of_a_small_disk_free_and_tolerates_a_full_one(tmp_path):
    script = """
import pathlib, shutil, subprocess, sys
from lottery import DiskCache
subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=4m", "small", sys.argv[1]])
cache = DiskCache(sys.argv[1])
for number in range(200):
    cache.put(f"{number:x}", bytes(50_000))
free = shutil.disk_usage(cache.directory).free
pathlib.Path(sys.argv[1], "other").write_bytes(bytes(free))
print(round(free / 2**20), cache.put("fa", b"x"), cache.get("fa"))
print(cache.put("fb", b"x"), cache.get("fb"))
"""
    command = [*get_isolation_prefix("--mount"), sys.executable, "-c", script, tmp_path]
    assert subprocess.check_output(command, text=True) == "2 None None\nNone b'x'\n"


def test_an_unwritable_directory_is_rejected_with_the_remedy():
    with pytest.raises(InputError, match="Set LOTTERY_CACHE"):
        DiskCache("/proc/cache")
