from collections import Counter

import pytest

from lottery import InputError
from lottery.data import list_data
from tests.support.samples import create_image_directory


def count_entries(root):
    entries = list_data(root).entries
    assert all(entry.source == root / entry.name and entry.source.exists() for entry in entries)
    return Counter(f"{entry.split}/{entry.label}" for entry in entries)


def write_files(root, texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_one_hot_tables_label_each_split_and_two_labels_are_refused(tmp_path):
    create_image_directory(tmp_path, {"train": 5, "valid": 2})
    header = "filename, Unlabeled, target, crème\n"
    rows = [f"{n}.png, 0, {n % 2}, {1 - n % 2}\n" for n in range(7)]
    train = header + "".join(rows[:4]) + "4.png, 1, 0, 0\n"
    write_files(tmp_path, {"train/_classes.csv": train, "valid/_classes.csv": header + rows[5]})
    assert count_entries(tmp_path) == {"train/target": 2, "train/crème": 2, "val/target": 1}
    write_files(tmp_path, {"valid/_classes.csv": header + "5.png, 0, 1, 1\n"})
    with pytest.raises(InputError, match=r"valid/_classes.csv, line 2 .*multi-label"):
        list_data(tmp_path)


def test_a_directory_without_classes_is_read_through_its_manifest(tmp_path):
    create_image_directory(tmp_path, {"train_images": 6, "test_images": 2})
    tables = {
        "train.csv": "id,label\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(6)),
        "test.csv": "id\n6\n7\n",
        "sample_submission.csv": "id,label\n6,a\n7,a\n",
    }
    write_files(tmp_path, tables)
    assert count_entries(tmp_path) == {"train/a": 3, "train/b": 3}
    write_files(tmp_path, {"test.csv": "id,label\n6,a\n7,b\n"})
    assert count_entries(tmp_path) == {"train/a": 3, "train/b": 3, "test/a": 1, "test/b": 1}


@pytest.mark.parametrize(
    ("counts", "annotation"),
    [
        ({"images": 3}, "labels/0.txt"),
        ({"export/images/train": 3, "export/images/val": 3}, "export/labels/train/0.txt"),
        ({"train/images": 3, "valid/images": 3}, "train/labels/0.txt"),
        ({"train": 3, "valid": 3}, "train/_annotations.coco.json"),
        ({"train2017": 3, "val2017": 3}, "annotations/instances_train2017.json"),
        ({"JPEGImages": 3}, "Annotations/0.xml"),
        ({".": 3}, "0.xml"),
        ({"images": 3, "masks": 3}, "README"),
    ],
)
def test_a_detection_export_is_refused_as_such(tmp_path, counts, annotation):
    write_files(create_image_directory(tmp_path, counts), {annotation: "0 0.5 0.5 0.4 0.4"})
    with pytest.raises(InputError, match="is object detection or segmentation data"):
        list_data(tmp_path)


def test_class_directories_take_precedence_over_annotations_and_tables(tmp_path):
    create_image_directory(tmp_path, {"images/a": 3, "images/b": 3})
    texts = {"annotations/0.xml": "", "images/a/0.txt": "", "x.csv": "path,label\nimages/a/0.png,z"}
    write_files(tmp_path, texts)
    assert count_entries(tmp_path) == {"train/a": 3, "train/b": 3}
