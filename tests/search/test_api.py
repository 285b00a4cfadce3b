"""`find_tickets`. A successful call is in the manual's example, which `test_docs.py` runs."""

import os
import subprocess
import sys

import numpy as np
import pytest

from lottery import InputError
from search import find_tickets
from search.api import format_overrides
from search.runs.manifest import read_manifest
from search.spec.parsing import read_spec
from tests.support.commands import (
    get_isolation_prefix,
    get_private_ray_environment,
    read_run_status,
)


def run_script(source, directory):
    """Run `source` as a script file, which has no `__main__` guard, and return its output."""
    (directory / "script.py").write_text(source)
    command = [*get_isolation_prefix(), sys.executable, "script.py"]
    environment = get_private_ray_environment(directory)
    return subprocess.check_output(command, cwd=directory, env=environment, text=True, timeout=200)


def test_overrides_reach_the_spec_with_their_types(tmp_path):
    weights = tmp_path / '葉 "a"\\b\n😀'
    weights.touch()
    overrides = {
        "train": {"turns": True, "lr": np.float32(0.5)},
        "train.weight_decay": 1e-5,
        "space.rewind": (0, "5%"),
        "space.retrain_lr": np.array([0.1, 0.2]),
        "space.keep_ratio": {"low": 0.1, "high": 0.2},
        "model.weights": weights,
    }
    spec = read_spec("digits", list(format_overrides(overrides)))
    assert (spec.train.turns, spec.train.lr, spec.train.weight_decay) == (True, 0.5, 1e-5)
    assert (spec.space["rewind"], spec.space["retrain_lr"]) == ([0, "5%"], [0.1, 0.2])
    assert spec.space["keep_ratio"] == {"low": 0.1, "high": 0.2}  # Without the default's `log`.
    assert spec.model.weights == str(weights)


def test_none_is_rejected_with_its_key():
    with pytest.raises(InputError, match=r"train\.lr is None"):
        find_tickets("digits", overrides={"train": {"lr": None}})


def test_the_childs_errors_are_raised_with_their_types_even_if_ray_is_imported(tmp_path):
    source = """
import lottery, ray, search
for options in ({"overrides": {"train.epoch": 1}}, {"trials": 0}, {"out": "script.py/run"}):
    try:
        search.find_tickets("digits", **options)
    except lottery.InputError as error:
        print(error)
"""
    bad_key, bad_option, bad_path = run_script(source, tmp_path).splitlines()
    assert bad_key == 'train.epoch: no such key. Did you mean "epochs"?'
    assert "--trials" in bad_option
    assert "script.py/run" in bad_path


def test_an_interrupt_of_the_caller_stops_a_search_that_was_timed_on_ray(workspace, tmp_path):
    source = f"""
import sys, search

class InterruptingStream:
    def write(self, line):
        if "busy" in line:
            raise KeyboardInterrupt

    def flush(self):
        pass

sys.stderr = InterruptingStream()
overrides = {{"model": {{"name": "resnet_tiny", "weights": "none"}}}}
try:
    search.find_tickets({os.fspath(workspace / "leaves")!r}, "run", overrides=overrides)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run_script(source, tmp_path) == "interrupted\n"
    assert read_run_status(tmp_path / "run")["state"] == "interrupted"
    assert read_manifest(tmp_path / "run").timings
