"""A search that is submitted over HTTP, with its run on a real S3 server, outlives its cluster."""

import json
import os
import signal
import tempfile

import pytest

import lottery
from tests.support.ray_cluster import JOB_ADDRESS, Cluster, needs_cluster
from tests.support.sample_search import write_workspace

RUN, SECRET_KEY = "s3://bucket/runs/first", "secret-access-key"
STORAGE_ENVIRONMENT = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:5000",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_REGION": "us-east-1",
}
CREATE_BUCKET = "import boto3; boto3.client('s3').create_bucket(Bucket='bucket')"
WAIT_FOR_STATUS = """
import json, sys, time
from search.reporting.reports.status import get_status_fields, read_run_report
uri, condition = sys.argv[1:]
while not eval(condition, {}, fields := get_status_fields(report := read_run_report(uri))):
    time.sleep(1)
print(json.dumps(fields | {"rows": report.run.rows(every=True)}))
"""
CHECK_SECRETS = """
import sys; from lottery.storage import RemotePath
run = RemotePath.parse_uri(sys.argv[1])
content = b"".join((run / name).read_bytes() for name in run.list_files())
assert b"leaf mold" in content and not any(text.encode() in content for text in sys.argv[2:])
"""


@pytest.fixture
def network(tmp_path):
    """A network with an S3 server. `tmp_path` is the client's disk, which no cluster can see."""
    environment = os.environ | STORAGE_ENVIRONMENT | {"LOTTERY_CACHE": str(tmp_path / "cache")}
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        network = Cluster(directory, [tmp_path], environment, has_head=False)
        network.start_program("moto_server").wait_for_output("Running on")
        assert network.start_program("python", "-c", CREATE_BUCKET).wait_for_exit() == 0
        yield network
        network.close()


@needs_cluster
def test_a_submitted_search_resumes_on_a_new_cluster_and_loses_no_point(network, tmp_path):
    def run_program(*command):
        process = network.start_program(*command)
        assert process.wait_for_exit() == 0, process.output
        return process.output

    def wait_for_status(condition):
        return json.loads(run_program("python", "-c", WAIT_FOR_STATUS, RUN, condition))

    write_workspace(tmp_path)
    (tmp_path / "mine.py").write_text("def score(initial, final): return abs(final - initial)")
    search = ["lottery", "search", tmp_path / "spec.toml", "--set=space.criterion=mine:score"]
    search += ["--out", RUN, "--address", JOB_ADDRESS]

    head = network.start_job_server()
    run_program(*search, "--detach")
    wait_for_status("points and workers")
    head.send_signal(signal.SIGKILL)
    head.wait_for_exit()

    network.start_job_server()
    status = wait_for_status("state == 'dead'")
    stored, trial_count = status["rows"], status["trials"] + 2
    output = run_program(*search, f"--trials={trial_count}")
    assert f"Run: {RUN}" in output and "resumed after" in output and "Warning" not in output
    status = wait_for_status("True")
    assert status.items() >= {"state": "finished", "trials": trial_count}.items()
    rows = status["rows"]
    tickets = [row["ticket"] for row in rows]
    assert {row["ticket"] for row in stored} < set(tickets)
    assert len(set(tickets)) == len({(row["trial"], row["round"]) for row in rows}) == len(rows)
    assert all(row["file"] for row in rows if row["on_front"])

    run_program("lottery", "export", RUN, "--out", tmp_path / "best.safetensors")
    assert lottery.read_card(tmp_path / "best.safetensors").ticket in tickets
    run_program("python", "-c", CHECK_SECRETS, RUN, SECRET_KEY, network.token)
