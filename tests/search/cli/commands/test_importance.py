import json

import pytest

from search import Run
from tests.support.commands import invoke_lottery
from tests.support.samples import create_params, create_point, open_store


def test_the_json_the_table_and_the_accessor_agree(tmp_path):
    store = open_store(tmp_path)
    for trial, rewind in enumerate([0, "end", 0, "end", "end"]):
        store.start_trial(params := create_params(rewind=rewind))
        for index in (1, 2):
            score, size = 0.5 + 0.1 * (rewind == "end"), 1000 // index
            fields = {"trial": trial, "round": index, "params": params}
            store.add_point(create_point(f"{trial}-{index}", score, size, **fields), bytes)
    result = invoke_lottery("importance", tmp_path, "--json")
    unimportant = dict.fromkeys(["prune_rate", "keep_ratio", "freeze", "retrain_lr"], 0)
    assert json.loads(result.stdout) == {"rewind": pytest.approx(1)} | unimportant
    assert "Fewer than 3 trials used some value of rewind" in result.stderr
    assert list(Run(tmp_path).compute_importances()) == list(json.loads(result.stdout))
    lines = invoke_lottery("importance", tmp_path).stdout.splitlines()
    assert lines[1].split()[:3] + lines[1].split()[4:] == ["rewind", "100%", "end", "3"]


def test_a_run_without_points_says_that_trials_are_too_few(tmp_path):
    open_store(tmp_path)
    assert "Too few trials" in invoke_lottery("importance", tmp_path).stdout
