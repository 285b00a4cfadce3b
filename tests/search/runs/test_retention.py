import itertools
import random

import pytest

from lottery import InputError, Request
from search.analysis.selection import TicketSelector
from search.cli.export_source import export_from_source
from search.runs.run import Run
from tests.support.commands import invoke_lottery
from tests.support.samples import create_params, create_point, open_store


def create_run(run_directory, points):
    store = open_store(run_directory)
    for point in points:
        store.add_point(point, bytes)
    return store


def list_stored_tickets(run_directory):
    return {path.stem for path in (run_directory / "tickets").iterdir()}


def test_the_best_ticket_under_a_macs_limit_survives_a_search_for_nonzero(tmp_path):
    points = [
        create_point("few-macs", 0.8, 200, macs=10),
        create_point("best", 0.9, 100, macs=1000),
        create_point("dominated", 0.7, 300, macs=10),
        create_point("tiny", 0.3, 5),
    ]
    create_run(tmp_path, points)
    open_store(tmp_path)
    assert list_stored_tickets(tmp_path) == {"few-macs", "best", "tiny"}
    assert Run(tmp_path).pick(max_macs=50).ticket == "few-macs"


@pytest.mark.parametrize("seed", range(3))
def test_every_combination_of_limits_finds_the_best_point_with_its_file(tmp_path, seed):
    rng, values = random.Random(seed), range(1, 6)
    points = [
        create_point(
            number,
            rng.choice(values) / 5,
            **{cost: rng.choice(values) for cost in ("nonzero", "trainable", "macs")},
            val_misses_class=rng.random() < 0.7,
        )
        for number in range(40)
    ]
    create_run(tmp_path, points)
    run, stored = Run(tmp_path), list_stored_tickets(tmp_path)
    assert (run.problems, run.pick().val_misses_class) == ([], False)
    assert run.pick().ticket in stored & {row["ticket"] for row in run.rows()}
    assert len(stored) < len(points)
    for nonzero, trainable, macs in itertools.product(values, repeat=3):
        limits = {"max_nonzero": nonzero, "max_trainable": trainable, "max_macs": macs}
        scores = [
            point.val_accuracy
            for point in points
            if point.nonzero <= nonzero and point.trainable <= trainable and point.macs <= macs
        ]
        if scores:
            assert run.pick(**limits).val_accuracy == max(scores)
            assert run.pick(**limits).ticket in stored
        else:
            with pytest.raises(InputError, match="No ticket"):
                run.pick(**limits)


def test_a_ticket_that_an_earlier_release_discarded_is_neither_missing_nor_selected(tmp_path):
    create_run(
        tmp_path,
        [
            create_point("front", 0.9, 100, macs=1000, val_images=None),
            create_point("discarded", 0.8, 200, macs=10, val_images=None),
            create_point("new", 0.7, 300, macs=20),
        ],
    )
    (tmp_path / "tickets/discarded.safetensors").unlink()
    assert (Run(tmp_path).problems, Run(tmp_path).pick(max_macs=50).ticket) == ([], "new")


@pytest.fixture
def run_without_best(tmp_path):
    create_run(
        tmp_path, [create_point("dense", 0.8, 1000, round=0), create_point("best", 0.9, 100)]
    )
    (tmp_path / "tickets/best.safetensors").unlink()
    return tmp_path


@pytest.mark.parametrize("options", [{}, {"max_nonzero": 5000}, {"max_macs": 5000}, {"within": 20}])
def test_a_deleted_ticket_is_named_and_no_other_is_exported(run_without_best, options):
    request = Request(run_without_best / "out.safetensors")
    selector = TicketSelector.from_options(**options)
    with pytest.raises(InputError, match=r"missing: .*tickets/best\.safetensors"):
        export_from_source(run_without_best, request, selector, None, print)
    assert not request.out.exists()


def test_front_marks_a_deleted_ticket_and_others_can_still_be_selected(run_without_best):
    process = invoke_lottery("front", run_without_best)
    assert "recommended missing" in " ".join(process.stdout.split())
    assert "missing 1 ticket file: tickets/best.safetensors" in process.stderr
    assert Run(run_without_best).pick(ticket="dense").ticket == "dense"


def test_a_deleted_ticket_is_restored_when_a_trial_reaches_it_again(run_without_best):
    store = open_store(run_without_best)
    trial = store.start_trial(create_params())
    assert not store.add_point(create_point("best", 0.9, 100, trial=trial.number), lambda: b"again")
    assert (run_without_best / "tickets/best.safetensors").read_bytes() == b"again"
    assert Run(run_without_best).problems == []
