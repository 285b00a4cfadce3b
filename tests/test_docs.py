"""The manual's programs, commands, links and defaults agree with the product."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import typer.main
from PIL import Image

import lottery
from lottery.data.ticket_data.preprocessing import Preprocessor
from lottery.user_code.modules import import_from_directories
from search import Run
from search.cli.app import app
from search.spec.parsing import read_spec
from search.spec.schema import DEFAULT_SPACE, Spec
from search.spec.space import Space
from tests.support.commands import get_isolation_prefix, get_private_ray_environment, invoke_lottery
from tests.support.compilers import WARNING_FLAGS, build_program, run_program
from tests.support.manual import DOCS, PAGES, ROOT, read_code_blocks, read_python_programs
from tests.support.samples import create_untrained_ticket, read_digits, train_digits_ticket


def test_the_released_and_current_python_programs_run(tmp_path):
    code = "\n".join([*read_python_programs("python.md"), "print(model.classes)"])
    for program in read_python_programs("inspecting.md"):
        code += "\n" + program.replace("results/leaves", "results/digits")
    process = subprocess.run(
        [*get_isolation_prefix(), sys.executable, "-c", code],
        cwd=tmp_path,
        env=get_private_ray_environment(tmp_path),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert process.returncode == 0, process.stderr
    assert "Budget: 1 trial" in process.stderr
    assert "recommended" in process.stdout
    assert "['red', 'green', 'blue']" in process.stdout
    card_accuracy, onnx_accuracy, *_ = re.findall(r"^0\.\d+$", process.stdout, re.MULTILINE)
    assert card_accuracy == onnx_accuracy
    # The Optuna program prints a line for each point of the front.
    listed = set(re.findall(r"^([0-9a-f]{12}) \[", process.stdout, re.MULTILINE))
    assert listed >= {point.ticket for point in Run(tmp_path / "results/digits").front}
    assert lottery.read_card(tmp_path / "small.safetensors").figures.nonzero <= 20_000


def test_the_export_page_classifies_a_photograph_in_onnx_and_on_arm(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("leaves.onnx", "model.c"):
        lottery.export_ticket(train_digits_ticket(), lottery.Request(Path(name)))
    lottery.export_ticket(
        create_untrained_ticket("resnet18", (8, 8), 1),
        lottery.Request(Path("plain.safetensors"), plain=True),
    )
    photo = Image.fromarray(read_digits().splits["test"].images[0]).resize((640, 480))
    photo.save("leaf.jpg", quality=100, subsampling=0)
    (expected,) = lottery.predict(lottery.open_classifier("leaves.onnx"), ["leaf.jpg"])
    for code in read_python_programs("export.md"):
        exec(code, {})
    assert set(capsys.readouterr().out.splitlines()) == {expected.label}

    program = build_program(
        tmp_path, ["aarch64-linux-gnu-gcc", "-O3"], (DOCS / "label.c").read_text()
    )
    Image.open("leaf.jpg").save("leaf.ppm")
    frame = Path("leaf.ppm").read_bytes()
    lines = run_program(program, 2 * frame).decode().splitlines()
    assert [line.split()[0] for line in lines] == [expected.label] * 2
    assert abs(float(lines[0].split()[1][:-1]) - 100 * expected.probability) < 2
    for invalid_input in (frame[:-1], Path("leaf.jpg").read_bytes()):
        assert subprocess.run(program, input=invalid_input, capture_output=True).returncode == 2


@pytest.mark.parametrize("is_int8", [False, True])
def test_a_c_export_is_a_labelling_program_under_its_main_macro(tmp_path, is_int8):
    ticket, data = train_digits_ticket(), read_digits()
    source, program = tmp_path / "leaves.c", tmp_path / "label"
    lottery.export_ticket(ticket, lottery.Request(source, is_int8, accept_loss=is_int8), data)
    run_program(["cc", *WARNING_FLAGS, "-DLEAVES_MAIN", source, "-lm", "-o", program])
    image_path = tmp_path / "digit.ppm"
    Image.fromarray(data.splits["test"].images[0]).save(image_path)
    model = ticket.model()
    expected = model.classes[model(model.transform(Image.open(image_path))[None]).argmax()]
    assert run_program([program], image_path.read_bytes()).decode().split()[0] == expected


def write_extending_files():
    Path("methods.py").write_text(read_code_blocks("extending.md", "python")[0])
    Path("compare.toml").write_text(*read_code_blocks("extending.md", "toml"))


def test_the_extending_page_compares_a_criterion_with_magnitude(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_extending_files()
    search, front = map(shlex.split, read_code_blocks("extending.md", "sh")[0].splitlines())
    invoke_lottery(*search[1:])
    assert "methods:score_growth" in invoke_lottery(*front[1:]).stdout
    rows = json.loads(invoke_lottery(*front[1:], "--json").stdout)
    means = [(row["params"]["criterion"], row["replicates"]) for row in rows if row["round"] == 2]
    assert sorted(means) == [("magnitude", 3), ("methods:score_growth", 3)]
    assert Path("results/compare/means.png").exists()

    def run_in_this_process(arguments, environment):
        with patch.dict(os.environ, environment):
            invoke_lottery(*arguments)

    monkeypatch.setattr("search.api._run_in_child_process", run_in_this_process)
    with import_from_directories([tmp_path]):
        exec(read_code_blocks("extending.md", "python")[1], {})
    assert "methods:score_growth(bonus=10)" in capsys.readouterr().out


def test_the_onnx_example_prepares_alpha_and_16_bits_as_predict_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lottery.export_ticket(train_digits_ticket(), lottery.Request(Path("leaves.onnx")))
    (code,) = (c for c in read_code_blocks("export.md", "python") if "onnxruntime" in c)
    assert code.index("ORT_DISABLE_TELEMETRY") < code.index("import onnxruntime")
    values = np.random.default_rng(0).integers(2**16, size=(20, 20, 4), dtype=np.uint16)
    for array in (values[..., 0], values.astype(np.uint8), values[..., :2].astype(np.uint8)):
        Image.fromarray(array).save("leaf.jpg", "PNG")
        exec(code, variables := {})
        expected = Preprocessor((8, 8)).read_pixels(Path("leaf.jpg"))
        np.testing.assert_allclose(variables["pixels"], expected, atol=1)


COMMANDS = [
    line
    for page in PAGES
    for block in read_code_blocks(page, "sh")
    for line in block.replace("\\\n", " ").splitlines()
    if line.startswith("lottery ")
]


@pytest.mark.parametrize("line", COMMANDS)
def test_every_command_parses_and_every_search_has_a_valid_spec(line, tmp_path, monkeypatch):
    """`make_context` raises for an unknown option. `test_wheel.py` runs the README's commands."""
    monkeypatch.chdir(tmp_path)
    for directory in ("leaves", "tomato64"):
        Path(directory).mkdir()
    Path("leaves.csv").touch()
    write_extending_files()
    Path("results").symlink_to(ROOT / "results")
    _, name, *arguments = shlex.split(line, comments=True)
    params = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    if name == "search":
        assert read_spec(params["what"], params["overrides"] or ()).target.data


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_experiments_page_has_a_grid_of_three():
    spec = Spec(**tomllib.loads(*read_code_blocks("experiments.md", "toml")))
    assert [params["rewind"] for params in Space(spec.space).iter_grid()] == [0, "5%", "end"]


def test_the_spec_page_has_a_valid_example_and_the_actual_defaults():
    example, defaults = map(tomllib.loads, read_code_blocks("spec.md", "toml"))
    assert Spec(**example).train.turns
    assert defaults["space"] == DEFAULT_SPACE
    page = (DOCS / "spec.md").read_text("utf-8")
    for key, value in lottery.Recipe().model_dump(exclude={"epochs", "batch"}).items():
        assert f"| `{key}` | `{str(value).lower()}` |" in page
