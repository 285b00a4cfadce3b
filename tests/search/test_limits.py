"""Whole searches under limits, in process, and exports of their tickets."""

import json
from dataclasses import replace

import onnx
import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

import lottery
from lottery.export import Request
from lottery.metrics import count_dense_macs
from lottery.models import Architecture
from search import Run
from search.analysis.selection import TicketSelector
from search.cli.export_source import export_from_source
from search.preparation.rebuilding import rebuild_point
from tests.support.commands import invoke_lottery, read_front_rows, read_run_trials
from tests.support.samples import patch_pretrained_weights

DENSE_MACS = count_dense_macs(Architecture("test_efficientnet"), (16, 16))
MAX_MACS = int(0.6 * DENSE_MACS)
SPACE = [
    "--set=model.name=test_efficientnet",
    "--set=space.image_size=[16, 96]",
    "--set=space.depth_ratio=1",
    "--set=space.recovery=both",
    "--set=space.train.epochs=[0.3, 0.6]",
]
LIMITS = ["--max-ram=20kB", "--max-flash=1MiB", f"--max-macs={MAX_MACS}"]
TINY = ["--set=model.name=resnet_tiny", "--set=model.weights=none", "--set=target.size=12"]
TINY += ["--set=train.epochs=0.3", "--set=train.batch=16", "--trials=1"]


