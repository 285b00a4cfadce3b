"""Writing a run in object storage: the order of uploads, outages, and the lease."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import StringIO
from unittest.mock import Mock

import pytest

import lottery
from lottery.errors import InputError
from lottery.storage import RemotePath
from search import Run
from search.errors import UploadFailed
from search.runs.data_snapshot import store_data_object
from search.runs.lease import Lease, LeaseLost, request_remote_stop
from search.runs.state import has_live_driver
from search.runs.store import RunStore
from search.runs.upload import RunUploader
from search.runs.working_copy import open_working_copy
from tests.support.commands import invoke_lottery, read_front_rows, wait_until
from tests.support.samples import read_digits

URI = "s3://bucket/run"
REMOTE = RemotePath.parse_uri(URI)


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr("search.runs.lease.RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr("search.runs.working_copy.MIN_UPLOAD_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr("search.runs.working_copy.MAX_UPLOAD_INTERVAL_SECONDS", 0.02)


@pytest.fixture
def remote_directory(storage, run):
    return shutil.copytree(run, storage.bucket / "run", ignore=shutil.ignore_patterns("tensorb*"))


def open_copy(messages=None):
    return open_working_copy(REMOTE, (messages if messages is not None else []).append, lambda: 0.2)


def read_state():
    return json.loads(invoke_lottery("status", URI, "--json").stdout)["state"]


def test_a_search_continues_through_an_outage_and_every_upload_leaves_a_valid_run(
    storage, workspace, monkeypatch
):
    remote_directory, add_point, problems = storage.bucket / "run", RunStore.add_point, []

    def add_point_with_outage(store, *arguments):
        if len(store.points) == 8:
            wait_until(lambda: "uploads fail" in output.getvalue())
        storage.is_available = not 3 <= len(store.points) < 8
        return add_point(store, *arguments)

    def check_run(path):
        if "tickets" in path or path.endswith(("journal.log", "front.csv", "status.json")):
            problems.extend(Run(remote_directory).problems)

    monkeypatch.setattr(RunStore, "add_point", add_point_with_outage)
    storage.on_change = check_run
    output = StringIO()
    invoke_lottery("search", workspace / "spec.toml", "--trials=5", "--out", URI, terminal=output)
    assert "is up to date again" in output.getvalue()
    assert f"lottery export {URI}" in output.getvalue() and "/runs/" not in output.getvalue()
    assert not problems and read_state() == "finished"
    rows = read_front_rows(URI, "--all")
    assert len(rows) > 8
    assert len(list(remote_directory.glob("tickets/*"))) == sum(bool(r["file"]) for r in rows)

    arguments = ["search", f"{URI}/spec.toml", "--out", URI, "--set=seed=1"]
    assert f"{URI} holds another search" in invoke_lottery(*arguments, status=2).stderr


def test_a_ticket_is_deleted_last_and_not_if_the_cache_is_being_erased(
    storage, remote_directory, tmp_path
):
    directory = shutil.copytree(remote_directory, tmp_path / "copy")
    uploader, changes = RunUploader(directory, REMOTE, lambda: None), []
    storage.on_change = changes.append
    old, other, *_ = sorted(directory.glob("tickets/*"))
    old.rename(directory / "tickets/new.safetensors")
    with (directory / "journal.log").open("ab") as journal:
        journal.write(b"{}\n{incomplete")
    uploader.upload_changes(is_final=True)
    expected = ["tickets/new.safetensors", "journal.log", f"tickets/{old.name}"]
    assert changes == [f"bucket/run/{name}" for name in expected]
    assert (remote_directory / "journal.log").read_bytes().endswith(b"{}\n")

    other.unlink()
    uploader.upload_changes()
    shutil.rmtree(directory)
    uploader.upload_changes(is_final=True)
    assert len(changes) == 3


def test_the_journal_is_uploaded_while_new_tickets_keep_arriving(
    storage, remote_directory, tmp_path
):
    directory = shutil.copytree(remote_directory, tmp_path / "copy")
    uploader, changes = RunUploader(directory, REMOTE, lambda: None), []

    def add_ticket(path):
        changes.append(path)
        if len(changes) < 10:
            (directory / f"tickets/{len(changes)}.safetensors").write_bytes(b"new")

    storage.on_change = add_ticket
    (directory / "tickets/0.safetensors").write_bytes(b"new")
    with (directory / "journal.log").open("ab") as journal:
        journal.write(b"{}\n")
    uploader.upload_changes()
    assert changes == ["bucket/run/tickets/0.safetensors", "bucket/run/journal.log"]


def test_the_manifest_precedes_the_status_even_if_it_has_just_replaced_the_pending_one(
    storage, tmp_path
):
    (directory := tmp_path / "copy").mkdir()
    for name in ("pending.json", "status.json"):
        (directory / name).write_text("{}")

    def replace_manifest():
        with suppress(FileNotFoundError):
            (directory / "pending.json").rename(directory / "run.json")

    storage.on_change = (changes := []).append
    RunUploader(directory, REMOTE, replace_manifest).upload_changes()
    assert changes == ["bucket/run/run.json", "bucket/run/status.json"]


def test_results_that_an_outage_withheld_are_uploaded_by_the_next_search(storage, remote_directory):
    with pytest.raises(UploadFailed, match="The same command"), open_copy() as directory:
        storage.is_available = False
        (directory / "tickets/new.safetensors").write_bytes(b"new")
    storage.is_available = True
    with open_copy():
        pass
    assert (remote_directory / "tickets/new.safetensors").read_bytes() == b"new"
    assert not directory.exists()


def test_a_second_driver_is_refused_and_stop_reaches_the_first(remote_directory):
    with open_copy() as directory:
        assert read_state() == "running"
        with pytest.raises(InputError, match=f"Another search is running in {URI}"):
            Lease.acquire(REMOTE, None, print)
        request_remote_stop(REMOTE)
        wait_until((directory / ".stop").exists)
    assert read_state() == "finished"


def test_an_expired_lease_means_dead_and_its_driver_writes_nothing_after_a_takeover(
    remote_directory, monkeypatch
):
    (remote_directory / "status.json").write_text('{"state": "running", "seconds": 1}')
    with pytest.raises(UploadFailed, match="Another search resumed"), open_copy() as directory:
        renew = Lease.renew
        monkeypatch.setattr(Lease, "renew", lambda lease: None)
        monkeypatch.setattr("search.runs.lease.EXPIRY_SECONDS", 0.3)
        wait_until(lambda: read_state() == "dead")
        (remote_directory / ".leases" / f"00000002-{'0' * 16}").write_text("held")
        wait_until((directory / ".stop").exists)
        (directory / "tickets/late.safetensors").write_bytes(b"late")
    assert not (remote_directory / "tickets/late.safetensors").exists()
    monkeypatch.setattr(Lease, "renew", renew)
    with open_copy(messages := []):
        assert not (directory / "tickets/late.safetensors").exists()
    assert "which is kept" in messages[-1]
    assert list(directory.parent.glob("superseded-*/tickets/late.safetensors"))


def test_of_simultaneous_drivers_only_one_owns_the_run(storage):
    def hold_lease(index):
        try:
            lease = Lease.acquire(REMOTE, None, print)
        except InputError:
            return None
        finally:
            decided.add(index)
        while len(decided) < 6:
            time.sleep(0.05)
            lease.renew()
        return lease

    decided = set()
    with ThreadPoolExecutor(6) as pool:
        (owner,) = filter(None, pool.map(hold_lease, range(6)))
    owner.verify_ownership()
    owner.release()
    Lease.acquire(REMOTE, None, print)
    with pytest.raises(LeaseLost):
        owner.verify_ownership()


def test_a_driver_that_withdraws_does_not_let_a_third_displace_its_rival(storage):
    owner, withdrawing = Lease(REMOTE, 1), Lease(REMOTE, 1)
    withdrawing.name = f"00000001-{'f' * 16}"
    owner.renew()
    withdrawing.renew()
    events = iter([withdrawing.delete, lambda: time.sleep(0.02) or owner.renew()])
    with pytest.raises(InputError, match="Another search is running"):
        Lease.acquire(REMOTE, None, lambda message: next(events)())
    owner.verify_ownership()


def test_a_reader_with_a_fast_clock_sees_a_live_lease(remote_directory, monkeypatch):
    monkeypatch.setattr("search.runs.lease.RENEWAL_SECONDS", 1.5)  # The reader waits twice as long.
    fast_clock = Mock(wraps=time, time=lambda: time.time() + 60)
    monkeypatch.setattr("search.runs.lease.time", fast_clock)
    with open_copy():
        assert has_live_driver(REMOTE)
    assert not has_live_driver(REMOTE)


def test_a_refused_search_leaves_no_object_and_other_objects_are_no_run(storage, workspace):
    search = ["search", workspace / "spec.toml", "--out", URI]
    invoke_lottery(*search, "--set=model.name=nonsense", status=2)
    assert not REMOTE.list_files()
    (REMOTE / "photos/1.jpg").write_bytes(b"mine")
    assert f"{URI} exists and is not a run" in invoke_lottery(*search, status=2).stderr


def test_a_remote_run_holds_the_data_that_python_objects_supplied(storage):
    with store_data_object(read_digits(), URI) as location:
        assert str(location).startswith(f"{URI}/.inputs/")
    assert lottery.read_data(str(location)).classes == read_digits().classes
