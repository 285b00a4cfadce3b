"""`find_tickets` with data as an object. The search runs in this process."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import lottery
from search import find_tickets
from search.runs.data_snapshot import DATA_DIRECTORY
from tests.support.commands import invoke_lottery

LABELS = torch.arange(60) % 3
IMAGES = torch.rand(60, 3, 8, 8, generator=torch.Generator().manual_seed(0))
OVERRIDES = {
    "model": {"name": "resnet_tiny", "weights": "none"},
    "train": {"epochs": 1, "batch": 16},
    "space.keep_ratio": 1,
}


@pytest.fixture(autouse=True)
def search_in_process():
    def run_command(arguments, environment):
        invoke_lottery(*arguments)

    with patch("search.api._run_in_child_process", side_effect=run_command) as mock:
        yield mock


def test_a_run_keeps_the_splits_size_and_class_order_of_decoded_data(tmp_path):
    data = lottery.data_from((IMAGES, LABELS), classes=["red", "green", "blue"], size=6)
    card = find_tickets(data, tmp_path, trials=1, overrides=OVERRIDES).ticket().card
    assert (card.classes, card.size, card.data) == (data.classes, (6, 6), data.identity)


def test_a_run_of_a_dataset_exports_and_resumes_without_it_and_refuses_other_data(
    tmp_path, search_in_process
):
    run, options = tmp_path / "run", {"trials": 1, "overrides": OVERRIDES}
    find_tickets(TensorDataset(IMAGES, LABELS), run, **options)
    export = invoke_lottery("export", run, "--out", tmp_path / "m.onnx", "--int8", "--accept-loss")
    assert "accuracy of the file" in export.stdout
    assert "differs" not in export.stderr
    resumed = invoke_lottery("search", run / "spec.toml", "--out", run)
    assert "The budget is spent" in resumed.stderr
    find_tickets((IMAGES, LABELS), run, **options)
    (snapshot,) = (run / DATA_DIRECTORY).iterdir()

    def run_refused_command(arguments, environment):
        assert "target.data has changed" in invoke_lottery(*arguments, status=2).stderr

    search_in_process.side_effect = run_refused_command
    find_tickets((1 - IMAGES, LABELS), run, **options)
    assert list((run / DATA_DIRECTORY).iterdir()) == [snapshot]

    snapshot.write_bytes(snapshot.read_bytes()[:-100])
    with pytest.raises(lottery.InputError, match="Call find_tickets with the same data"):
        lottery.read_data(snapshot)


def test_a_refused_search_leaves_no_directory(tmp_path, search_in_process):
    search_in_process.side_effect = lottery.InputError("refused")
    with pytest.raises(lottery.InputError, match="refused"):
        find_tickets((IMAGES, LABELS), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_pickle_in_a_snapshot_is_not_loaded(tmp_path):
    np.savez(path := tmp_path / "a.images.npz", index=np.array([{}], object))
    with pytest.raises(lottery.InputError, match="allow_pickle"):
        lottery.read_data(path)
