import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from search.analysis.front import compute_hypervolume
from search.reporting.snapshot import ProgressSnapshot
from search.reporting.tensorboard.curves import CurveWriter
from search.reporting.tensorboard.writer import HYPERVOLUME_TAG, TensorBoardWriter
from tests.support.commands import read_front_rows, read_scalars
from tests.support.sample_search import TRIALS
from tests.support.samples import create_params, create_point, open_store


def load_events(directory):
    return EventAccumulator(str(directory)).Reload()


def test_each_trial_has_its_curves_under_a_name_that_lists_its_settings(run):
    directories = sorted(run.glob("tensorboard/trial-*"))
    assert [directory.name[:9] for directory in directories] == [
        f"trial-{n:03}" for n in range(TRIALS)
    ]
    assert directories[0].name.endswith(
        " prune_rate=0.6 keep_ratio=0.05 rewind=end freeze=zero retrain_lr=0.1"
    )
    assert [step for step, _ in read_scalars(directories[0], "target/loss")] == list(range(1, 41))
    assert read_scalars(directories[0], "chain/nonzero") == sorted(
        (p["round"], p["nonzero"]) for p in read_front_rows(run, "--all") if p["trial"] == 0
    )
    # This stage came from the cache.
    assert read_scalars(directories[-1], "target/learning_rate")[0] == (1, pytest.approx(0.03))


@pytest.mark.parametrize("settings", ["criterion=méthodes:é " * 20, "network=hf-hub:timm/a"])
def test_long_settings_and_those_with_a_slash_name_one_directory(tmp_path, settings):
    CurveWriter(tmp_path).add_point(create_point("a", 0.5, 7, trial=3, round=1), {}, settings)
    (directory,) = tmp_path.glob("trial-003 *")
    assert read_scalars(directory, "chain/nonzero") == [(1, 7)]


def test_every_point_is_a_row_of_hparams_with_every_setting_and_metric(run):
    for point in read_front_rows(run, "--all"):
        events = load_events(run / "tensorboard/points" / point["ticket"])
        content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        row = metadata.parse_session_start_info_plugin_data(content).hparams
        for name, value in (point["params"] | {"rewind": str(point["params"]["rewind"])}).items():
            assert value == (row[name].string_value or row[name].number_value)
        for name in ("val_accuracy", "test_accuracy", "nonzero", "trainable", "macs"):
            assert events.Scalars(name)[0].value == pytest.approx(point[name])


def test_the_search_ends_with_its_hypervolume_and_its_five_plots(run):
    points = read_front_rows(run, "--all")
    pairs, baseline_cost = (
        [(p["nonzero"], p["val_balanced_accuracy"]) for p in points],
        points[-1]["nonzero"],
    )
    last = read_scalars(run / "tensorboard/search", HYPERVOLUME_TAG)[-1][1]
    assert last == pytest.approx(
        compute_hypervolume(pairs, 0, baseline_cost / 10_000, baseline_cost)
    )
    events = load_events(run / "tensorboard/overview")
    front, *others = (events.Images(tag)[-1] for tag in sorted(events.Tags()["images"]))
    assert (front.encoded_image_string, len(others)) == ((run / "front.png").read_bytes(), 4)
    assert front.step == len(points)


def test_the_details_of_the_front_add_up_to_its_metrics(run):
    front = [point for point in read_front_rows(run) if point["on_front"]]
    stored_tickets = {path.stem for path in (run / "tickets").iterdir()}
    assert {path.stem for path in (run / "details").iterdir()} == stored_tickets
    for point in front:
        details = json.loads((run / "details" / f"{point['ticket']}.json").read_text())
        correct_count = sum(
            images for true, predicted, images in details["confusion"] if true == predicted
        )
        assert correct_count / 24 == point["test_accuracy"]
        error_count = round((1 - point["val_accuracy"]) * point["val_images"])
        assert len(details["val_errors"]) == error_count
        assert list(details["layers"])[:: len(details["layers"]) - 1] == [
            "conv1.weight",
            "fc.weight",
        ]
        kept, total = map(sum, zip(*details["layers"].values(), strict=True))
        assert 0 < point["nonzero"] - kept <= point["parameters"] - total


def test_a_resumed_board_restores_missing_rows_and_its_steps_only_increase(tmp_path):
    def resume_writer(seconds, **space):
        store = open_store(tmp_path, space=space)
        board = TensorBoardWriter(store, pytest.fail)
        for index in (0, 1):
            board.add_point(store.points[str(index)], {"target": [(1, 0.5, 0.1), (2, 0.4, 0.1)]})
        board.write_snapshot(ProgressSnapshot(seconds, None, False, 1, [], 0), now=True)

    store = open_store(tmp_path)
    store.start_trial(create_params())
    for index in range(3):
        store.add_point(create_point(index, size=100 - index, round=index), bytes)
    resume_writer(50)
    resume_writer(48, rewind="end")  # A kill loses the last second of the clock.
    (trial,) = tmp_path.glob("tensorboard/trial-*")
    assert [step for step, _ in read_scalars(trial, "target/loss")] == [1, 2, 3, 4]
    assert [step for step, _ in read_scalars(tmp_path / "tensorboard/search", HYPERVOLUME_TAG)] == [
        50,
        51,
    ]
    assert len(list(tmp_path.glob("tensorboard/points/[012]/*"))) == 3


def test_a_plot_that_cannot_be_drawn_is_a_warning(tmp_path):
    store, warnings = open_store(tmp_path), []
    store.start_trial(create_params())
    store.add_point(create_point("a"), bytes)
    (tmp_path / "details/a.json").write_text("damaged")
    TensorBoardWriter(store, warnings.append).write_snapshot(
        ProgressSnapshot(0, None, False, 1, [], 0), now=True
    )
    assert [warning.partition(":")[0] for warning in warnings] == ["The plots cannot be drawn"]
    assert (tmp_path / "front.png").exists()
