"""The exit statuses and import costs that all commands share."""

import shutil

import pytest

from tests.support.commands import invoke_lottery, list_imported_modules


@pytest.fixture(scope="module")
def workspace_copy(workspace, run, tmp_path_factory):
    return shutil.copytree(workspace, tmp_path_factory.mktemp("copy") / "workspace")


def read_modification_times(directory):
    paths = (path for path in directory.rglob("*") if path.name != ".lock")
    return {path: path.is_file() and path.stat().st_mtime_ns for path in paths}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search nowhere", "nowhere does not exist"),
        ("search leaves --set train.epoch=1", "train.epoch: no such key"),
        ("check leaves --manifest s3://bucket/a.csv", "is a URL"),
        ("search spec.toml --out new --set space.rewind=9", "rewind: step 9"),
        ("search spec.toml --set train.lr=0.5", "train.lr was 0.03 and is now 0.5"),
        ("search spec.toml --out spec.toml/run", "spec.toml/run"),
        ("board leaves", "leaves is not a run"),
        ("front leaves", "leaves is not a run"),
        ("front results/spec --json --csv", "not both"),
        ("check leaves --picture t.jpg", "--picture t.jpg"),
        ("export results/spec --out t.pt", ".safetensors, .onnx or .c"),
        ("export results/spec --out t.safetensors --int8", "--int8"),
        ("predict spec.toml leaves", "not a ticket"),
        ("evaluate t.onnx leaves", "t.onnx does not exist"),
        ("export results/spec --out t.safetensors --max-macs 1", "No ticket has macs"),
        ("export results/spec --out t.safetensors --ticket 0", 'no ticket "0"'),
        ("export results/spec --out t.safetensors --within 1 --ticket 0", "only one"),
        ("export results/spec --out results/spec/tickets/t.safetensors", "tickets directory"),
        ("export spec.toml --out t.safetensors", "not a ticket"),
    ],
)
def test_bad_input_exits_with_status_2_and_modifies_nothing(workspace_copy, arguments, message):
    times_before = read_modification_times(workspace_copy)
    process = invoke_lottery(*arguments.split(), status=2, cwd=workspace_copy)
    assert message in process.stderr
    assert (process.stdout, read_modification_times(workspace_copy)) == ("", times_before)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("--help", 0),
        ("front {run}", 0),
        ("search digits --set space.freeze=thaw", 2),
        ("export {run} --out {out}.pt", 2),
        ("export {run} --out {out}.onnx --max-macs 1", 2),
        ("export {run}/spec.toml --out {out}.c", 2),
    ],
)
def test_help_front_and_input_errors_import_neither_torch_nor_ray(run, tmp_path, arguments, status):
    argv = [argument.format(run=run, out=tmp_path / "model") for argument in arguments.split()]
    assert list_imported_modules(*argv, status=status) & {"typer", "torch", "ray"} == {"typer"}
