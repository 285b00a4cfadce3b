import json

from PIL import Image

from search.spec.parsing import get_default_run_directory, read_spec
from tests.support.commands import invoke_lottery
from tests.support.sample_search import CLASSES
from tests.support.samples import create_image_directory


def test_check_shows_the_splits_of_the_search(run, workspace, tmp_path):
    preview = tmp_path / "leaves.png"
    process = invoke_lottery("check", workspace / "leaves", "--json", "--picture", preview)
    report = json.loads(process.stdout)
    splits = json.loads((run / "splits.json").read_text())["target"]
    assert report["splits"] == {name: len(splits[name]) for name in ("train", "val", "test")}
    assert (report["classes"], report["problems"], process.stderr) == (sorted(CLASSES), [], "")
    assert Image.open(preview).width == 800


def test_check_reports_the_imbalance_and_skipped_rows_of_a_manifest(tmp_path):
    files = sorted(create_image_directory(tmp_path, {"a": 60, "b": 3}).glob("*/*"))
    (tmp_path / "a/empty.jpg").touch()
    rows = [f"{path},{path.parent.name}" for path in [*files, files[0], tmp_path / "a/empty.jpg"]]
    manifest = tmp_path / "list.csv"
    manifest.write_text("\n".join(["path,label", *rows]))
    output = invoke_lottery("check", manifest).stdout
    for text in ("3 problems", "imbalanced", "empty.jpg cannot be read", "repeats", "1  b\n"):
        assert text in output
    assert read_spec(str(manifest)).target.data == str(manifest)
    assert get_default_run_directory(str(manifest)).name == "list"
