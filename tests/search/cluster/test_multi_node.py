"""`--address`, on nodes with logical GPUs that have neither the driver's files nor its code."""

import re
import signal
import tempfile
from types import SimpleNamespace

import pytest

from lottery import load
from search.runs.journal import read_points
from tests.support.commands import (
    get_isolated_cache_environment,
    invoke_lottery,
    read_front_rows,
    read_run_log,
    read_run_status,
    read_run_trials,
)
from tests.support.ray_cluster import Cluster, needs_cluster

pytestmark = [needs_cluster, pytest.mark.xdist_group("multi-node")]

GRID_SPEC = """
target = { data = "digits-5-9", size = 8 }
source = { data = "digits-0-4", size = 8, train = { epochs = 0.2, batch = 32 } }
model = { name = "mine:Network" }
train = { epochs = 0.2, batch = 32 }
search = { sampler = "grid", replicates = 2 }
cluster = { gpus_per_trial = 1, workers = 3 }

[space]
prune_rate = 0.9
keep_ratio = 0.1
rewind = 1
freeze = "zero"
retrain_lr = [0.1, 1e30]
finetune = ["kept", "head"]
criterion = "mine:score"
"""
USER_MODULES = {
    "mine.py": """
import importlib.util, os
from torch import nn
from blocks import Block

class Network(nn.Sequential):
    def __init__(self):
        super().__init__(Block(3, 8), Block(8, 8), nn.Flatten(), nn.Linear(8 * 4 * 4, 2))

def score(initial, final, gradient):
    assert not os.path.exists(__file__) and importlib.util.find_spec("mine") is None
    from scores import combine

    return combine(final, gradient)
""",
    "blocks.py": """
from torch import nn

class Block(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Conv2d(inputs, outputs, 3), nn.Softplus())
""",
    "scores.py": "def combine(final, gradient): return abs(final) + abs(gradient)",
}
ENDLESS_SPEC = """
target.data = "DATA"
model = { name = "resnet_tiny", weights = "none" }
train = { epochs = 0.5, batch = 16 }
search.sampler = "random"

[space]
prune_rate = 0.5
keep_ratio = 0.0625
criterion = "slow:score_slowly"
retrain_lr = { low = 0.01, high = 0.1 }
"""
SLOW_CRITERION = """
import os, tempfile, time

def score_slowly(initial, final):
    if os.path.exists("CONTROL/block"):
        tempfile.mkdtemp(prefix="blocked-", dir="CONTROL")
        while not os.path.exists("CONTROL/release"):
            time.sleep(0.1)
    else:
        time.sleep(0.3)
    return abs(final)
"""
"""It sleeps, as busy workers would take the cores from the processes that the test waits for.

Once the file `block` exists, it waits for the file `release`, and then no longer sleeps.
"""


@pytest.fixture(scope="module")
def cluster(shared_directory, tmp_path_factory):
    environment = get_isolated_cache_environment(tmp_path_factory.mktemp("cluster"))
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        cluster = Cluster(directory, [shared_directory], environment)
        yield cluster
        cluster.close()


@pytest.fixture(scope="module")
def first_search(cluster, tmp_path_factory):
    """A search that starts on the empty cluster, whose first node joins once it has requested 3."""
    directory = tmp_path_factory.mktemp("first-search")
    for name, text in (USER_MODULES | {"spec.toml": GRID_SPEC}).items():
        (directory / name).write_text(text)
    process = cluster.start_search(directory / "spec.toml", "--out", run := directory / "run")
    process.wait_for_output("To watch")
    groups = "ray.util.placement_group_table().values()"
    requests = f"[(group['state'], group['bundles'][0]['GPU']) for group in {groups}]"
    cluster.wait_until_true(f"{requests} == [('PENDING', 1)] * 3")
    early_trials, node = read_run_trials(run), cluster.add_node(gpus=1)
    assert process.wait_for_exit() == 0, process.output
    return SimpleNamespace(run=run, output=process.output, early_trials=early_trials, node=node)


