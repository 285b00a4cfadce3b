import csv
import shutil

import pytest

from lottery import read_data
from tests.support.commands import invoke_lottery
from tests.support.samples import create_image_directory
from tests.support.scenes import (
    augment_image,
    create_scene,
    get_splits_by_name,
    save_image,
    save_scenes,
)


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_manifest_lists_each_file_and_gives_the_same_splits(tmp_path):
    directory = save_scenes(tmp_path / "data", range(20))
    for index, copy in enumerate(augment_image(create_scene(0), 0)):
        save_image(copy, directory / f"a/copy{index}.jpg")
    shutil.copy(directory / "a/2-original.png", directory / "a/2-repeated.png")
    (directory / "b/empty.png").touch()
    invoke_lottery("check", directory, "--manifest", manifest := tmp_path / "list.csv")

    rows = {row["path"].removeprefix("data/"): row for row in read_rows(manifest)}
    data = read_data(directory)
    assert {n: row["split"] for n, row in rows.items() if row["label"]} == get_splits_by_name(data)
    assert rows["a/copy1.jpg"]["group"] == rows["a/0-original.png"]["group"]
    assert len({row["group"] for row in rows.values() if row["label"]}) == 20
    assert "repeats a/2-original.png" in rows["a/2-repeated.png"]["note"]
    assert "cannot be read" in rows["b/empty.png"]["note"]
    assert read_data(manifest).identity == data.identity


def test_names_that_look_like_formulas_or_missing_values_stay_text(tmp_path):
    directory = create_image_directory(tmp_path, {"=1+1": 3, "-1": 3, "@a": 3, "NA": 3, "'=b": 3})
    expected = read_data(directory).identity
    invoke_lottery("check", directory, "--manifest", manifest := tmp_path / "list.csv")
    assert not any(cell[0] in "=+-@" for row in read_rows(manifest) for cell in row.values())
    assert read_data(manifest).identity == expected


def test_only_an_unedited_manifest_is_replaced(tmp_path):
    directory = create_image_directory(tmp_path / "data", {"a": 5, "b": 5})
    arguments = "check", directory, "--manifest", (manifest := tmp_path / "list.csv")
    invoke_lottery(*arguments)
    create_image_directory(directory, {"a": 1}, first_seed=99)
    invoke_lottery(*arguments)
    assert len(read_rows(manifest)) == 11

    manifest.write_text(corrected := manifest.read_text().replace(",a,", ",b,", 1))
    assert "was not replaced" in invoke_lottery(*arguments, status=2).stderr
    assert manifest.read_text() == corrected


@pytest.mark.parametrize(
    ("name", "message"), [("list.csv", "no image files"), ("list.txt", "give a .csv file")]
)
def test_a_manifest_that_could_not_be_searched_is_refused(tmp_path, name, message):
    result = invoke_lottery("check", "digits-0-4", "--manifest", tmp_path / name, status=2)
    assert message in result.stderr
    assert not (tmp_path / name).exists()
