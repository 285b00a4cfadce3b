import subprocess
import sys

import psutil

from lottery import read_data
from lottery.data import parallel
from tests.support.commands import wait_until
from tests.support.scenes import augment_image, create_scene, save_image, save_scenes

UNGUARDED_SCRIPT = """
import operator, os, time
from functools import partial
from lottery.data import parallel
parallel.count_granted_cores = lambda: 2
with parallel.map_in_parallel(operator.call, [os.getpid, partial(time.sleep, 600)], 10**6) as ids:
    print(next(ids), flush=True)
    next(ids)
"""


def test_processes_give_the_data_that_threads_give(tmp_path, monkeypatch):
    directory = save_scenes(tmp_path / "data", range(10))
    save_image(augment_image(create_scene(2), 0)[0], directory / "a/copy.jpg")
    (directory / "a/corrupt.png").write_bytes(b"no image")
    monkeypatch.setattr(parallel, "count_granted_cores", lambda: 2)
    results = []
    for min_image_count in (10**6, 1):
        monkeypatch.setenv("LOTTERY_CACHE", str(tmp_path / str(min_image_count)))
        monkeypatch.setattr(parallel, "MIN_IMAGES_FOR_PROCESSES", min_image_count)
        data = read_data(directory, 16)
        keys = {image.entry.name: key for image, key in data.provenance.grouping.group_keys.items()}
        results.append((data.fingerprint, data.problems, keys))
    assert results[0] == results[1]
    assert keys["a/copy.jpg"] == keys["a/2-original.png"]


def test_processes_need_no_main_guard_and_end_with_a_killed_parent(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        assert worker.ppid() == parent.pid
        parent.kill()

    def has_worker_ended():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_worker_ended)