def test_a_search_requests_all_its_workers_and_waits_for_the_first_gpu_node(first_search):
    summary = "Workers: 3, with 1 GPU each. The nodes hold 0. Waiting for more to join."
    assert summary in first_search.output
    assert first_search.early_trials == []
    run = first_search.run
    diverged = ["diverged" in (trial.error or "") for trial in read_run_trials(run)]
    assert diverged == [False, False, True, True]
    assert read_run_status(run).items() >= {"state": "finished", "trials": 4}.items()
    rows = read_front_rows(run, "--all")
    expected = sorted([(0, 0), (0, 1), *[(1, 0), (1, 1)] * 2])
    assert sorted((row["round"], row["replicate"]) for row in rows) == expected
    assert all(row["file"] and row["source_accuracy"] is not None for row in rows)


def test_a_worker_runs_a_criterion_and_a_network_that_it_cannot_import(first_search):
    pruned = [row for row in read_front_rows(first_search.run, "--all") if row["round"]]
    assert {(row["network"], row["params"]["criterion"]) for row in pruned} == {
        ("mine:Network", "mine:score")
    }
    assert len(load(first_search.run / pruned[0]["file"]).classes) == 5


def test_a_search_adapts_as_the_cluster_grows_is_shared_and_shrinks(
    cluster, first_search, workspace, tmp_path
):
    run, round_count = tmp_path / "run", 4
    (tmp_path / "slow.py").write_text(SLOW_CRITERION.replace("CONTROL", str(cluster.directory)))
    (tmp_path / "spec.toml").write_text(ENDLESS_SPEC.replace("DATA", str(workspace / "leaves")))
    arguments = [tmp_path / "spec.toml", "--out", run]
    search = cluster.start_search(*arguments)

    def get_unfinished_trials():
        """Return the last round of each trial that has started and not ended."""
        rounds = {point.trial: point.round for point in read_points(run / "journal.log")}
        return {t.number: rounds.get(t.number, 0) for t in read_run_trials(run) if not t.ended}

    def has_one_trial_per_gpu():
        counts = [node.count_training_workers() for node in (first_search.node, second_node)]
        return len(get_unfinished_trials()) == 3 and counts == [1, 2]

    search.wait_until(lambda: "trial 0 round  1" in read_run_log(run))
    second_node = cluster.add_node(gpus=2)
    search.wait_until(has_one_trial_per_gpu)

    options = ["--set=cluster.workers=1", "--set=space.keep_ratio=0.5", "--trials=1"]
    options += ["--out", tmp_path / "other"]
    other = cluster.start_search(workspace / "spec.toml", *options)
    assert read_front_rows(run)
    invoke_lottery("export", run, "--out", tmp_path / "early.safetensors")
    assert load(tmp_path / "early.safetensors").classes
    assert "Another search" in invoke_lottery("search", *arguments, status=2).stderr

    assert other.wait_for_exit() == 0, other.output
    assert "Workers: 2, with 1 GPU each. The cluster is shared with 1 other" in search.output
    # No trial is requeued if one ends just as the other search starts.
    assert read_run_log(run).count("is requeued to release its worker") <= 1
    search.wait_until(has_one_trial_per_gpu)
    search.wait_until(lambda: sum(get_unfinished_trials().values()) > 3)

    (cluster.directory / "block").touch()  # Otherwise a worker could be between two trials.
    search.wait_until(lambda: len(list(cluster.directory.glob("blocked-*"))) == 3)
    second_node.send_signal(signal.SIGKILL)
    search.wait_until(lambda: search.output.count("will be retried. Its node") >= 2)
    retried = set(map(int, re.findall(r"Trial (\d+) lost its worker", search.output)))
    (cluster.directory / "release").touch()
    search.wait_until(lambda: not retried & get_unfinished_trials().keys())
    search.send_signal(signal.SIGINT)

    assert search.wait_for_exit() == 130
    assert not any(trial.error for trial in read_run_trials(run))
    points = read_points(run / "journal.log")
    for number in retried:
        rounds = [point.round for point in points if point.trial == number and point.round]
        assert rounds == [*range(1, round_count + 1)]
    # Only the stages that were in progress are trained again.
    assert read_run_status(run)["images"] <= (len(points) + 4) * 2 * 16
    leftovers = "ray.available_resources().get('GPU'), ray.util.list_named_actors(True)"
    cluster.wait_until_true(f"({leftovers}) == (1, [])")