@pytest.fixture(scope="module")
def limited_run(workspace, tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    with patch_pretrained_weights():
        invoke_lottery(
            "search", workspace / "leaves", "--out", directory, *SPACE, *LIMITS, "--trials=3"
        )
        yield directory  # Exporting a dominated ticket rebuilds it from the pretrained weights.


def test_the_front_is_within_the_limits_and_has_int8_scores(limited_run):
    rows = read_front_rows(limited_run)

    (reference,) = (row for row in rows if row["is_reference"])
    assert reference["macs"] > MAX_MACS and not reference["on_front"]
    rows.remove(reference)
    assert rows
    assert all(r["macs"] <= MAX_MACS and r["ram_bytes"] <= 20_000 and r["is_int8"] for r in rows)
    header = invoke_lottery("front", limited_run).stdout.split()[:5]
    assert header == ["ticket", "nonzero", "macs", "ram", "flash"]


def test_chains_of_both_granularities_end_at_the_limits_and_the_best_trains_longer(limited_run):
    screening, *trials = read_run_trials(limited_run)
    points = [point for point in Run(limited_run).points if not point.is_screening]

    assert screening.params["image_size"] == 16  # An image of 96×96 alone exceeds the RAM.
    assert {trial.params["granularity"] for trial in trials[:2]} == {"weight", "channel"}
    assert [trial.params["train.epochs"] for trial in trials] == [0.3, 0.3, 0.6]
    assert [p.trial for p in points if p.macs <= MAX_MACS] == [1, 2, 3]
    assert [point.trial for point in points].count(3) == 1


def test_optuna_knows_which_points_are_feasible(limited_run):
    storage = JournalStorage(JournalFileBackend(str(limited_run / "journal.log")))
    trials = optuna.load_study(study_name="lottery", storage=storage).trials
    assert {t.constraints["macs"] > 0 for t in trials} == {False, True}
    assert all((t.constraints["macs"] > 0) == (t.user_attrs["macs"] > MAX_MACS) for t in trials)


def test_a_limit_of_export_replaces_that_of_the_run_and_keeps_the_others(limited_run, tmp_path):
    run = Run(limited_run)
    assert run.pick(max_flash="2MiB").macs <= MAX_MACS
    min_ram = min(point.ram_bytes for point in run.points if point.macs <= MAX_MACS)
    assert run.pick(max_ram=min_ram).ram_bytes == min_ram

    arguments = "export", limited_run, "--out", tmp_path / "model.onnx"
    assert "more. Raise the limit" in invoke_lottery(*arguments, "--max-ram=1kB", status=2).stderr
    assert (
        "--max-flash: should be" in invoke_lottery(*arguments, "--max-flash=big", status=2).stderr
    )


def test_a_channel_pruned_ticket_exports_with_its_small_shapes(limited_run, tmp_path):
    points = [
        p for p in Run(limited_run).points if p.params["granularity"] == "channel" and p.round
    ]
    point = min(points, key=lambda point: point.parameters)
    arguments = "export", limited_run, "--ticket", point.ticket, "--out"

    report = invoke_lottery(*arguments, tmp_path / "model.onnx").stdout
    invoke_lottery(*arguments, tmp_path / "ticket.safetensors")
    refusal = invoke_lottery(*arguments, tmp_path / "plain.safetensors", "--plain", status=2)

    initializers = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert sum(onnx.numpy_helper.to_array(x).size for x in initializers) < 1.2 * point.parameters
    assert lottery.Ticket.read(tmp_path / "ticket.safetensors").card.channels
    assert f"{DENSE_MACS + 256:,}" in report  # The head has one class more.
    assert "has fewer channels" in refusal.stderr


def test_the_compiled_file_has_the_scores_and_the_memory_of_the_front(limited_run, tmp_path):
    run, request = Run(limited_run), Request(tmp_path / "model.c", int8=True)
    point = next(p for p in run.points if p.is_int8 and p.params["granularity"] == "channel")
    selector = TicketSelector(ticket=point.ticket)

    report, _ = export_from_source(limited_run, request, selector, None, print)

    assert report.test.accuracy == point.test_accuracy
    assert vars(report.footprint) == point.model_dump(include={"ram_bytes", "flash_bytes"})


def test_a_float_export_has_the_float_scores_and_not_those_of_the_front(
    limited_run, workspace, tmp_path
):
    ticket, path, out = Run(limited_run).ticket(), tmp_path / "t.safetensors", tmp_path / "t.onnx"
    figures = ticket.card.figures.model_copy(update={"test_accuracy": 0.1234})
    replace(ticket, card=ticket.card.model_copy(update={"figures": figures})).save(path)

    report = invoke_lottery("export", path, "--out", out).stdout

    classifier = lottery.open_classifier(out)
    accuracy = lottery.evaluate(classifier, workspace / "leaves").score.accuracy
    assert f"Test accuracy on record: {accuracy:.2%}" in report
    assert classifier.card.figures.test_accuracy == accuracy
    assert figures.is_int8 and not classifier.card.figures.is_int8


def test_a_point_over_the_limits_is_rebuilt(limited_run):
    run = Run(limited_run)
    point = next(point for point in run.points if point.is_screening)
    assert point.macs > MAX_MACS
    with patch_pretrained_weights():
        assert rebuild_point(run, point, None, {}, print).card.ticket == point.ticket


def test_an_unreachable_limit_is_refused_with_the_excess_before_training(workspace, tmp_path):
    arguments = "search", workspace / "leaves", "--out", tmp_path, *TINY, "--max-flash=1kB"
    assert "over the limit of 1,000" in invoke_lottery(*arguments, status=2).stderr
    assert not (tmp_path / "journal.log").exists()


def test_a_search_in_which_nothing_fits_reports_the_nearest_network(workspace, tmp_path):
    options = ["--set=space.freeze=initial", "--set=space.keep_ratio=0.5", "--max-nonzero=100000"]

    result = invoke_lottery(
        "search", workspace / "leaves", "--out", tmp_path, *TINY, *options, status=1
    )

    excess = min(point.nonzero for point in Run(tmp_path).points) - 100_000
    assert f"which is {excess:,} (" in result.stderr
    assert "cannot be drawn" not in result.stderr
    assert json.loads(invoke_lottery("front", tmp_path, "--json").stdout)[0]["is_reference"]
    refusal = invoke_lottery("export", tmp_path, "--out", tmp_path / "model.onnx", status=2)
    assert "No network meets the limits" in refusal.stderr


def test_a_network_that_cannot_lose_channels_is_refused_before_training(workspace, tmp_path):
    options = [
        "--set=model.name=test_efficientnet_gn",
        "--set=model.weights=none",
        "--set=space.granularity=channel",
    ]
    result = invoke_lottery("search", workspace / "leaves", "--out", tmp_path, *options, status=2)
    assert "cannot prune test_efficientnet_gn" in result.stderr
