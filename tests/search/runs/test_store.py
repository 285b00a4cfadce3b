import random

import pytest

from lottery import InputError, Request, read_card
from search.analysis.selection import TicketSelector
from search.cli.export_source import export_from_source
from search.run_layout import JOURNAL_FILE
from search.runs.journal import read_journal
from search.runs.run import Run
from search.runs.run_lock import lock_run
from tests.support.samples import create_params, create_point, open_store, train_digits_ticket


def list_stored_tickets(run_directory):
    return sorted(path.stem for path in (run_directory / "tickets").iterdir())


POINTS = [
    create_point("dense", 0.5, 1000, round=0),
    create_point("dominated", 0.6, 100),
    create_point("best", 0.7, 100),
    create_point("tied", 0.7, 100),
    create_point("small", 0.1, 10),
]


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [("tpe", ["best", "dense", "small"]), ("grid", sorted(p.ticket for p in POINTS))],
)
def test_the_front_and_the_dense_baseline_have_their_tickets(tmp_path, sampler, expected):
    store = open_store(tmp_path, search={"sampler": sampler})
    assert all(store.add_point(point, lambda: b"ticket") for point in POINTS)
    assert list_stored_tickets(tmp_path) == expected
    rows = Run(tmp_path).rows()
    assert [(row["ticket"], row["on_front"]) for row in rows] == [
        ("small", True),
        ("best", True),
        ("dense", False),
    ]


def test_a_point_is_recorded_once_under_its_first_trial(tmp_path):
    open_store(tmp_path).add_point(create_point("a"), lambda: b"first")
    assert not open_store(tmp_path).add_point(create_point("a", trial=1), lambda: b"second")
    assert Run(tmp_path).points == [create_point("a")]
    assert (tmp_path / "tickets/a.safetensors").read_bytes() == b"first"


def test_a_torn_journal_line_and_a_stale_lock_lose_nothing(tmp_path):
    store = open_store(tmp_path)
    store.start_trial(create_params())
    store.add_point(create_point("a"), bytes)
    with (tmp_path / JOURNAL_FILE).open("a") as journal:
        journal.write('{"op_code":4,"wor')
    (tmp_path / f"{JOURNAL_FILE}.lock").symlink_to(tmp_path / JOURNAL_FILE)
    assert Run(tmp_path).points == [create_point("a")]

    store = open_store(tmp_path)
    store.add_point(create_point("b", size=5), bytes)
    assert [p.ticket for p in Run(tmp_path).points] == ["a", "b"]
    assert [trial.ended for trial in store.trials] == [False]


def test_only_a_ticket_that_is_kept_is_fetched(tmp_path):
    store = open_store(tmp_path)
    store.add_point(create_point("best", 0.9, 10), bytes)
    assert store.add_point(create_point("worse", 0.5, 20), pytest.fail)


def test_a_point_is_not_recorded_if_fetching_its_ticket_fails(tmp_path):
    store = open_store(tmp_path)
    with pytest.raises(ZeroDivisionError):
        store.add_point(create_point("a"), lambda: 1 / 0)
    assert (store.points, Run(tmp_path).points, list_stored_tickets(tmp_path)) == ({}, [], [])


def test_opening_deletes_partial_files_and_dominated_tickets_only(tmp_path):
    store = open_store(tmp_path)
    for point in POINTS:
        store.add_point(point, bytes)
    for name in ("dominated.safetensors", "mine.safetensors", f".{'0' * 16}.partial"):
        (tmp_path / "tickets" / name).touch()
    open_store(tmp_path)
    assert list_stored_tickets(tmp_path) == ["best", "dense", "mine", "small"]


def test_hundreds_of_trials_leave_only_the_fronts_tickets(tmp_path):
    store, rng = open_store(tmp_path), random.Random(0)
    for number in range(300):
        store.start_trial(create_params())
        point = create_point(number, rng.random(), rng.randrange(10**6), trial=number)
        store.add_point(point, lambda: bytes(100_000))
        store.end_trial(number, None)
    front = Run(tmp_path).front
    assert list_stored_tickets(tmp_path) == sorted(p.ticket for p in front)
    total_bytes = sum(path.stat().st_size for path in tmp_path.rglob("*"))
    assert total_bytes < len(front) * 100_000 + 300 * 4000


def test_a_reader_sees_a_whole_front_although_the_search_replaces_a_ticket(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    store.add_point(create_point("old", 0.5), bytes)

    def read_journal_then_add_one(path):
        content = read_journal(path)
        store.add_point(create_point("new", 0.6), bytes)
        return content

    monkeypatch.setattr("search.runs.integrity.read_journal", read_journal_then_add_one)
    assert [row["file"] for row in Run(tmp_path).rows()] == ["tickets/new.safetensors"]


def test_export_selects_again_if_its_ticket_is_deleted_by_a_running_search(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    store.add_point(create_point("old", 0.5), bytes)

    def add_point_then_read_card(path):
        store.add_point(create_point("new", 0.6), train_digits_ticket().to_bytes)
        return read_card(path)

    monkeypatch.setattr("search.cli.export_source.read_card", add_point_then_read_card)
    export_from_source(
        tmp_path, Request(tmp_path / "out.safetensors"), TicketSelector(), None, print
    )
    assert (tmp_path / "out.safetensors").read_bytes() == train_digits_ticket().to_bytes()


def test_the_journal_takes_points_from_a_changed_space(tmp_path):
    open_store(tmp_path).add_point(create_point("a"), bytes)
    params = create_params(rewind=7, retrain_lr=3, keep_ratio=1e-9)
    open_store(tmp_path, space={"rewind": [7, 9]}).add_point(
        create_point("b", params=params), bytes
    )
    assert [p.params for p in Run(tmp_path).points] == [create_params(), params]


def test_a_search_has_not_failed_while_an_unfinished_trial_has_a_point(tmp_path):
    store = open_store(tmp_path)
    store.end_trial(store.start_trial(create_params()).number, "diverged")
    unfinished = store.start_trial(create_params(prune_rate=0.1))
    assert store.common_failure == "diverged"
    store.add_point(create_point(trial=unfinished.number), bytes)
    assert store.common_failure is None


def test_a_second_driver_is_refused(tmp_path):
    with lock_run(tmp_path), pytest.raises(InputError, match="Another search"), lock_run(tmp_path):
        pass


def test_a_directory_with_other_files_is_refused_as_a_run(tmp_path):
    (tmp_path / "spec.toml").write_text("mine")
    with pytest.raises(InputError, match="is not a run"), lock_run(tmp_path):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["spec.toml"]


def test_a_run_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        Run(tmp_path)


def test_a_run_needs_no_symbolic_links(tmp_path, monkeypatch):
    monkeypatch.delattr("os.symlink")
    open_store(tmp_path).add_point(create_point(), bytes)
    assert len(Run(tmp_path).points) == 1
