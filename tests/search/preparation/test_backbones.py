"""Whole searches over backbones in process, with small networks and random "ImageNet" weights."""

import json
import shutil
from itertools import product
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import lottery
from search import Run
from search.spec.schema import BACKBONE_DIMENSIONS, Spec
from tests.support.commands import invoke_lottery, read_front_rows, read_run_status, read_run_trials
from tests.support.samples import open_pretrained_network, patch_pretrained_weights

NETWORKS, IMAGE_SIZES, DEPTH_RATIOS = ["test_resnet", "test_efficientnet"], [16, 12], [1, 0.5]
TRIAL_COUNT = 2
ONE_ROUND = ["space.prune_rate=0.5", "space.keep_ratio=0.5"]
SPACE = [
    *ONE_ROUND,
    f"space.network={json.dumps(NETWORKS)}",
    f"space.image_size={IMAGE_SIZES}",
    f"space.depth_ratio={DEPTH_RATIOS}",
    "space.train.epochs=0.5",
    "space.train.turns=[true, false]",
]


def invoke_search(what, run_directory, overrides=(), trial_count=TRIAL_COUNT, status=0):
    options = [f"--set={override}" for override in overrides]
    options += ["--trials", trial_count] if trial_count else []
    with patch_pretrained_weights():
        return invoke_lottery("search", what, "--out", run_directory, *options, status=status)


def list_chain_trials(run_directory):
    return [trial for trial in read_run_trials(run_directory) if not trial.is_screening]


@pytest.fixture(scope="module")
def leaves(workspace):
    return workspace / "leaves"


@pytest.fixture(scope="module")
def finished_run(leaves, tmp_path_factory):
    invoke_search(leaves, directory := tmp_path_factory.mktemp("backbones"), SPACE)
    return directory


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_screening_comes_first_covers_every_depth_and_counts_as_no_trial(finished_run):
    trials = read_run_trials(finished_run)
    screenings = [trial for trial in trials if trial.is_screening]
    assert trials[0].is_screening
    assert all(trial.ended and not trial.error for trial in trials)
    assert len(trials) - len(screenings) == read_run_status(finished_run)["trials"] == TRIAL_COUNT
    points = [point for point in Run(finished_run).points if point.is_screening]
    assert [(p.network, p.image_size, p.params["depth_ratio"]) for p in points] == [
        (trial.params["network"], trial.params["image_size"], depth_ratio)
        for trial, depth_ratio in product(screenings, DEPTH_RATIOS)
    ]


def test_the_front_names_each_backbone_and_the_most_accurate_dense_network(finished_run):
    rows = read_front_rows(finished_run)
    for row in rows:
        card = lottery.read_card(finished_run / row["file"])
        assert (row["network"], row["image_size"]) == (card.network, max(card.size))
        assert row["params"]["depth_ratio"] == card.depth_ratio
    (reference,) = (row for row in rows if row["is_reference"])
    dense_rows = [row for row in read_front_rows(finished_run, "--all") if row["round"] == 0]
    assert reference in dense_rows
    assert reference["val_balanced_accuracy"] == max(r["val_balanced_accuracy"] for r in dense_rows)
    table = invoke_lottery("front", finished_run).stdout
    assert f"{reference['network']} at {reference['image_size']} pixels" in table
    assert any(reference["ticket"] in line and "reference" in line for line in table.splitlines())


def test_hparams_has_the_backbone_and_training_dimensions(finished_run):
    for point in Run(finished_run).points:
        events = EventAccumulator(str(finished_run / "tensorboard/points" / point.ticket)).Reload()
        content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        row = metadata.parse_session_start_info_plugin_data(content).hparams
        for name in ("network", "image_size", "depth_ratio", "recovery", "train.epochs"):
            assert point.params[name] == (row[name].string_value or row[name].number_value)
        assert row["train.turns"].string_value == json.dumps(point.params["train.turns"])


def test_the_tag_and_license_of_the_weights_are_printed_and_stored(leaves, run_copy):
    process = invoke_search(leaves, run_copy, SPACE)
    card = Run(run_copy).ticket().card
    assert card.weights_tag == f"{card.network}.r160_in1k"
    assert f"({card.weights_tag}, license {card.weights_license})" in process.stderr


