import shutil
from types import SimpleNamespace

import pytest

from lottery import InputError, read_data
from lottery.data import preserve_ticket_splits
from tests.support.samples import create_image_directory


def get_names(data, split):
    return {name.rpartition("/")[2] for name in data.splits[split].names}


@pytest.fixture
def old(tmp_path):
    """Data with given splits, and the card fields of a ticket that was trained on it."""
    counts = {f"{split}/{name}": 12 for split in ("train", "val", "test") for name in "ab"}
    data = read_data(create_image_directory(tmp_path / "old", counts))
    return data, SimpleNamespace(**data.card_fields)


def test_merged_splits_are_separated_again(old, tmp_path):
    data, card = old
    for split in ("train", "val", "test"):
        shutil.copytree(tmp_path / "old" / split, tmp_path / "new", dirs_exist_ok=True)
    create_image_directory(tmp_path / "new", {"c": 20}, first_seed=1000)
    merged = read_data(tmp_path / "new")
    assert get_names(merged, "train") & get_names(data, "test")
    assert get_names(merged, "test") & get_names(data, "train")
    updated = preserve_ticket_splits(merged, card)
    assert get_names(data, "test") <= get_names(updated, "test")
    assert get_names(data, "train") <= get_names(updated, "train")
    assert sum(len(split.names) for split in updated.splits.values()) == 92


def test_old_test_images_in_a_given_train_split_are_skipped(old, tmp_path):
    data, card = old
    shutil.copytree(tmp_path / "old/test", tmp_path / "old/train", dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "old/test")
    create_image_directory(tmp_path / "old", {"test/a": 3, "test/b": 3}, first_seed=1000)
    updated = preserve_ticket_splits(read_data(tmp_path / "old"), card)
    assert get_names(updated, "train") == get_names(data, "train")
    assert len(get_names(updated, "test")) == 6
    assert "24 are skipped" in updated.problems[0]


def test_data_of_only_old_test_images_is_refused(old, tmp_path):
    with pytest.raises(InputError, match="test images must not train it"):
        preserve_ticket_splits(read_data(tmp_path / "old/test"), old[1])
