import os
from types import SimpleNamespace

import pytest

from lottery import job_limits

GIB = 2**30


@pytest.mark.parametrize(
    ("membership", "files", "environment", "expected"),
    [
        ("0::/", {}, {}, 64 * GIB),
        ("0::/", {"memory.max": 12 * GIB}, {}, 12 * GIB),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 8 * GIB}, {}, 8 * GIB),
        ("4:memory:/job\n1:cpu:/", {"memory/job/memory.limit_in_bytes": 6 * GIB}, {}, 6 * GIB),
        ("4:memory:/docker/a", {"memory/memory.limit_in_bytes": 5 * GIB}, {}, 5 * GIB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, {}, 64 * GIB),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "4096"}, 4 * GIB),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "0"}, 64 * GIB),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_ON_NODE": "3"}, 3 * GIB),
    ],
)
def test_the_granted_memory_is_the_lowest_limit(
    membership, files, environment, expected, tmp_path, monkeypatch
):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(job_limits, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(job_limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setattr(os, "environ", environment)
    assert job_limits.get_granted_memory() == expected


def test_the_budget_for_decoded_images_follows_the_granted_memory(monkeypatch):
    from lottery.data import listing

    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert listing._get_total_memory.__wrapped__() == 100 * 2**20
