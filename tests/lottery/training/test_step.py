from functools import partial
from itertools import islice

import pytest
import torch
import torch.nn.functional as F

from lottery import Recipe
from lottery.models.inputs import to_inputs
from lottery.models.layers import get_head_keys
from lottery.models.weights import Weights
from lottery.training import step as step_module
from lottery.training.batches import draw_batches, gather_batch
from lottery.training.device_model import DeviceModel
from lottery.training.step import TrainingStep
from tests.support.samples import open_tiny_network, read_digits

RECIPE = Recipe(batch=16, weight_decay=0.01, clip=0.5)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def start():
    """A third of the weights are kept, a third frozen at zero, and a third at their value."""
    dense, generator = (
        open_tiny_network().architecture.create_initial_weights(5, 0),
        torch.Generator().manual_seed(0),
    )
    tensors, masks = dict(dense.tensors), {}
    for name, mask in dense.masks.items():
        kind = torch.randint(3, mask.shape, generator=generator)
        tensors[name], masks[name] = tensors[name].where(kind > 0, 0), kind == 2
    return Weights.from_tensors(tensors, masks)


def load_training_data(device="cpu"):
    train = read_digits().splits["train"]
    return torch.tensor(train.images).to(device), torch.tensor(train.labels).to(device)


def run_steps(start, steps, device="cpu", stages=1, recipe=RECIPE, **options):
    device_model = DeviceModel(
        open_tiny_network().architecture.build_model(5), (8, 8), RECIPE.batch, torch.device(device)
    )
    images, labels = load_training_data(device)
    images = images.cpu() if options.get("stream") else images
    step = TrainingStep(device_model, images, labels, recipe, **options)
    for _ in range(stages):
        step.begin_stage(start)
        for index, draws in enumerate(islice(draw_batches(images, labels, RECIPE, 0), steps)):
            step(draws, 0.1 / (1 + index % 3))
    return device_model.read_weights(start).tensors


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_momentum_and_weight_decay_do_not_change_frozen_weights(start, device, dtype, monkeypatch):
    monkeypatch.setattr(step_module, "select_autocast_dtype", lambda device: dtype)
    after = run_steps(start, 3 if dtype else 30, device)  # Some processors emulate bf16, slowly.
    for name, mask in start.masks.items():
        before = start.tensors[name]
        assert torch.equal(after[name][~mask].view(torch.int32), before[~mask].view(torch.int32))
        assert (after[name][mask] != before[mask]).all()


def test_the_step_matches_reference_sgd_on_the_kept_weights(start, monkeypatch):
    monkeypatch.setattr(step_module, "select_autocast_dtype", lambda device: None)
    model, (images, labels) = open_tiny_network().architecture.build_model(5), load_training_data()
    model.load_state_dict(start.tensors)
    parameters = dict(model.named_parameters())
    velocity = dict.fromkeys(parameters, 0)
    for index, draws in enumerate(islice(draw_batches(images, labels, RECIPE, 0), 3)):
        logits = model(to_inputs(gather_batch(images, draws)))
        loss = F.cross_entropy(logits, labels[draws[:, 0]], label_smoothing=0.1)
        gradients = dict(
            zip(parameters, torch.autograd.grad(loss, [*parameters.values()]), strict=True)
        )
        gradients = {name: value * start.masks.get(name, 1) for name, value in gradients.items()}
        norm = sum(value.square().sum() for value in gradients.values()).sqrt()
        assert norm > 0.5  # So that the clipping is tested.
        for name, value in parameters.items():
            decay = 0.01 * value.detach() * start.masks.get(name, 1)
            velocity[name] = 0.9 * velocity[name] + gradients[name] * 0.5 / norm + decay
            value.data -= 0.1 / (1 + index) * velocity[name]

    torch.testing.assert_close(run_steps(start, 3), dict(model.state_dict()), atol=1e-4, rtol=1e-3)


def test_every_stage_starts_with_zero_momentum(start):
    torch.testing.assert_close(run_steps(start, 3, stages=2), run_steps(start, 3), atol=0, rtol=0)


def test_head_only_changes_no_other_parameter_or_statistic(start):
    after = run_steps(start, 5, head_only=True)
    changed = {name for name in after if not torch.equal(after[name], start.tensors[name])}
    assert (
        changed
        == get_head_keys(open_tiny_network().architecture.build_model(5))
        == {"fc.weight", "fc.bias"}
    )


