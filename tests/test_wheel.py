"""The built wheel, in an environment that cannot see the checkout."""

import ast
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import packages_distributions

import pytest

from tests.support.commands import get_isolation_prefix, get_private_ray_environment
from tests.support.manual import ROOT, read_code_blocks
from tests.support.samples import create_image, create_image_directory

PACKAGES = ("lottery", "search")

# Wraps the README's commands to use a network that needs no download, and to stop TensorBoard.
COMMAND_WRAPPER = """
lottery() {
  case $1 in
    search) command lottery "$@" --trials 1 --set model.name=resnet_tiny --set model.weights=none \
      --set train.epochs=8 --set train.batch=16 --set space.keep_ratio=0.125 ;;
    board) mkfifo url; bin/lottery "$@" >url & head -1 url; kill $! ;;
    *) command lottery "$@" ;;
  esac
}
"""


def run_pip(*arguments):
    subprocess.run(
        [sys.executable, "-m", "pip", "-q", *arguments, "--no-index", "--no-deps"], check=True
    )


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run_pip("wheel", "--no-build-isolation", "--wheel-dir", source, source)
    return next(source.glob("*.whl"))


def test_the_wheel_holds_every_module_stub_preset_and_c_file(wheel):
    expected = {
        str(path.relative_to(wheel.parent))
        for name in PACKAGES
        for path in (wheel.parent / name).rglob("*.*")
    }
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name
    } == expected


def test_the_readme_commands_predict_the_same_label_in_onnx_and_c(wheel, tmp_path):
    venv.create(tmp_path, symlinks=True)
    run_pip("--python", tmp_path / "bin/python", "install", wheel)
    # This adds the dependencies, but not the .pth files beside them, which name the checkout.
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    create_image_directory(tmp_path / "leaves", {"healthy": 40, "rust": 40})
    create_image(1000, tint=1, size=(60, 90)).save(tmp_path / "leaf.jpg")

    script = "source bin/activate\n" + "".join(
        block for block in read_code_blocks(ROOT / "README.md", "sh") if "leaves" in block
    )
    script += """
        python -c 'import lottery, search; print(lottery.__file__, search.__file__)'
    """
    environment = get_private_ray_environment(tmp_path)
    process = subprocess.run(
        [*get_isolation_prefix(), "bash", "-ec", COMMAND_WRAPPER + script],
        cwd=tmp_path,
        env={name: value for name, value in environment.items() if name != "PYTHONPATH"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert process.returncode == 0, process.stderr
    assert "http://127.0.0.1:" in process.stdout
    assert re.findall(r"(\w+)\t[\d.]+%", process.stdout) == ["rust"] * 2
    assert process.stdout.count(str(packages)) == 2


def iter_imports(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def test_every_import_is_a_dependency_with_a_lower_bound():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    bounded = {
        re.fullmatch(r"([\w-]+)(\[[\w,]+\])?[>~]=[\d.]+", requirement)[1] for requirement in listed
    }
    imported = {name.partition(".")[0] for package in PACKAGES for name in iter_imports(package)}
    owners = packages_distributions()
    for name in imported - {*PACKAGES, *sys.stdlib_module_names}:
        assert {owner.lower().replace("_", "-") for owner in owners[name]} & bounded, name
