import pytest

from benchmarks.chain_table import ChainTable, RecordedTrial, copy_subset
from benchmarks.samplers import TableReplay
from lottery.data import list_data
from search.spec.params import SCREENING_KEY, Backbone
from search.spec.schema import Spec
from search.spec.space import Space
from tests.support.samples import create_image_directory, create_point

SPACE = {
    "network": "a",
    "recovery": "both",
    "prune_rate": 0.5,
    "keep_ratio": {"low": 0.125, "high": 0.5},
    "rewind": "end",
    "retrain_lr": [0.001, 0.002, 0.003],
}


@pytest.fixture(scope="module")
def replay():
    """A table of six chains with three rounds. The size of those that freeze by trend stalls."""
    spec, trials = Spec(target={"data": "digits"}, space=SPACE), []
    for params in Space(spec.space | {"keep_ratio": 0.125}).iter_grid():
        points = [
            create_point(
                (*params.values(), index),
                0.8 + params["retrain_lr"],
                1000 if params["freeze"] == "trend" else 1000 // 2**index,
                round=index,
                params=params | {"keep_ratio": 0.5**index},
            )
            for index in (1, 2, 3)
        ]
        trials.append(RecordedTrial(params=params, points=points))
    params = trials[0].params | {"keep_ratio": 1.0}
    dense = create_point("dense", 0.8, 1000, round=0, params=params, is_screening=True)
    trials.append(RecordedTrial(params=params | {SCREENING_KEY: True}, points=[dense]))
    macs = [(Backbone("a"), 1)]
    return TableReplay(
        ChainTable(spec=spec.to_table(), class_count=2, screening_macs=macs, trials=trials)
    )


@pytest.mark.parametrize(("variant", "stages"), [("no-stopping", 18), ("default", 12)])
def test_a_replay_counts_each_stage_once_and_attains_the_whole_front(replay, variant, stages):
    points = replay.run_search(variant, warm_start=False, seed=0, stages=100)
    assert len(points) == stages
    assert replay.compute_attained_fraction(points) == 1


def test_a_replay_ends_at_its_budget(replay):
    points = replay.run_search("default", warm_start=True, seed=0, stages=2)
    assert len(points) == 2
    assert replay.compute_attained_fraction([]) == 0 < replay.compute_attained_fraction(points) < 1


def test_the_subset_has_disjoint_splits_of_every_class(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.chain_table.SPLIT_SIZES", {"train": 6, "val": 4, "test": 2})
    copy_subset(create_image_directory(tmp_path / "all", {"a": 13, "b": 6}), tmp_path / "subset")
    assert list_data(tmp_path / "subset").split_sizes == {"train": 6, "val": 4, "test": 2}
    assert len({path.read_bytes() for path in tmp_path.glob("subset/*/*/*")}) == 12
