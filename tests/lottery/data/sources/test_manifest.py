import unicodedata
from collections import Counter

import openpyxl
import pytest

from lottery import InputError, read_data
from lottery.data import list_data
from lottery.data.listing import list_images
from tests.support.samples import create_image, create_image_directory

ROWS = [(f"{'ab'[n // 4]}/{n}.png", ["rust, early", "健康"][n // 4]) for n in range(8)]
CLEAN = "path,label\n" + "".join(f'{path},"{label}"\n' for path, label in ROWS)


@pytest.fixture
def write_manifest(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return tmp_path / "list.csv"

    create_image_directory(tmp_path, {"a": 4, "b": 4})
    return write


def add_column(name, cells):
    lines = CLEAN.splitlines()
    return "".join(f"{line},{cell}\n" for line, cell in zip(lines, [name, *cells], strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        "sep=;\nFile name;Class\n" + "".join(f"{path};{label}\n" for path, label in ROWS),
        "label\tpath\n" + "".join(f" {label} \t{path}\n" for path, label in ROWS),
        "Leaves of 2026,,\n,,\n" + CLEAN.replace("\n", ",,\n,,,\n"),
        CLEAN.replace("/", "\\").replace(',"', ', "'),
        CLEAN + CLEAN,
        add_column("split", [""] * 8),
        add_column("group", ["NA", "#N/A"] * 4).replace("path,label", "filepaths,labels"),
        add_column("notes", ['"two\nlines"'] * 8),
    ],
)
def test_a_manifest_gives_the_same_data_however_it_was_saved(write_manifest, text):
    clean = read_data(write_manifest(CLEAN))
    assert (clean.classes, clean.problems) == (["rust, early", "健康"], [])
    assert read_data(write_manifest(text)).fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        (CLEAN.replace("path,label", "a,b"), "no header row.*'a,b'"),
        ("path,label\n", "no labelled images"),
        (CLEAN.replace('"', ""), "line 2: its cells do not match the header"),
        (CLEAN.replace('early"', "early", 1), "close every quote"),
        (CLEAN.replace("rust", "Rust", 1), 'line 3 has the label "rust, early", and .*line 2'),
        (CLEAN.replace(".png", ".jpg"), "files that do not exist"),
        (add_column("category", "x" * 8).replace("label", "class"), "could both be the label"),
        (add_column("split", ["train"] * 7 + ["0"]), 'line 9: the split is "0"'),
        (add_column("split", ["train"] * 7 + [""]), 'line 9: the split is ""'),
        (add_column("split,group", ["train,07"] * 7 + ["Test,7.0"]), "Keep a group in one split"),
        (add_column("usage", ["", *["train"] * 5, "val", "test"]), 'line 2: the split is ""'),
        (add_column("usage", [*["train"] * 6, "tset", "val"]), 'line 8: the split is "tset"'),
        (add_column("is_valid", [*"000001", "", "1"]), 'line 8: the column "is_valid" has ""'),
        (add_column("is_valid", "11111101"), "either validation images or usable ones"),
        (add_column("is_val,is_test", ["0,0"] * 7 + ["1,1"]), "line 9 is marked as both"),
        (add_column("a,b", ["train,val"] * 4 + ["val,train"] * 4), "could both be the split"),
        (add_column("patient_id", "11112345"), '"patient_id" has 1 value.*rename the column'),
        (add_column("split,patient", ["train,1"] * 7 + ["test,1"]), 'puts the patient "1" in test'),
        (
            add_column("patient_id,video_id", [f"{n // 2},{n % 3}" for n in range(8)]),
            'could both be the group. Call just one of them "group"',
        ),
        ("image,rust,scab\na/0.png,1,0\na/1.png,1,1\n", "line 3 has the labels.*multi-label"),
        ('image,choice\na/0.png,"{""choices"": [""a"", ""b""]}"\n', "multi-label"),
        ('image,label\na/0.png,"[{""x"": 1.5}]"\n', "object detection"),
        ("filename,class,xmin\na/0.png,cat,1\na/0.png,dog,9\n", "object detection"),
        ("path,colour,size\na/0.png,red,9\n", 'no column "label"'),
        (add_column("group", "x" * 8), "three groups or more"),
    ],
)
def test_an_ambiguous_manifest_gets_a_message_that_names_the_cause(write_manifest, text, message):
    with pytest.raises(InputError, match=message):
        read_data(write_manifest(text))


def test_text_that_is_not_utf8_is_refused_with_a_remedy(write_manifest):
    with pytest.raises(InputError, match="CSV UTF-8"):
        list_data(write_manifest(CLEAN, "utf-16"))


def test_a_row_without_a_label_and_a_missing_file_give_warnings(write_manifest):
    # b/0.png must not be mistaken for a/0.png.
    label, file = read_data(write_manifest(CLEAN + "a/0.png,,\nb/0.png,健康\n")).problems
    assert "line 10 has no label" in label
    assert file.startswith("b/0.png cannot be read")


def test_given_splits_are_used_and_no_group_spans_two_generated_splits(tmp_path):
    files = sorted(create_image_directory(tmp_path, {"a": 60, "b": 60}).glob("*/*.png"))
    leaves = {str(file): number % 25 for number, file in enumerate(files)}  # Spans both classes.
    rows = [
        f"{f},{f.parent.name},{leaves[str(f)]},{'Training' if leaves[str(f)] else 'TEST'}"
        for f in files
    ]
    (tmp_path / "list.csv").write_text("\n".join(["image,class,group,phase", *rows]))
    splits = read_data(tmp_path / "list.csv").splits
    train, val, test = ({leaves[name] for name in split.names} for split in splits.values())
    assert (test, train & val, len(train | val)) == ({0}, set(), 24)


def list_rows(manifest, **options):
    entries = list_images(manifest, **options).entries
    return [(entry.source, entry.label, entry.split, entry.group) for entry in entries]


@pytest.mark.parametrize(
    "header", ["patient_id", "PatientID", "Subject", "anon_patient_no", "StudyInstanceUID"]
)
def test_a_subject_column_supplies_the_groups(write_manifest, header):
    manifest = write_manifest(add_column(header, "12331234"))
    assert [entry.group for entry in list_data(manifest).entries] == list("12331234")


@pytest.mark.parametrize("header", ["patient_age", "leaf_colour", "annotation_id", "video_frame"])
def test_an_attribute_of_a_subject_is_not_a_group(write_manifest, header):
    manifest = write_manifest(add_column(header, "12331234"))
    assert {entry.group for entry in list_data(manifest).entries} == {""}


def test_no_patient_spans_two_generated_splits_if_lesions_are_nested_in_patients(tmp_path):
    files = sorted(create_image_directory(tmp_path, {"a": 40, "b": 40}).glob("*/*.png"))
    rows = [f"{file},{file.parent.name},{n % 40},{n % 20}" for n, file in enumerate(files)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,lesion_id,patient_id", *rows]))
    patients = {str(file): n % 20 for n, file in enumerate(files)}
    splits = read_data(tmp_path / "list.csv").splits.values()
    assert sum(len({patients[name] for name in split.names}) for split in splits) == 20


@pytest.mark.parametrize(
    ("header", "train", "held_out", "expected"),
    [
        ("usage", "train", "holdout", "test"),
        ("Usage", "Training", "PrivateTest", "test"),
        ("part", "train_set", "Held-out", "test"),
        ("usage", "ｔｒａｉｎ", "ｖａｌ", "val"),
        ("is_valid", "False", "True", "val"),
        ("isTest", "0", "1.0", "test"),
        ("is_training_image", "1", "0", "test"),
        ("holdout", "", "x", "test"),
        ("is_val,is_test", "no,no", "no,yes", "test"),
    ],
)
def test_a_split_column_is_followed_under_any_name(
    write_manifest, header, train, held_out, expected
):
    manifest = write_manifest(add_column(header, [train, train, train, held_out] * 2))
    splits = [entry.split for entry in list_data(manifest).entries]
    assert splits == ["train", "train", "train", expected] * 2


@pytest.mark.parametrize(
    ("header", "cells"),
    [("notes", ["test", *[""] * 7]), ("test", ["PCR"] * 8), ("is_valid", "1" * 8)],
)
def test_other_columns_do_not_become_splits(write_manifest, header, cells):
    entries = list_data(write_manifest(add_column(header, cells))).entries
    assert {entry.split for entry in entries} == {"train"}


@pytest.mark.parametrize(
    ("header", "cells"),
    [("patient_id", "11112222"), ("is_valid", "00010001"), ("usage", ["", *["test"] * 7])],
)
def test_format_1_ignores_subject_and_flag_columns(write_manifest, header, cells):
    expected = list_rows(write_manifest(CLEAN))
    assert list_rows(write_manifest(add_column(header, cells)), is_format1=True) == expected


def test_a_label_in_another_split_may_differ_in_case(write_manifest):
    text = add_column("split", ["test", "train", "train", "train"] * 2).replace("rust", "RUST", 1)
    assert list_data(write_manifest(text)).classes == ["rust, early", "健康"]


def test_one_hot_columns_give_the_label(write_manifest):
    expected = list_rows(write_manifest(CLEAN))
    rows = [f"{path},{1 - n // 4}.0,{n // 4}.0\n" for n, (path, _) in enumerate(ROWS)]
    assert list_rows(write_manifest('image_id,"rust, early",健康\n' + "".join(rows))) == expected


def save_workbook(path, sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_a_workbook_gives_the_same_data_as_a_csv_file(write_manifest, tmp_path):
    rows = [[], ["Leaves"], ["path", "label", "group"], *([*r, n] for n, r in enumerate(ROWS))]
    workbook = save_workbook(tmp_path / "list.xlsx", {"Notes": [["none"]], "Labels": rows})
    assert list_rows(workbook) == list_rows(write_manifest(add_column("group", range(8))))


def test_a_merged_cell_applies_to_each_of_its_rows(write_manifest, tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("path", "label"), *ROWS]:
        workbook.active.append(row)
    workbook.active.merge_cells("B2:B5")
    workbook.save(tmp_path / "list.xlsx")
    assert list_rows(tmp_path / "list.xlsx") == list_rows(write_manifest(CLEAN))


def test_several_sheets_are_splits_or_are_refused(write_manifest, tmp_path):
    first, second = [("path", "label"), *ROWS[1:]], [("path", "label"), ROWS[0]]
    workbook = save_workbook(tmp_path / "list.xlsx", {"Train": first, "Test": second})
    assert Counter(entry.split for entry in list_data(workbook).entries) == {"train": 7, "test": 1}
    with pytest.raises(InputError, match='the sheets "May", "June"'):
        list_data(save_workbook(workbook, {"May": first, "June": second}))
    workbook.write_text("<html>")
    with pytest.raises(InputError, match="cannot be read as a workbook"):
        list_data(workbook)


@pytest.mark.parametrize(("disk_form", "table_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_match_in_either_normal_form(tmp_path, disk_form, table_form):
    directory = unicodedata.normalize(disk_form, "café")
    create_image_directory(tmp_path, {directory: 6})
    rows = "".join(f"café/{n}.PNG,{n % 2}\n" for n in range(6))
    (tmp_path / "list.csv").write_text(unicodedata.normalize(table_form, "path,label\n" + rows))
    sources = [entry.source for entry in list_data(tmp_path / "list.csv").entries]
    assert sources == [tmp_path / directory / f"{n}.png" for n in range(6)]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,label", "{n},{label}"),
        ("id_code,diagnosis", "{n}.png,{label}"),
        ("annotator,choice,id,image", "1,{label},9{n},/data/upload/1/{n}.png"),
        ("choice,image", "{label},/data/upload/1/0123abc{n}-{n}.png"),
        ("choice,image", "{label},/data/local-files/?d=my%20set/train_images/{n}.png"),
        ("path,label", "C:\\Users\\me\\train_images\\{n}.png,{label}"),
    ],
)
def test_images_are_found_in_a_directory_beside_the_manifest(tmp_path, header, row):
    create_image_directory(tmp_path, {"train_images": 6})
    create_image_directory(tmp_path, {"test_images": 6})
    rows = [row.format(n=n, label="ab"[n % 2]) for n in range(6)]
    (tmp_path / "train.csv").write_text("\n".join([header, *rows]))
    entries = list_data(tmp_path / "train.csv").entries
    assert [(entry.name, entry.label) for entry in entries] == [
        (f"train_images/{n}.png", "ab"[n % 2]) for n in range(6)
    ]


def test_a_file_name_that_matches_twice_is_refused(tmp_path):
    for name in ("colour", "grey"):
        create_image_directory(tmp_path, {name: 2})
    (tmp_path / "list.csv").write_text("id,label\n0,a\n1,b\n")
    with pytest.raises(InputError, match=r"could be in .*colour or in .*grey"):
        list_images(tmp_path / "list.csv")
    create_image(0).save(tmp_path / "grey/0.jpg")
    (tmp_path / "list.csv").write_text("id,label\ngrey/0,a\n")
    with pytest.raises(InputError, match=r"0.jpg or 0.png"):
        list_images(tmp_path / "list.csv")


def test_a_path_through_a_dangling_link_is_refused(write_manifest, tmp_path):
    (tmp_path / "disk").symlink_to("unmounted")
    with pytest.raises(InputError, match="disk is a symbolic link to unmounted"):
        list_data(write_manifest(CLEAN + "disk/b/9.png,健康\n"))
