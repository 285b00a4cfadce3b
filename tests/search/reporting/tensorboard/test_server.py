import json
import shutil
import subprocess
import sys
from ipaddress import ip_address

import pytest

from tests.support.commands import get_isolation_prefix, needs_isolation, read_front_rows
from tests.support.sample_search import CLASSES, TRIALS


@needs_isolation
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_finds_the_front_the_curves_and_filled_hparams(run, pytestconfig):
    command = [*get_isolation_prefix(), sys.executable, "-m", "tests.support.board_report", run]
    process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, timeout=300)
    assert process.returncode == 0, process.stderr.decode()
    report = json.loads(process.stdout)

    assert report["listening"]
    assert all(ip_address(host).is_loopback for host in report["listening"])
    assert report["port conflict"][0] == 2
    assert "Give another --port" in report["port conflict"][1]
    assert report["front width"] == 800
    assert report["url"].partition("?")[2].startswith("smoothing=0")
    assert len(report["runs"]) == TRIALS + 2
    assert [row.split()[0] for row in report["curves"]] == [f"trial-{n:03}" for n in range(TRIALS)]
    assert report["classes"] == sorted(CLASSES)

    cells = report["cells"]
    columns = [name for name in cells[2:13] if name]
    assert {"keep_ratio", "rewind"} < set(columns[:5])
    assert columns[5:8] == ["val_balanced_accuracy", "nonzero", "test_balanced_accuracy"]
    listed_points = [point for point in read_front_rows(run, "--all") if point["ticket"] in cells]
    assert len(listed_points) > 10
    listed_points.sort(key=lambda point: cells.index(point["ticket"]))
    ranks = [(-point["val_balanced_accuracy"], point["nonzero"]) for point in listed_points]
    assert ranks == sorted(ranks)
    for point in listed_points:
        row = filter(None, cells[cells.index(point["ticket"]) + 1 :])  # The grid has spacers.
        for name, text in zip(columns, row, strict=False):
            expected = (point | point["params"])[name]
            assert text == str(expected) or float(text) == pytest.approx(expected, rel=1e-4)
