import json

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from search import Run
from search.reporting.tensorboard.comparison import ComparisonWriter
from search.runs.comparison import Comparison
from tests.support.commands import invoke_lottery, list_imported_modules
from tests.support.samples import create_params, create_point, open_store


def create_run(directory, points, val_checksums=(1, 2), **spec):
    directory.mkdir(parents=True)
    store = open_store(directory, **spec)
    store.start_trial(create_params())
    for point in points:
        store.add_point(create_point(*point), bytes)
    checksums = {f"{directory}/{checksum}.png": checksum for checksum in val_checksums}
    splits = {"target": {"val": list(checksums), "checksums": checksums}}
    (directory / "splits.json").write_text(json.dumps(splits))
    return directory


@pytest.fixture
def runs(tmp_path):
    first = create_run(tmp_path / "a/run", [("tie", 0.7, 10), ("a", 0.8, 50)])
    return first, create_run(tmp_path / "b/run", [("tie", 0.7, 10), ("b", 0.9, 30)])


def test_one_table_lists_every_front_by_size_and_marks_the_joint_one(runs):
    rows = json.loads(invoke_lottery("front", *runs, "--json").stdout)
    first, second = map(str, runs)
    assert [(row["run"], row["ticket"], row["on_joint_front"]) for row in rows] == [
        (first, "tie", True),
        (second, "tie", True),
        (second, "b", True),
        (first, "a", False),
    ]
    result = invoke_lottery("front", *runs)
    lines = result.stdout.splitlines()
    assert [(line.split()[0], line.endswith("*")) for line in lines[3:5]] == [
        ("b/run", True),
        ("a/run", False),
    ]
    assert "Warning" not in result.stdout + result.stderr
    assert invoke_lottery("front", *runs, "--csv").stdout.startswith("run,ticket,")
    means = json.loads(invoke_lottery("front", *runs, "--means", "--json").stdout)
    assert {row["run"] for row in means} == {first, second}


def test_other_validation_images_and_another_objective_are_stated(runs, tmp_path):
    other = create_run(tmp_path / "c", [], (2, 3, 4), objective={"size": "macs"})
    output = " ".join(invoke_lottery("front", runs[0], other).stdout.split())
    assert "validation images of run and c differ" in output
    assert "they have 2 and 3, and share 1" in output
    assert "c searched for balanced_accuracy and macs" in output
    assert "validation images" in invoke_lottery("front", runs[0], other, "--json").stderr
    (other / "splits.json").unlink()
    assert "may differ" in invoke_lottery("front", runs[0], other, "--csv").stderr


def test_a_repeated_run_is_refused(runs):
    repeated = runs[0] / "../run"
    assert "given twice" in invoke_lottery("front", runs[0], repeated, status=2).stderr


def test_a_run_name_stays_text_in_csv_and_in_the_plot(runs, tmp_path):
    create_run(tmp_path / "=$x^$", [("c", 0.5, 5)])
    arguments = "front", "=$x^$", runs[0], "--csv", "--plot", "fronts.png"
    assert invoke_lottery(*arguments, cwd=tmp_path).stdout.splitlines()[1].startswith("./=$x^$,c")
    assert Image.open(tmp_path / "fronts.png").width == 800


def test_comparing_imports_no_torch(runs):
    assert "torch" not in list_imported_modules("front", *runs)


def test_the_board_links_curves_and_has_a_row_for_each_run_of_a_ticket(runs, tmp_path):
    (curves := runs[1] / "tensorboard/trial-000").mkdir(parents=True)
    (logs := tmp_path / "logs").mkdir()
    ComparisonWriter(logs).write_comparison(Comparison([Run(run) for run in runs]))
    assert (logs / "[b run]/trial-000").samefile(curves)
    assert len([path for path in logs.glob("points/*") if path.name != "columns"]) == 4
    tags = EventAccumulator(str(logs / "comparison")).Reload().Tags()
    assert (len(tags["images"]), len(tags["tensors"])) == (1, 1)
