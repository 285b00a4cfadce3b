"""No command scores a ticket on images that have trained it, by whichever route they did."""

import json
import shutil

import pytest
from PIL import Image, PngImagePlugin

from search import Run
from tests.support.commands import invoke_lottery
from tests.support.samples import create_image_directory

SPEC = """
[target]
data = "{data}"
size = 12
[train]
epochs = 1
batch = 32
[space]
keep_ratio = 1
"""
NETWORK = 'name = "resnet_tiny"\nweights = "none"\n'


def search_data(directory, data, tables):
    """Run one trial, and return the names in each split by role."""
    (spec := directory / "spec.toml").write_text(SPEC.format(data=data) + tables)
    invoke_lottery("search", spec, "--out", directory / "run", "--trials", 1)
    return json.loads((directory / "run/splits.json").read_bytes())


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A directory with images, a manifest that groups them anew, and a run on the images."""
    directory = tmp_path_factory.mktemp("first")
    images = create_image_directory(directory / "images", dict.fromkeys("abc", 60))
    names = sorted(path.relative_to(images) for path in images.glob("*/*"))
    rows = [f"{name},{name.parent},{index // 6}" for index, name in enumerate(names)]
    (images / "list.csv").write_text("\n".join(["path,label,group", *rows]))
    splits = search_data(directory, images, f"[model]\n{NETWORK}")["target"]
    (ticket,) = directory.glob("run/tickets/*")
    return images, ticket, splits


def evaluate_ticket(ticket, data):
    return json.loads(invoke_lottery("evaluate", ticket, data, "--json").stdout)


@pytest.mark.parametrize("route", ["weights", "source"])
def test_a_search_holds_out_no_image_that_trains_its_network(first, tmp_path, route):
    images, ticket, first_splits = first
    tables = {
        "weights": f'[model]\nweights = "{ticket}"\n',
        "source": f'[model]\n{NETWORK}[source]\ndata = "{images}"\nsize = 12\n'
        "[source.train]\nepochs = 1\nbatch = 32\n",
    }
    splits = search_data(tmp_path, images / "list.csv", tables[route])
    trained = splits.get("source", first_splits)["train"]
    assert set(trained).isdisjoint(splits["target"]["val"] + splits["target"]["test"])
    point = Run(tmp_path / "run").points[0]
    scores = evaluate_ticket(
        tmp_path / f"run/tickets/{point.ticket}.safetensors", images / "list.csv"
    )
    assert (scores["images"], scores["accuracy"]) == (
        len(splits["target"]["test"]),
        point.test_accuracy,
    )


def test_a_metadata_tag_changes_nothing_that_is_scored(first, tmp_path):
    images, ticket, splits = first
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Title", "edited")
    for path in shutil.copytree(images, tmp_path / "tagged").glob("*/*.png"):
        Image.open(path).copy().save(path, pnginfo=tags)
    scores = evaluate_ticket(ticket, tmp_path / "tagged")
    for error in scores["errors"]:
        error["file"] = error["file"].replace(str(tmp_path / "tagged"), str(images))
    assert scores == evaluate_ticket(ticket, images)
    assert (scores["images"], scores["trained_images"]) == (
        len(splits["test"]),
        len(splits["train"]),
    )


def test_export_counts_trained_images_apart(first, tmp_path):
    images, ticket, splits = first
    directory = create_image_directory(tmp_path / "data", dict.fromkeys("abc", 0))
    for name in splits["train"]:
        shutil.copy(images / name, directory / name)
    arguments = "export", ticket, "--data", directory, "--out", tmp_path / "copy.safetensors"
    result = invoke_lottery(*arguments)
    assert "accuracy is not measured" in result.stderr
    assert "accuracy of the file" not in result.stdout

    create_image_directory(directory, dict.fromkeys("abc", 3), first_seed=999)
    result = invoke_lottery(*arguments)
    assert f"{len(splits['train'])} image(s) that trained it" in result.stderr
    assert f"{evaluate_ticket(ticket, directory)['accuracy']:.2%}" in result.stdout
