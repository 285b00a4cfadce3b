"""Searches with the user's criteria, allocations and freezing policies."""

import shutil
from pathlib import Path

import pytest

import lottery
from search import Run
from search.spec.object_overrides import share_objects
from search.spec.parsing import read_spec
from tests.support.commands import invoke_lottery, read_run_status, read_run_trials
from tests.support.sample_search import write_workspace

METHODS = """
from pathlib import Path

from lottery.pruning.allocations import allocate_by_lamp

Path("imported").touch()

def magnitude(initial, final):
    return abs(final)

def lamp(layers, total, rng):
    return allocate_by_lamp(layers, total, rng)

def broken(initial, final):
    raise RuntimeError("a " + "mistake")

def unary(final): ...

def create_network():
    from torch import nn

    layers = nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 4, 3, 2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(36, 3))
"""
SPEC = """
target = { data = "../leaves", size = 16 }
model = { name = "mine:create_network" }
train = { epochs = 0.5, batch = 16 }
search = { sampler = "grid" }
space = { prune_rate = 0.8, keep_ratio = 0.2, rewind = "end", freeze = "zero", retrain_lr = 0.1 }
"""


@pytest.fixture
def methods_file(tmp_path, monkeypatch):
    """The user's module, beside a spec that is outside the working directory."""
    monkeypatch.chdir(write_workspace(tmp_path))
    monkeypatch.setenv("LOTTERY_CACHE", str(tmp_path / "cache"))
    Path("project").mkdir()
    Path("project/spec.toml").write_text(SPEC)
    (path := tmp_path / "project/mine.py").write_text(METHODS)
    return path


def run_search(*assignments, out="run", status=0):
    options = [f"--set=space.{assignment}" for assignment in assignments]
    return invoke_lottery("search", "project/spec.toml", *options, "--out", out, status=status)


def test_copies_equal_the_built_in_methods_and_an_edit_retrains_only_its_stages(methods_file):
    space = 'criterion=["magnitude", "mine:magnitude"]', 'allocation=["lamp", "mine:lamp"]'
    run_search(*space)
    dense, *pruned = Run("run").points
    assert len({point.ticket for point in pruned}) == 4
    assert len({Run("run").ticket(point).weights.fingerprint for point in pruned}) == 1
    assert len({(p.val_accuracy, p.test_accuracy, p.nonzero, p.macs) for p in pruned}) == 1

    methods_file.write_text(METHODS.replace("abs(final)", "final**2"))
    message = run_search(*space, status=2).stderr
    assert "the code of mine:magnitude (space.criterion) has changed" in message
    assert "mine:lamp" not in message
    run_search(*space, out="edited")
    assert (
        5 * read_run_status(Path("edited"))["images"] == 2 * read_run_status(Path("run"))["images"]
    )
    shared = {point.ticket for point in Run("edited").points} & {p.ticket for p in (dense, *pruned)}
    assert len(shared) == 3

    methods_file.write_text(METHODS.replace("4, 3, 2), nn.ReLU()", "4, 3, 2), nn.Tanh()"))
    message = run_search(*space, status=2).stderr
    assert "search: the code of mine:create_network (model.name) has changed. " in message


def test_opening_a_run_or_a_ticket_neither_imports_nor_unpickles(methods_file, monkeypatch):
    run_search("criterion=mine:magnitude", "allocation=mine:lamp")
    Path("imported").unlink()
    for directory in (".", "run"):
        shutil.copy(methods_file, directory)
    monkeypatch.syspath_prepend(methods_file.parent)
    for function in ("pickle.load", "pickle.loads", "torch.load"):
        monkeypatch.setattr(function, lambda *_, **__: pytest.fail("It unpickled a file."))
    monkeypatch.setattr("search.cli.commands.board._serve_logs", lambda *_: None)

    shutil.copytree("run", "copy")
    for command in ("front", "board"):
        invoke_lottery(command, "run", "copy")
    invoke_lottery("status", "run")
    ticket = Run("run").points[-1].ticket
    invoke_lottery("export", "run", "--ticket", ticket, "--out", "ticket.safetensors")
    assert lottery.load("ticket.safetensors").classes
    assert not Path("imported").exists()


def test_an_exception_is_shown_once_and_its_trials_run_again_after_a_fix(methods_file):
    space = "criterion=mine:broken", "retrain_lr=[0.1, 0.01]"
    output = run_search(*space, status=1).stderr
    assert output.count("RuntimeError: a mistake") == output.count("Traceback") == 1
    assert output.count("File ") == 1
    assert f'File "{methods_file}", line 15, in broken\n' in output
    assert "Trial 1 failed. mine:broken raised RuntimeError." in output

    methods_file.write_text(METHODS.replace("raise RuntimeError", "return final # "))
    assert "mine:broken has changed, so 2 failed trials" in run_search(*space).stderr
    assert [(t.ended, t.error) for t in read_run_trials(Path("run"))] == [(True, None)] * 2
    assert not Run("run").problems


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("criterion=mine.magnitude", "or your function as module:attribute"),
        ("criterion=other:magnitude", "space.criterion: there is no module other in "),
        ("freeze=mine:unary", "should be a function of (initial, final), but it takes (final)"),
        ("allocation=math:pi", "should be a function of (layers, total, rng), not 3.14"),
    ],
)
def test_an_invalid_reference_is_refused_before_the_search(methods_file, assignment, message):
    assert message in run_search(assignment, status=2).stderr
    assert not Path("run").exists()


def test_objects_get_distinct_references_that_another_process_resolves(monkeypatch):
    criteria = ["taylor", lambda initial, final: 1, lambda initial, final: 2]
    with share_objects({"space": {"criterion": criteria}}) as (values, environment):
        names = values["space"]["criterion"]
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        spec = read_spec("digits", [f"space.criterion={names}"])
    assert [name.partition(":")[2] for name in names] == ["", "<lambda>", "<lambda>#2"]
    assert [spec.user_code[name].call(0, 0) for name in names[1:]] == [1, 2]
