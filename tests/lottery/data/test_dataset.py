import shutil

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from lottery import InputError, read_data
from tests.support.samples import create_image_directory

SPLIT = {"train/a": 4, "train/b": 4, "val/b": 2, "test/a": 2}


def get_splits_by_pixels(data):
    return {image.tobytes(): name for name, split in data.splits.items() for image in split.images}


@pytest.mark.parametrize(
    ("given", "generated"), [((), ("val", "test")), (("val",), ("test",)), (("test",), ("val",))]
)
def test_a_missing_split_takes_about_15_percent_of_each_class(tmp_path, given, generated):
    create_image_directory(
        tmp_path, {"train/a": 300, "train/b": 300} | {f"{s}/a": 14 for s in given}
    )
    data = read_data(tmp_path)
    assert [len(data.splits[name].labels) for name in given] == [14] * len(given)
    for name in generated:
        assert np.bincount(data.splits[name].labels) == pytest.approx([45, 45], abs=18)
    assert len(get_splits_by_pixels(data)) == 600 + 14 * len(given)


def test_adding_and_renaming_photographs_moves_no_old_one(tmp_path):
    before = read_data(create_image_directory(tmp_path, {"a": 60, "b": 60}))
    for index, path in enumerate(list(tmp_path.glob("*/*.png"))):
        path.rename(path.with_name(f"renamed {-index}.png"))
    assert read_data(tmp_path).fingerprint == before.fingerprint
    after = read_data(create_image_directory(tmp_path, {"a": 30, "b": 5}, first_seed=1000))
    assert get_splits_by_pixels(before).items() < get_splits_by_pixels(after).items()


def test_metadata_and_the_container_format_change_no_split(tmp_path):
    before = read_data(create_image_directory(tmp_path, {"a": 20, "b": 20}))
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Title", "edited")
    for path in list(tmp_path.glob("*/*.png")):
        image_format = "PNG" if path.parent.name == "a" else "BMP"
        Image.open(path).copy().save(path, image_format, pnginfo=tags)
    assert read_data(tmp_path).fingerprint == before.fingerprint


def test_every_size_has_the_same_images_in_the_same_order(tmp_path):
    create_image_directory(tmp_path, {"a": 150, "b": 150})
    small, large = read_data(tmp_path, 1), read_data(tmp_path, (20, 30))
    assert [s.names for s in small.splits.values()] == [s.names for s in large.splits.values()]
    assert (small.identity, small.problems) == (large.identity, [])
    assert small.fingerprint != large.fingerprint


def test_a_class_that_is_one_group_is_refused_rather_than_absent_from_val(tmp_path):
    files = create_image_directory(tmp_path, {"a": 20, "b": 5}).glob("*/*.png")
    rows = [f"{f},{f.parent.name},{'one leaf' * (f.parent.name == 'b')}" for f in files]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,group", *rows]))
    with pytest.raises(InputError, match='no image of the class "b" is left for val'):
        read_data(tmp_path / "list.csv")


def test_a_class_of_three_images_is_in_every_split(tmp_path):
    data = read_data(create_image_directory(tmp_path, dict.fromkeys("abcdefghij", 3)))
    assert all(sorted(split.labels) == list(range(10)) for split in data.splits.values())


def test_labels_follow_the_training_classes_when_val_lacks_one(tmp_path):
    data = read_data(create_image_directory(tmp_path, SPLIT))
    assert (data.classes, data.splits["val"].labels.tolist()) == (["a", "b"], [1, 1])
    assert 'val has no image of 1 class(es), such as "a"' in data.problems[0]


def test_a_training_image_never_counts_in_another_split(tmp_path):
    clean = read_data(create_image_directory(tmp_path, SPLIT))
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "test/a/copy.png")
    shutil.copy(tmp_path / "train/a/1.png", tmp_path / "val/b/copy.png")
    data = read_data(tmp_path)
    assert data.fingerprint == clean.fingerprint
    assert "test/a/copy.png repeats train/a/0.png and is skipped." in data.problems


def test_an_image_under_two_classes_is_skipped_in_both(tmp_path):
    create_image_directory(tmp_path, SPLIT)
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "train/b/copy.png")
    data = read_data(tmp_path)
    assert len(data.splits["train"].labels) == 7
    assert "under different classes" in data.problems[-1]


def test_unreadable_files_are_named_and_skipped_unless_they_are_many(tmp_path):
    create_image_directory(tmp_path, SPLIT)
    (tmp_path / "train/a/empty.jpg").touch()
    (tmp_path / "train/a/cut.png").write_bytes((tmp_path / "train/a/0.png").read_bytes()[:200])
    assert [problem.split()[0] for problem in read_data(tmp_path).problems] == [
        "val",  # Each of these two lacks a class.
        "test",
        "train/a/cut.png",
        "train/a/empty.jpg",
    ]
    (tmp_path / "train/a/phone.heic").write_text("not a image")
    with pytest.raises(InputError, match=r'3 of the 7 images of "a" cannot be read'):
        read_data(tmp_path)


def test_twelve_bits_in_sixteen_are_refused_and_not_trained_on_as_black(tmp_path):
    for number in range(6):
        (directory := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        values = np.random.default_rng(number).integers(4096, size=(9, 9), dtype=np.uint16)
        Image.fromarray(values).save(directory / f"{number}.tif")
    with pytest.raises(InputError, match="nearly black"):
        read_data(tmp_path)


def test_any_error_of_a_decoder_skips_just_that_file(tmp_path, monkeypatch):
    def fail_on_odd_image(image, float_range):
        return {}[image] if image.size == (5, 5) else image

    Image.new("RGB", (5, 5)).save(create_image_directory(tmp_path, {"a": 5, "b": 5}) / "a/odd.png")
    monkeypatch.setattr("lottery.data.decoding.normalize_image", fail_on_odd_image)
    assert read_data(tmp_path).problems == ["a/odd.png cannot be read and is skipped."]
