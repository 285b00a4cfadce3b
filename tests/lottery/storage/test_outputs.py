import os
import subprocess
import sys

import pytest

from lottery import InputError
from lottery.storage import write_outputs
from tests.support.commands import get_isolation_prefix


def write_output(path, input_paths=()):
    write_outputs({path: b"signed: new"}, "--out", rb"\Asigned", input_paths)


@pytest.mark.parametrize("old_content", [b"", b"signed: old"])
def test_an_empty_file_or_an_earlier_output_is_replaced(old_content, tmp_path):
    (tmp_path / "output").write_bytes(old_content)
    write_output(tmp_path / "output")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"signed: new"]


def test_one_foreign_file_prevents_every_write(tmp_path):
    (tmp_path / "second").write_bytes(b"not signed")
    files = dict.fromkeys([tmp_path / "first", tmp_path / "second"], b"signed")
    with pytest.raises(InputError, match=r"--out .*second exists and is not an earlier output"):
        write_outputs(files, "--out", rb"\Asigned")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"not signed"]


def test_an_input_is_not_replaced_under_another_name_even_if_it_is_an_earlier_output(tmp_path):
    (tmp_path / "input").write_bytes(b"signed: corrected")
    (tmp_path / "link").symlink_to("input")
    with pytest.raises(InputError, match="is an input of this command"):
        write_output(tmp_path / "link", [tmp_path / "missing", tmp_path / "input"])
    assert (tmp_path / "input").read_bytes() == b"signed: corrected"


@pytest.mark.parametrize("create", [os.mkdir, os.mkfifo])
def test_a_directory_or_a_pipe_is_not_replaced(create, tmp_path):
    create(tmp_path / "output")
    with pytest.raises(InputError, match="not a regular file"):
        write_output(tmp_path / "output")


@pytest.mark.parametrize("has_target", [True, False])
def test_a_chain_of_links_is_kept_and_its_target_is_written(has_target, tmp_path):
    (tmp_path / "models").mkdir()
    if has_target:
        (tmp_path / "models/v1").write_bytes(b"signed: old")
    (tmp_path / "models/latest").symlink_to("v1")
    (tmp_path / "current").symlink_to("models/latest")
    write_output(tmp_path / "current")
    assert (tmp_path / "current").is_symlink()
    assert (tmp_path / "models/v1").read_bytes() == b"signed: new"


@pytest.mark.parametrize(
    ("target", "name"), [("link", "link"), ("unmounted/model", "link"), ("unmounted", "link/model")]
)
def test_a_link_that_loops_or_leads_to_a_missing_directory_is_rejected(target, name, tmp_path):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(InputError, match=f"link is a symbolic link to {target}"):
        write_output(tmp_path / name)
    assert list(tmp_path.iterdir()) == [tmp_path / "link"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("x" * 260, "x{260} has a name of 260 bytes.* limit is 255"),
        ("葉" * 90, "has a name of 270 bytes.* limit is 255"),
        ("x" * 256 + "/model", "has a name of 256 bytes"),
        ("directory/" * 500, r"has a total of 5,\d+ bytes.* limit is 4,095"),
    ],
    ids=["file", "multibyte", "directory", "total"],
)
def test_an_overlong_path_is_rejected_with_its_length_and_the_limit(name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        write_output(tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_a_name_of_the_maximum_length_is_written(tmp_path):
    write_output(tmp_path / ("x" * 255))
    assert (tmp_path / ("x" * 255)).read_bytes() == b"signed: new"


@pytest.mark.skipif(not get_isolation_prefix("--mount"), reason="needs a mount namespace")
def test_a_disk_with_space_for_only_the_first_file_keeps_both_old_files(tmp_path):
    script = """
import pathlib, subprocess, sys
from lottery.storage import write_outputs
subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=64k", "small", sys.argv[1]])
header, source = (pathlib.Path(sys.argv[1], name) for name in ("model.h", "model.c"))
write_outputs({header: b"old", source: b"old"}, "--out", b"old")
try:
    write_outputs({header: b"new", source: bytes(100_000)}, "--out", b"old")
except OSError as error:
    print(error)
print([path.read_text() for path in header.parent.iterdir()])
"""
    command = [*get_isolation_prefix("--mount"), sys.executable, "-c", script, tmp_path]
    message, contents = subprocess.check_output(command, text=True).splitlines()
    assert "model.c would take 100,003 bytes" in message
    assert contents == "['old', 'old']"
