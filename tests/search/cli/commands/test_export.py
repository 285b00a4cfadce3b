"""`lottery export` on a real run, and `predict` and `evaluate` on the exported file."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from PIL import Image

from tests.support.commands import (
    BIN_DIRECTORY,
    get_isolation_prefix,
    invoke_lottery,
    list_imported_modules,
    needs_isolation,
    read_front_rows,
    run_lottery,
)
from tests.support.sample_search import CLASSES


@pytest.fixture(scope="module")
def export_process(run, tmp_path_factory):
    """A child process, so that the libraries' warnings and logs reach its standard error."""
    return run_lottery("export", run, "--out", tmp_path_factory.mktemp("export") / "leaves.onnx")


@pytest.fixture(scope="module")
def onnx_file(export_process):
    return Path(export_process.args[-1])


@pytest.fixture(scope="module")
def point(run, export_process):
    (row,) = (row for row in read_front_rows(run) if row["ticket"] in export_process.stdout)
    return row


def test_an_export_prints_its_costs_beside_the_dense_networks(export_process, onnx_file, point):
    assert export_process.stderr == ""
    for pattern in (
        rf"bytes +{onnx_file.stat().st_size:,} +{4 * point['parameters']:,}",
        rf"non-zeros +{point['nonzero']:,} +{point['parameters']:,}",
        rf"multiply-adds +{point['macs']:,} +[\d,]+",
        r"ms an image, one core +[\d.]+ +[\d.]+",
        r"out-of-distribution test adds [\d,]+ values",
        rf"Test accuracy on record: {point['test_accuracy']:.2%}",
    ):
        assert re.search(pattern, export_process.stdout)


def test_predict_and_evaluate_reproduce_the_runs_scores(run, workspace, onnx_file, point):
    predictions = []
    for file in (onnx_file, run / point["file"]):
        report = json.loads(invoke_lottery("evaluate", file, workspace / "leaves", "--json").stdout)
        assert report["accuracy"] == point["test_accuracy"]
        assert report["balanced_accuracy"] == point["test_balanced_accuracy"]
        assert (report["interval"], report["images"]) == (point["test_interval"], 24)
        assert list(report["by_class"]) == report["classes"] == sorted(CLASSES)
        process = invoke_lottery("predict", file, workspace / "leaves/test", "--json")
        predictions.append(json.loads(process.stdout))
    onnx_rows, ticket_rows = predictions
    correct_count = sum(row["label"] == Path(row["file"]).parent.name for row in onnx_rows)
    assert correct_count / 24 == point["test_accuracy"]
    assert onnx_rows == [pytest.approx(row, abs=1e-4) for row in ticket_rows]


def test_predict_names_an_image_that_is_unlike_every_class(onnx_file, tmp_path):
    Image.new("RGB", (20, 20), "grey").save(path := tmp_path / "grey.png")
    (row,) = json.loads(invoke_lottery("predict", onnx_file, path, "--json").stdout)
    assert row["in_distribution"] is False
    assert f"{path} is unlike every class" in invoke_lottery("predict", onnx_file, path).stderr


def test_evaluate_lists_and_draws_its_errors(workspace, onnx_file, tmp_path):
    data, picture = tmp_path / "data", tmp_path / "errors.png"
    for name in CLASSES[:2]:  # No label can be right for both copies of an image.
        (data / name).mkdir(parents=True)
        with Image.open(min((workspace / "leaves/test").glob("*/*"))) as image:
            image.putpixel((0, 0), (CLASSES.index(name), 0, 0))
            image.save(data / name / "$x^$.png")
    result = invoke_lottery("evaluate", onnx_file, data, "--json", "--errors", picture)
    error, *_ = json.loads(result.stdout)["errors"]
    assert list(error) == ["file", "label", "predicted_label", "probability"]
    assert error["file"] == str(data / error["label"] / "$x^$.png")
    assert error["file"] in invoke_lottery("evaluate", onnx_file, data, "--errors", picture).stdout
    assert Image.open(picture).width == 800
    for path, message in ((error["file"], "not an earlier output"), ("e.jpg", "ends in .png")):
        result = invoke_lottery("evaluate", onnx_file, data, "--errors", path, status=2)
        assert message in result.stderr


def test_an_export_imports_none_of_the_slow_libraries(run, tmp_path):
    modules = list_imported_modules("export", run, "--out", tmp_path / "model.c")
    assert not modules & {"onnxscript", "scipy", "sklearn", "sympy", "torch._dynamo"}


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_the_text_output_names_every_class(workspace, onnx_file, command):
    output = invoke_lottery(command, onnx_file, workspace / "leaves").stdout
    assert all(name in output for name in CLASSES)


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_an_onnx_file_runs_without_torch(workspace, onnx_file, command):
    modules = list_imported_modules(command, onnx_file, workspace / "leaves")
    assert modules & {"onnxruntime", "torch"} == {"onnxruntime"}


@needs_isolation
def test_onnx_runtime_opens_no_connection_and_writes_no_file(workspace, onnx_file, tmp_path):
    (home := tmp_path / "home").mkdir()
    environment = {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")}
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", "calls"]
    command = [BIN_DIRECTORY / "lottery", "predict", onnx_file, workspace / "leaves/val"]
    subprocess.run(
        [*get_isolation_prefix(), *strace, *command],
        env=environment | {"HOME": str(home)},
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    assert "AF_INET" not in (tmp_path / "calls").read_text()
    assert not any(home.iterdir())
