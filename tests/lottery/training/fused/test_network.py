import copy
from dataclasses import replace

import pytest
import torch

import lottery
from lottery.models.architecture import Architecture
from lottery.models.layers import get_prunable_weights
from lottery.models.pooled_inputs import FeatureNetwork, select_feature_layers
from lottery.models.weights import Weights
from lottery.training import trainer as trainer_module
from lottery.training.device_model import DeviceModel, supports_fusion
from lottery.training.trainer import Trainer
from tests.support.samples import create_task, open_pretrained_network, sparsify_model

CPU = torch.device("cpu")


def create_models(name, depth_ratio, size, keep):
    """Return a plain model, a fused one with the same sparse weights, and those weights."""
    architecture = replace(Architecture.from_name(name), depth_ratio=depth_ratio)
    plain = sparsify_model(architecture.build_model(3), size, keep)
    masks = {key: weight != 0 for key, weight in get_prunable_weights(plain).items()}
    weights = Weights.from_tensors(plain.state_dict(), masks)
    fused = DeviceModel(copy.deepcopy(plain), size, 16, CPU, fuse=True)
    fused.load_weights(weights)
    return plain, fused.model, weights


def assert_relatively_close(actual, expected):
    assert (actual.flatten() - expected.flatten()).norm() <= 2e-3 * expected.norm() + 1e-4


@pytest.mark.parametrize(
    ("name", "depth_ratio", "size", "keep", "image_count"),
    [
        ("mobilenetv3_large_075", 1, (33, 50), 0.1, 5),
        ("mobilenetv3_large_100", 0.4, (24, 17), 1, 16),
        ("mobilenetv3_large_150d", 0.1, (16, 16), 0.5, 1),
        ("mobilenetv3_small_050", 1, (1, 40), 1, 3),
        ("mobilenetv3_small_100", 0.75, (32, 32), 0.01, 2),
    ],
)
def test_logits_features_and_gradients_equal_those_of_torch(
    name, depth_ratio, size, keep, image_count
):
    plain, fused, weights = create_models(name, depth_ratio, size, keep)
    layers = select_feature_layers(plain, size)
    # The first pass leaves gradients in the feature maps, and more images than the second has.
    fused(torch.rand(16, 3, *size)).sum().backward()
    fused.zero_grad()
    images, slopes = torch.rand(image_count, 3, *size), torch.randn(image_count, 3)
    outputs = [FeatureNetwork(model, layers)(images) for model in (fused, plain)]
    sum((logits * slopes).sum() for logits, _ in outputs).backward()

    for actual, expected in zip(*outputs, strict=True):
        assert_relatively_close(actual, expected)
    for key, parameter in plain.named_parameters():
        stored = weights.layers[key].indices if key in weights.layers else slice(None)
        assert_relatively_close(fused.get_parameter(key).grad, parameter.grad.flatten()[stored])


def test_results_do_not_depend_on_the_thread_count():
    _, fused, _ = create_models("mobilenetv3_small_050", 1, (32, 32), 0.3)
    images, results, thread_count = torch.rand(7, 3, 32, 32), [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            logits = fused(images)
            results.append([logits, *torch.autograd.grad(logits.sum(), [*fused.parameters()])])
    finally:
        torch.set_num_threads(thread_count)
    torch.testing.assert_close(*results, rtol=1e-6, atol=0)


def test_nan_reaches_the_logits():
    _, fused, _ = create_models("mobilenetv3_small_050", 0.4, (16, 16), 1)
    fused.conv_stem.weight.data[0] = torch.nan
    assert fused(torch.rand(2, 3, 16, 16)).isnan().all()


@pytest.mark.parametrize(
    ("batch", "options"), [(8, {"freeze": "trend"}), (40, {"granularity": "channel"})]
)
def test_successive_stages_train_as_in_torch(batch, options, monkeypatch):
    network = open_pretrained_network("mobilenetv3_small_050").truncate_blocks(0.4)
    task = create_task(batch=batch, epochs=0.15, freeze_norm=True, lr=0.02)
    settings = lottery.Settings(keep_ratio=0.25, prune_rate=0.5, retrain_lr=0.001, **options)
    starts = [
        each.ticket.weights for each in lottery.Chain(network, task, device="cpu").run(settings)
    ]

    def compute_updates():
        trainer = Trainer(network.architecture, task, "cpu")
        pairs = [(start.tensors, trainer.train_stage(start, 0).weights.tensors) for start in starts]
        return [torch.cat([(b[key] - a[key]).flatten() for key in a]) for a, b in pairs]

    fused = compute_updates()
    monkeypatch.setattr(trainer_module, "supports_fusion", lambda *_: False)
    monkeypatch.setattr("lottery.training.step.select_autocast_dtype", lambda device: None)
    assert len(fused) == 3
    for actual, expected in zip(fused, compute_updates(), strict=True):
        assert expected.norm() > 1e-3
        assert_relatively_close(100 * actual, 100 * expected)


def test_batch_norm_statistics_still_train_unless_they_are_frozen():
    network = open_pretrained_network("mobilenetv3_small_050").truncate_blocks(0.2)
    for freeze_norm in (False, True):
        trainer = Trainer(network.architecture, create_task(freeze_norm=freeze_norm), "cpu")
        start = trainer.create_initial_weights(0, network.body)
        means = (
            w.others["bn1.running_mean"] for w in (start, trainer.train_stage(start, 0).weights)
        )
        assert torch.equal(*means) == freeze_norm


def test_only_a_stock_mobilenet_on_a_cpu_is_fused():
    stock = Architecture.from_name("mobilenetv3_large_100")
    assert supports_fusion(stock, (224, 224), CPU)
    assert not supports_fusion(stock, (512, 512), CPU)
    assert not supports_fusion(stock, (224, 224), torch.device("cuda"))
    assert not supports_fusion(Architecture.from_name("tf_mobilenetv3_large_100"), (96, 96), CPU)