@needs_gpu
@pytest.mark.parametrize("head_only", [False, True])
def test_the_captured_step_agrees_with_the_eager_one(start, head_only):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        captured = run_steps(start, 20, "cuda", stages=2, head_only=head_only)
        eager = run_steps(start, 20, "cuda", head_only=head_only, capture=False)
    torch.testing.assert_close(captured, eager, atol=1e-3, rtol=1e-3)


@needs_gpu
def test_the_compiled_and_captured_step_agrees_with_the_eager_one(start, monkeypatch):
    monkeypatch.setattr(step_module, "select_autocast_dtype", lambda device: None)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        compiled = run_steps(start, 3, "cuda", stages=2, compile=True)
        eager = run_steps(start, 3, "cuda", capture=False)
    torch.testing.assert_close(compiled, eager, atol=1e-3, rtol=1e-2)


def test_the_step_compiles_as_one_graph_for_all_stages(start, monkeypatch):
    graphs = []

    def compile_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=compile_graph, fullgraph=True)
    )
    torch.testing.assert_close(run_steps(start, 3, stages=2, compile=True), run_steps(start, 3))
    assert len(graphs) == 1


def test_a_compiler_that_fails_leaves_the_step_eager(start, monkeypatch):
    def compile_graph(graph, inputs):
        raise RuntimeError("no C compiler")

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compile_graph))
    with pytest.warns(UserWarning, match="no C compiler"):
        torch.testing.assert_close(run_steps(start, 3, compile=True), run_steps(start, 3))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_images_that_stream_from_the_host_train_as_those_on_the_device(start, device):
    torch.testing.assert_close(
        run_steps(start, 3, device, stream=True), run_steps(start, 3, device), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_under_adamw_frozen_weights_stay_and_kept_ones_decay(start, device):
    undecayed, decayed = (
        run_steps(
            start, 1, device, 2, Recipe(batch=RECIPE.batch, optimizer="adamw", weight_decay=decay)
        )
        for decay in (0, 0.5)
    )
    for name, mask in start.masks.items():
        before = start.tensors[name]
        assert torch.equal(decayed[name][~mask], before[~mask])
        torch.testing.assert_close(
            undecayed[name] - decayed[name], 0.05 * before * mask, atol=1e-4, rtol=0
        )


@needs_gpu
@pytest.mark.parametrize("is_detected", [True, False])
def test_a_network_that_synchronizes_with_the_host_stays_eager(start, is_detected, monkeypatch):
    gather = TrainingStep._gather_inputs
    monkeypatch.setattr(
        TrainingStep, "_gather_inputs", lambda step: gather(step) * step._lr.new_ones(()).item()
    )
    if not is_detected:  # The capture itself fails.
        monkeypatch.setattr(TrainingStep, "_is_capturable", lambda step: True)
    with pytest.warns(UserWarning, match="not captured"):
        actual = run_steps(start, 3, "cuda")
    torch.testing.assert_close(
        actual, run_steps(start, 3, "cuda", capture=False), atol=1e-3, rtol=1e-3
    )
    assert torch.rand(1, device="cuda") < 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_float16_agrees_with_float32_and_skips_a_step_that_overflows(start, device, monkeypatch):
    monkeypatch.setattr(step_module, "select_autocast_dtype", lambda device: None)
    expected = run_steps(start, 2, device)
    monkeypatch.setattr(step_module, "select_autocast_dtype", lambda device: torch.float16)
    torch.testing.assert_close(run_steps(start, 2, device), expected, atol=1e-2, rtol=1e-2)
    monkeypatch.setattr(step_module, "_INITIAL_LOSS_SCALE", 2.0**40)
    overflowed = run_steps(start, 2, device)
    assert all(torch.equal(overflowed[name], start.tensors[name]) for name in start.masks)


def test_micro_batches_give_the_gradient_of_the_whole_batch(start, monkeypatch):
    monkeypatch.setattr(step_module, "select_autocast_dtype", lambda device: None)
    recipe = RECIPE.model_copy(update={"freeze_norm": True, "clip": 0})
    torch.testing.assert_close(
        run_steps(start, 1, recipe=recipe, micro_batch_count=3), run_steps(start, 1, recipe=recipe)
    )


def test_a_stage_does_not_inherit_the_state_of_the_loss_scaler(start, monkeypatch):
    scaler = torch.amp.GradScaler("cpu", step_module._INITIAL_LOSS_SCALE)
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *arguments, **options: scaler)
    monkeypatch.setattr(step_module, "select_autocast_dtype", lambda device: None)
    run_steps(start, 1, stages=2)
    assert scaler.state_dict()["_growth_tracker"] == 1
