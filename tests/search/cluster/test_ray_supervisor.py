import os
import subprocess
import sys
from pathlib import Path

import pytest

from search.cluster.ray_supervisor import get_granted_resources
from tests.support.commands import get_isolation_prefix, list_processes_in, wait_until


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        ({"SLURM_CPUS_PER_TASK": "1", "SLURM_CPUS_ON_NODE": "99"}, 0),
        ({"SLURM_CPUS_ON_NODE": "1", "CUDA_VISIBLE_DEVICES": "2,3"}, None),
    ],
)
def test_a_private_ray_uses_only_the_resources_of_its_slurm_job(environment, gpus, monkeypatch):
    monkeypatch.setattr(os, "environ", environment | {"SLURM_JOB_ID": "7"})
    assert get_granted_resources() == {"num_cpus": 1, "num_gpus": gpus}


def test_a_private_ray_respects_cpu_affinity():
    affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(affinity)])
    try:
        assert get_granted_resources() == {"num_cpus": 1, "num_gpus": None}
    finally:
        os.sched_setaffinity(0, affinity)


def test_a_ray_that_is_starting_exits_when_its_driver_is_killed(ray_tmpdir):
    script = """
from search.cluster.connection import open_connection
with open_connection(None):
    input()
"""
    command = [*get_isolation_prefix(), sys.executable, "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"RAY_TMPDIR": ray_tmpdir}, **pipes) as driver:
        wait_until(lambda: "gcs_server" in list_processes_in(ray_tmpdir))
        driver.kill()
        assert "The same command resumes" in driver.stderr.read()
    wait_until(lambda: not list_processes_in(ray_tmpdir), timeout=20)
    assert not any(Path(ray_tmpdir).iterdir())
