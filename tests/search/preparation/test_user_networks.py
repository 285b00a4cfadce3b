"""Whole searches of the user's networks, in process."""

import json
import pickle
import sys
from pathlib import Path

import pytest
import torch

import lottery
from lottery.stages.keys import DenseKey, TaskKey
from lottery.user_code import UserCode
from search import Run
from tests.lottery.tasks import create_small_task
from tests.support import networks
from tests.support.commands import invoke_lottery
from tests.support.samples import collect_tickets

SOURCE = Path(networks.__file__).read_text()
SHORT_CHAIN = ["space.prune_rate=0.5", "space.keep_ratio=0.5"]
ONE_NETWORK = [*SHORT_CHAIN, "train.epochs=0.2", "train.batch=32", "target.size=8"]


def invoke_search(directory, run_name, overrides, status=0):
    options = ["--out", run_name, "--trials", 1, *(f"--set={text}" for text in overrides)]
    return invoke_lottery("search", "digits-5-9", *options, cwd=directory, status=status)


def test_a_network_is_screened_at_the_size_it_accepts_and_exports_without_its_code(tmp_path):
    (tmp_path / "nets.py").write_text(SOURCE)
    overrides = [*SHORT_CHAIN, 'space.network=["nets:LeNet"]', "space.train.epochs=0.2"]
    assert "from its own weights" in invoke_search(tmp_path, "run", overrides).stderr
    (tmp_path / "nets.py").write_text("raise SystemExit('imported')")
    points = Run(tmp_path / "run").points
    assert {(point.network, point.image_size) for point in points} == {("nets:LeNet", 8)}
    assert points[0].is_screening
    assert points[-1].nonzero < points[0].nonzero

    invoke_lottery("export", "run", "--out", "m.safetensors", cwd=tmp_path)
    expected = lottery.read_card(tmp_path / "m.safetensors").figures.test_accuracy
    invoke_lottery("export", "m.safetensors", "--out", "m.onnx", cwd=tmp_path)
    for name in ("m.safetensors", "m.onnx"):
        report = invoke_lottery("evaluate", name, "digits-5-9", "--json", cwd=tmp_path).stdout
        assert json.loads(report)["accuracy"] == pytest.approx(expected)
    assert "nets" not in sys.modules


def test_only_an_edit_of_a_networks_own_code_renames_its_stages(tmp_path):
    def create_key(source):
        (tmp_path / "nets.py").write_text(source)
        network = lottery.open_network(UserCode.from_reference("nets:LeNet", [tmp_path]))
        task = TaskKey.from_task(network.architecture, create_small_task())
        return DenseKey(task=task, initial_digest=network.fingerprint, chain_seed=0)

    key = create_key(SOURCE)
    assert create_key(SOURCE.replace("x.sum() > 0", "x.sum() > 1")).name == key.name
    # The dropout rate changes neither the graph nor the weights.
    edited_key = create_key(SOURCE.replace("x, 0.1,", "x, 0.2,"))
    assert edited_key.name != key.name
    assert edited_key.seed == key.seed


def test_a_worker_runs_a_network_that_imports_a_module_which_it_lacks(tmp_path):
    (tmp_path / "scaling.py").write_text("import scaling\ndef double(x): return 2 * x")
    call = "import scaling; x = self.features(scaling.double(x))"
    (tmp_path / "nets.py").write_text(SOURCE.replace("x = self.features(x)", call))
    network = lottery.open_network(UserCode.from_reference("nets:LeNet", [tmp_path]))
    architecture = pickle.loads(pickle.dumps(network.architecture))
    with architecture.use_code():
        assert architecture.build_model(5)(torch.rand(2, 3, 8, 8)).shape == (2, 5)


def test_weights_are_the_networks_own_unless_they_are_none_or_a_file(tmp_path):
    module, path = networks.LeNet(), tmp_path / "weights.safetensors"
    code = UserCode.from_object(module)
    assert torch.equal(lottery.open_network(code).body.tensors["conv.bias"], module.conv.bias)
    assert lottery.open_network(code, "none").body is None
    chain = lottery.Chain(lottery.open_network(code), create_small_task(step_count=1))
    (ticket := collect_tickets(chain, keep_ratio=0.5)[-1]).save(path)
    network = lottery.open_network(code, path)
    assert network.kept_count == ticket.weights.kept_count < network.prunable_count


def test_a_network_whose_output_is_not_its_heads_is_not_screened():
    class Negated(networks.LeNet):
        def forward(self, x):
            return -super().forward(x)

    assert not lottery.open_network(UserCode.from_object(Negated)).is_screenable


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("x = self.features(x)", "x = 1 / 0", ['nets.py", line', "1 / 0", "ZeroDivisionError: "]),
        ("Linear(16, 10)", "Linear(16, ten)", ["in __init__", "NameError: name 'ten'"]),
        ("x = self.features(x)", "x = self.features(x if x.sum() else -x)", ["cannot be stored"]),
        ("x = self.features(x)", "x = self.features(x.erfinv())", ["'erfinv.default' is not"]),
        ("return self.head(F", "return x, self.head(F", ["it returns tuple"]),
        ("self.hidden, self.head = nn.Linear(96, 16), nn.Linear(16, 10)",
         "self.head, self.hidden = nn.Linear(16, 10), nn.Linear(96, 16)",
         ["taken to be `hidden`"]),
        ("__init__(self):", "__init__(self, width):", ["without arguments", "'width'"]),
        ("nn.Linear(96, 16)", "nn.LazyLinear(16)", ["lazy layers"]),
    ],
)  # fmt: skip
def test_an_unusable_network_is_refused_once_and_before_training(old, new, expected, tmp_path):
    (tmp_path / "nets.py").write_text(SOURCE.replace(old, new, 1))
    stderr = invoke_search(tmp_path, "run", [*ONE_NETWORK, "model.name=nets:LeNet"], 2).stderr
    assert [stderr.count(text) for text in expected] == [1] * len(expected), stderr
    assert "nets:LeNet" in stderr
    assert "lottery/models" not in stderr
    assert not (tmp_path / "run").exists()
