from pathlib import Path

import pytest

from lottery import InputError, read_data
from search.runs.manifest import Manifest
from search.runs.resume import adopt_stored_schedule, validate_same_content
from search.runs.splits_file import write_splits
from search.spec.schema import Spec
from tests.support.samples import create_image, create_image_directory

FITTED = Spec(target={"data": "/old/leaves"}).with_schedule("target", (64, 64), 1.25, 32)
STORED = Manifest(spec=FITTED.to_table(), fingerprints={"target.data": "abc"}, timings=[])


def test_a_resumed_run_keeps_its_schedule_when_data_moves_and_budget_and_space_change():
    requested = Spec(target={"data": "/new/leaves"}, budget={"time": "9h"}, space={"rewind": 3})
    spec = adopt_stored_schedule(requested, STORED, Path("run"))
    assert (spec.target.size, spec.train.epochs, spec.train.batch) == ((64, 64), 1.25, 32)
    assert (spec.budget.time, spec.space["rewind"]) == ("9h", 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": {"epochs": 2}}, "train.epochs was 1.25 and is now 2"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"source": {"data": "digits"}}, r"\[source\] was added"),
    ],
)
def test_any_other_change_is_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        adopt_stored_schedule(Spec(target={"data": "/old/leaves"}, **change), STORED, Path("run"))


@pytest.mark.parametrize("target", [{"data": "leaves"}, {"data": "leaves", "size": 64}])
def test_a_search_over_backbones_resumes_unchanged_and_refuses_an_added_key(target):
    table = {"target": target, "space": {"network": ["resnet18"]}}
    stored = STORED.model_copy(update={"spec": Spec(**table).to_table()})
    assert adopt_stored_schedule(Spec(**table), stored, Path("run")).to_table() == stored.spec
    with pytest.raises(InputError, match=r"train\.lr was omitted and is now 0\.5"):
        adopt_stored_schedule(Spec(**table, train={"lr": 0.5}), stored, Path("run"))


def test_changed_weights_are_refused():
    stored = STORED.model_copy(update={"fingerprints": {"model.weights": "abc"}})
    with pytest.raises(InputError, match=r"content of model\.weights has changed\. Only"):
        validate_same_content({"model.weights": "xyz"}, {}, stored, Path("run"))


def test_changed_data_is_refused_with_the_images_that_differ(tmp_path):
    counts = {f"{split}/{name}": 3 for split in ("train", "val", "test") for name in "ab"}
    leaves = create_image_directory(tmp_path / "leaves", counts)
    write_splits(tmp_path, {"target": read_data(leaves)})
    create_image(100).save(leaves / "train/a/0.png")
    create_image(101).save(leaves / "val/a/new.png")
    (leaves / "train/a/1.png").rename(leaves / "train/b/1.png")
    (leaves / "train/b/3.png").rename(leaves / "train/b/only renamed.png")

    with pytest.raises(InputError) as error_info:
        validate_same_content({"target.data": "x"}, {"target": read_data(leaves)}, STORED, tmp_path)

    assert (
        "the content of target.data has changed (2 added: train/b/1.png, val/a/new.png; "
        "1 edited: train/a/0.png; 1 removed: train/a/1.png)."
    ) in str(error_info.value)
