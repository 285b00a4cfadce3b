import os
from collections import Counter

import pytest

from lottery import InputError
from lottery.data import list_data
from tests.support.samples import create_image, create_image_directory


def count_entries(root):
    return Counter(f"{entry.split}/{entry.label}" for entry in list_data(root).entries)


@pytest.mark.parametrize(
    ("train", "val", "test"),
    [
        ("train", "val", "test"),
        ("train_test_split/trn", "train_test_split/val", "train_test_split/tst"),
        ("Train", "valid", "TEST"),
        ("unzipped/data/training_set", "unzipped/data/Validation", "unzipped/data/TestSet"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
    ],
)
def test_splits_are_found_however_they_are_named_or_wrapped(tmp_path, train, val, test):
    create_image_directory(
        tmp_path, {f"{train}/a": 3, f"{train}/b": 4, f"{val}/b": 2, f"{test}/a": 1}
    )
    assert count_entries(tmp_path) == {"train/a": 3, "train/b": 4, "val/b": 2, "test/a": 1}


def test_classes_may_have_the_names_of_splits(tmp_path):
    create_image_directory(tmp_path, {"train": 3, "car": 3, "test tube": 3})
    assert count_entries(tmp_path) == {"train/train": 3, "train/car": 3, "train/test tube": 3}


def test_subdirectories_belong_to_their_class_and_system_files_to_none(tmp_path):
    create_image_directory(
        tmp_path, {"a": 1, "a/monday": 2, "b": 3, "__MACOSX/a": 1, ".ipynb_checkpoints": 1}
    )
    for name in ("._0.png", ".DS_Store", "Thumbs.db", "desktop.ini", "0.xml"):
        (tmp_path / "a" / name).write_text("clutter")
    create_image(99).save(tmp_path / "b" / "UPPER.JPG")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert count_entries(tmp_path) == {"train/a": 3, "train/b": 4}


def test_unlabelled_test_images_are_reported_and_skipped(tmp_path):
    create_image_directory(tmp_path, {"train/a": 3, "train/b": 3, "test": 2})
    assert count_entries(tmp_path) == {"train/a": 3, "train/b": 3}
    assert "2 image(s), such as" in list_data(tmp_path).problems[0]


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({".": 1, "train/a": 3, "train/b": 3}, "1 image(s)"),
        ({".": 1, "wrapper/a": 3, "wrapper/b": 3}, "1 image(s)"),
        ({"train/a": 3, "train/b": 3, "val/a": 1, "extra/a": 4}, "4 image(s)"),
        ({"data/a": 3, "data/b": 3, "samples": 3}, "data counts as one class"),
        ({"Cat": 3, "cat ": 3}, '2 classes are called "cat"'),
        ({"train/a": 3, "train/b": 3, "test": 0}, "test has no images"),
        ({"a": 3, "b": 3, "c": 0}, "c has no images"),
        ({"colour/a": 3, "colour/b": 3, "grey/a": 3, "grey/b": 3}, "same subdirectories"),
    ],
)
def test_skipped_files_and_ambiguous_layouts_give_a_warning(tmp_path, counts, message):
    (problem,) = list_data(create_image_directory(tmp_path, counts)).problems
    assert message in problem


def test_splits_may_be_inside_the_classes(tmp_path):
    create_image_directory(tmp_path, {"a/train": 3, "a/test": 1, "b/Train": 4, "b/val": 2})
    assert count_entries(tmp_path) == {"train/a": 3, "test/a": 1, "train/b": 4, "val/b": 2}


def test_classes_whose_names_are_not_utf8_stay_apart(tmp_path):
    names = [
        os.fsdecode(name.encode("gbk")) for name in ("健康", "锈病", "早疫病", "晚疫病", "叶霉病")
    ]
    assert len(count_entries(create_image_directory(tmp_path, dict.fromkeys(names, 3)))) == 5


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({}, "no images"),
        ({".": 3}, "no subdirectories"),
        ({"a": 5}, 'only one class, "a"'),
        ({"a": 5, "b": 1}, 'class "b" has 1 usable'),
        ({"train/a": 3, "train/b": 3, "val/rust": 1}, 'val has a class "rust" that .*train lacks'),
        ({"train": 3, "test": 3}, "could be splits or classes"),
        ({"data/train/a": 3, "data/test/a": 3, "samples": 3}, "data would be a class.*splits"),
        ({"a/train": 3, "a/test": 3, "b": 3}, "a would be a class.*splits"),
        ({"a": 3, "b": 3, "copy/a": 3, "copy/b": 3}, "copy would be a class.*classes"),
        ({"val/a": 3, "test/a": 3}, "could be splits or classes"),
        ({"train/x": 3, "train/y": 3, "car/z": 3}, "could be splits or classes"),
    ],
)
def test_an_unusable_directory_gets_a_message_that_names_the_cause(tmp_path, counts, message):
    with pytest.raises(InputError, match=message):
        list_data(create_image_directory(tmp_path, counts))


@pytest.mark.parametrize(("size", "expected"), [((30, 40), (30, 40)), ((300, 400), (168, 224))])
def test_the_native_size_is_the_image_size_up_to_224(tmp_path, size, expected):
    assert (
        list_data(create_image_directory(tmp_path, {"a": 3, "b": 3}, size)).native_size == expected
    )


def test_an_unsupported_file_gives_a_warning_and_a_link_loop_an_error(tmp_path):
    create_image(99).save(create_image_directory(tmp_path, {"a": 3, "b": 3}) / "a/photo", "PNG")
    assert "a/photo, are not read" in list_data(tmp_path).problems[0]
    (tmp_path / "a/loop").symlink_to("loop")
    with pytest.raises(InputError, match="loop cannot be read"):
        list_data(tmp_path)
    with pytest.raises(InputError, match="~nobody-here does not exist"):
        list_data("~nobody-here")


@pytest.mark.parametrize("link", ["test", "train/c", "train/st. bernard", "train/a/monday"])
def test_a_dangling_link_is_refused_by_name(tmp_path, link):
    create_image_directory(tmp_path, {"train/a": 3, "train/b": 3})
    (tmp_path / link).symlink_to("/unmounted/disk")
    for location in (tmp_path, tmp_path / link):
        with pytest.raises(InputError, match=f"{link} is a symbolic link to /unmounted/disk"):
            list_data(location)
    assert len(list_data(tmp_path, is_format1=True).entries) == 6


def test_a_class_in_another_split_may_differ_in_case(tmp_path):
    create_image_directory(tmp_path, {"train/cat": 3, "train/dog": 3, "test/Cat": 1, "val/DOG ": 2})
    assert count_entries(tmp_path) == {"train/cat": 3, "train/dog": 3, "test/cat": 1, "val/dog": 2}


def test_training_classes_that_differ_in_case_stay_apart(tmp_path):
    create_image_directory(tmp_path, {"train/a": 3, "train/A": 4, "test/A": 1})
    assert count_entries(tmp_path) == {"train/a": 3, "train/A": 4, "test/A": 1}


@pytest.mark.parametrize(
    "expected",
    [["1", "2", "10"], ["-10", "-2", "0.25", "0.5"], ["Zinc", "stage 2", "stage 10", "stage b"]],
)
def test_numbers_in_class_names_are_ordered_by_value(tmp_path, expected):
    assert (
        list_data(create_image_directory(tmp_path, dict.fromkeys(expected, 3))).classes == expected
    )
