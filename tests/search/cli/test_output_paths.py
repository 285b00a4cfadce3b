import shutil

import pytest
from matplotlib.figure import Figure

import lottery
from tests.support.commands import invoke_lottery
from tests.support.compilers import STORED_TICKET
from tests.support.samples import create_image_directory


@pytest.fixture
def data(tmp_path):
    return create_image_directory(tmp_path / "data", {"a": 10, "b": 10})


def test_a_preview_replaces_neither_a_training_image_nor_another_programs_plot(data, tmp_path):
    Figure().savefig(tmp_path / "plot.png")
    for path in (data / "a/0.png", tmp_path / "plot.png"):
        content = path.read_bytes()
        stderr = invoke_lottery("check", data, "--picture", path, status=2).stderr
        assert f"--picture {path} exists" in stderr
        assert path.read_bytes() == content


def test_a_preview_replaces_an_earlier_one_unless_that_is_among_the_images(data, tmp_path):
    path = tmp_path / "preview.png"
    invoke_lottery("check", data, "--picture", path)
    shutil.copy(path, data / "a")
    invoke_lottery("check", data, "--size", 4, "--picture", path)
    assert path.read_bytes() != (data / "a/preview.png").read_bytes()
    stderr = invoke_lottery("check", data, "--picture", data / "a/preview.png", status=2).stderr
    assert "is an input of this command" in stderr


def test_export_writes_the_target_of_a_link(tmp_path):
    (tmp_path / "v1.safetensors").touch()
    (tmp_path / "current.safetensors").symlink_to("v1.safetensors")
    invoke_lottery("export", STORED_TICKET, "--out", tmp_path / "current.safetensors")
    assert lottery.read_card(tmp_path / "v1.safetensors") == lottery.read_card(STORED_TICKET)


@pytest.mark.parametrize(
    "arguments",
    [
        ["export", STORED_TICKET, "--out", "NAME.onnx"],
        ["export", "NAME.runs", "--out", "model.onnx"],
        ["check", "digits", "--picture", "NAMEx.png"],
        ["predict", "NAME.onnx", "leaf.png"],
    ],
)
def test_a_260_character_name_is_rejected_with_the_value_and_the_limit(arguments, tmp_path):
    stem = "x" * 255
    arguments = [str(argument).replace("NAME", stem) for argument in arguments]
    stderr = invoke_lottery(*arguments, status=2, cwd=tmp_path).stderr
    assert stem in stderr
    assert "260 bytes, and the file system's limit is 255" in stderr