def test_the_same_command_and_the_stored_spec_resume_to_the_same_points(leaves, run_copy, tmp_path):
    other_copy, old_points = shutil.copytree(run_copy, tmp_path / "other"), Run(run_copy).points
    invoke_search(leaves, run_copy, SPACE, TRIAL_COUNT + 1)
    invoke_search(other_copy / "spec.toml", other_copy, (), TRIAL_COUNT + 1)
    assert len(list_chain_trials(run_copy)) == TRIAL_COUNT + 1
    assert read_run_trials(run_copy) == read_run_trials(other_copy)
    assert Run(run_copy).points == Run(other_copy).points
    assert Run(run_copy).points[: len(old_points)] == old_points


def test_a_resumed_search_screens_and_prunes_only_its_changed_space(leaves, run_copy):
    old_points = Run(run_copy).points
    invoke_search(leaves, run_copy, [*SPACE, "space.image_size=8"], TRIAL_COUNT + 1)
    points = Run(run_copy).points
    assert points[: len(old_points)] == old_points
    new_points = points[len(old_points) :]
    assert {point.image_size for point in new_points} == {8}
    assert {point.is_screening for point in new_points} == {True, False}


def test_a_grid_runs_each_combination_of_the_listed_dimensions_once(leaves, tmp_path):
    fixed = ["model.name=test_resnet", "target.size=12", "train.epochs=0.3", *ONE_ROUND]
    fixed += ["space.rewind=end", "space.freeze=zero", "space.retrain_lr=0.001"]
    listed = ["space.depth_ratio=[0.25, 0.5]", "space.train.flip=[true, false]"]
    invoke_search(leaves, tmp_path, ["search.sampler=grid", *fixed, *listed], None)
    run = Run(tmp_path)
    cards = [run.ticket(point).card for point in run.points if point.round]
    combinations = [(card.depth_ratio, card.recipe["flip"]) for card in cards]
    assert sorted(combinations) == sorted(product([0.25, 0.5], [True, False]))
    assert len(read_run_trials(tmp_path)) == 4
    assert len(json.loads(invoke_lottery("front", tmp_path, "--means", "--json").stdout)) == 8


def test_random_weights_are_trained_at_each_listed_size_without_screening(leaves, tmp_path):
    overrides = ["model.name=resnet_tiny", "model.weights=none", "train.epochs=1", *ONE_ROUND]
    overrides += ["space.rewind=end", "space.freeze=zero", "space.retrain_lr=0.1"]
    invoke_search(leaves, tmp_path, [*overrides, "space.image_size=[8, 12]"])
    points = Run(tmp_path).points
    assert sorted((p.image_size, p.round) for p in points) == list(product([8, 12], [0, 1]))
    assert not any(point.is_screening for point in points)


def test_a_format_1_run_without_model_keys_resumes_as_a_search_of_one_network(tmp_path):
    manifest = json.loads((Path(__file__).parents[2] / "stored/1/run/run.json").read_text())
    spec = manifest["spec"]
    spec["model"] |= {"name": "resnet18", "weights": "imagenet", "stem": "stock"}
    spec["train"] |= {"epochs": 0.01, "flip": True}
    spec["search"]["controls"] = []
    manifest["fingerprints"]["model.weights"] = open_pretrained_network("resnet18").fingerprint
    (tmp_path / "run.json").write_text(json.dumps(manifest))

    invoke_search("digits-5-9", tmp_path, ["space.keep_ratio=1"], 1)

    run = Run(tmp_path)
    assert [(p.network, p.image_size, p.is_baseline) for p in run.points] == [("resnet18", 8, True)]
    assert run.manifest.format == 1
    assert BACKBONE_DIMENSIONS.isdisjoint(Spec(**run.manifest.spec).space)
    process = invoke_search("digits-5-9", tmp_path, ["space.depth_ratio=0.5"], status=2)
    assert "search of one network, which cannot gain space.depth_ratio" in process.stderr
