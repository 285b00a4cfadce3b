import os
import subprocess
import sys

import pytest

from lottery import InputError
from lottery.data import list_data
from lottery.data.sources.registry import DATA_SOURCES
from search.spec.parsing import read_spec
from tests.support.commands import invoke_lottery
from tests.support.samples import create_image_directory


@pytest.mark.parametrize("name", ["a.csv", "a.XLSX", "a.zip", "a.tar.xz"])
def test_a_data_file_is_not_parsed_as_a_spec(tmp_path, name):
    (tmp_path / name).write_bytes(b"\xff")
    assert read_spec(str(tmp_path / name)).target.data == str(tmp_path / name)


def test_errors_and_help_name_every_kind_of_source():
    texts = [invoke_lottery(name, "--help").stdout for name in ("search", "check", "evaluate")]
    for read in (list_data, read_spec):
        with pytest.raises(InputError) as raised:
            read("absent")
        texts.append(str(raised.value))
    for text in texts:
        for description in filter(None, (source.description for source in DATA_SOURCES.values())):
            assert "".join(description.split()) in "".join(text.split())


def test_ordinary_images_need_no_library_for_other_formats(tmp_path):
    create_image_directory(tmp_path, {"a": 3, "b": 3})
    code = "import sys, lottery; lottery.read_data(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).split()
    optional = {"pillow_heif", "python_calamine", "PIL.ImageCms", "lottery.data.sources.archive"}
    assert "lottery.data.listing" in modules
    assert optional.isdisjoint(modules)


def test_class_names_are_printed_in_an_ascii_locale(tmp_path):
    create_image_directory(tmp_path, {"crème": 3, "rust": 3})
    command = [sys.executable, "-m", "search", "check", tmp_path]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"cr\xe8me" in output
