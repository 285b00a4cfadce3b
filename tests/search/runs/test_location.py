"""Every command reads runs, data and tickets at s3:// and gs:// URIs."""

import json
import shutil

import pytest

import lottery
from lottery.data import list_data
from search import Run
from search.runs.location import fetch_run
from search.spec.parsing import read_spec
from tests.support.commands import invoke_lottery, read_front_rows


@pytest.fixture
def bucket(storage, run, workspace):
    shutil.copytree(run, storage.bucket / "run")
    shutil.copytree(workspace / "leaves", storage.bucket / "my leaves")
    return storage.bucket


def test_the_front_of_a_remote_run_is_read_without_its_tickets(bucket, storage, run):
    assert read_front_rows("gs://bucket/run/", "--all") == read_front_rows(run, "--all")
    assert not any("tickets" in path for path in storage.reads)
    assert Run("s3://bucket/run").ticket().card == Run(run).ticket().card
    assert sum("tickets" in path for path in storage.reads) == 1


def test_the_details_and_environments_of_a_remote_run_are_read_without_tickets(
    bucket, storage, run
):
    remote, local = Run("s3://bucket/run"), Run(run)
    remote.manifest.spec["update"] = {}
    remote.compare_classes()
    assert remote.environments == local.environments != []
    assert f"bucket/run/details/{local.pick().ticket}.json" in storage.reads
    assert not any("tickets" in path or "tensorboard" in path for path in storage.reads)


def test_a_remote_run_exports_and_its_ticket_evaluates_and_predicts(bucket, run):
    invoke_lottery("export", "s3://bucket/run", "--out", bucket / "best.safetensors")
    ticket, data = "s3://bucket/best.safetensors", "s3://bucket/my leaves"
    assert lottery.read_card(ticket).ticket == Run(run).pick().ticket
    evaluation = json.loads(invoke_lottery("evaluate", ticket, data, "--json").stdout)
    assert evaluation["accuracy"] == pytest.approx(Run(run).pick().test_accuracy)
    rows = json.loads(invoke_lottery("predict", ticket, f"{data}/test", "--json").stdout)
    assert [row["file"].startswith(f"{data}/test/") for row in rows] == [True] * 24


def test_a_local_copy_follows_the_run_and_extends_event_files_in_place(bucket):
    copy, remote = fetch_run("s3://bucket/run"), bucket / "run"
    events = next(remote.glob("tensorboard/search/events*")).relative_to(remote)
    with (copy / events).open("rb") as open_file:
        original = open_file.read()
        (remote / events).write_bytes(original + b"more")
        (remote / "front.png").unlink()
        fetch_run("s3://bucket/run")
        assert open_file.read() == b"more"
    assert not (copy / "front.png").exists()


def test_remote_data_follows_replaced_and_deleted_images(bucket):
    count = len(list_data("s3://bucket/my leaves").entries)
    deleted, replaced, *_ = sorted(bucket.glob("my leaves/train/*/*"))
    deleted.unlink()
    replaced.write_bytes(bytes(replaced.stat().st_size))
    entries = list_data("s3://bucket/my leaves").entries
    assert len(entries) == count - 1
    assert replaced.read_bytes() in {entry.source.read_bytes() for entry in entries}


def test_a_remote_spec_names_a_manifest_beside_it(bucket, storage, workspace):
    invoke_lottery("check", bucket / "my leaves", "--manifest", bucket / "my leaves/all.csv")
    (bucket / "my leaves/notes.txt").write_text("not an image")
    (bucket / "run/new.toml").write_text('target.data = "../my leaves/all.csv"')
    data = read_spec("s3://bucket/run/new.toml").target.data
    assert data == "s3://bucket/my leaves/all.csv"
    assert lottery.read_data(data).identity == lottery.read_data(workspace / "leaves").identity
    assert not any("notes" in path for path in storage.reads)


@pytest.mark.parametrize("command", ["front", "check", "search"])
@pytest.mark.parametrize(
    "uri", ["s3://KEY:se/cret@bucket/run", "s3://bucket/run?key=secret", "https://a:secret@b/run"]
)
def test_a_uri_with_credentials_is_refused_and_not_printed(storage, command, uri):
    message = invoke_lottery(command, uri, status=2).stderr
    assert "s3://BUCKET/PATH" in message and "cret" not in message


def test_an_absent_run_and_an_outage_have_different_errors(storage):
    assert "s3://bucket/x is not a run" in invoke_lottery("front", "s3://bucket/x", status=2).stderr
    assert "bucket/x does not exist" in invoke_lottery("check", "s3://bucket/x", status=2).stderr
    storage.is_available = False
    assert "Cannot list s3://bucket/x" in invoke_lottery("front", "s3://bucket/x", status=1).stderr
