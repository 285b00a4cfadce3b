"""Architectures: stems, input sizes, transformers and custom modules."""

import pytest
import torch
from torch import nn

import lottery
from lottery.models import Architecture
from lottery.models.layers import get_prunable_weights
from tests.lottery.tasks import create_small_task
from tests.support.samples import are_tensors_equal, collect_tickets, create_task, read_digits


def test_a_transformer_prunes_its_linear_layers_transfers_across_sizes_and_exports(tmp_path):
    network = lottery.open_network("test_vit", "none")
    target = create_small_task("digits-5-9", (32, 48), step_count=2, optimizer="adamw")
    source = create_small_task("digits-0-4", 16, step_count=2, optimizer="adamw")
    ticket = collect_tickets(
        lottery.Chain(network, target, source), prune_rate=0.75, retrain_lr=1e-3
    )[-1]
    weights = ticket.weights
    assert weights.tensors["pos_embed"].shape[1] == 1 + 2 * 3
    assert {"blocks.0.attn.qkv.weight", "blocks.0.mlp.fc1.weight"} < weights.masks.keys()
    assert not any(weights.tensors[name][~mask].any() for name, mask in weights.masks.items())

    for request in (tmp_path / "t.onnx", False), (tmp_path / "p.safetensors", True):
        report = lottery.export_ticket(
            ticket, lottery.Request(request[0], plain=request[1]), target.data
        )
        assert report.test.accuracy == ticket.card.figures.test_accuracy
    assert (tmp_path / "t.onnx").stat().st_size < report.dense.bytes / 2

    ticket.save(tmp_path / "t.safetensors")
    transfer_chain = lottery.Chain(lottery.open_network(weights=tmp_path / "t.safetensors"), source)
    assert are_tensors_equal(collect_tickets(transfer_chain)[0].weights.masks, weights.masks)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("mobilenetv3_small_100", (30, 100)),
        ("convnext_atto", (32, 100)),
        ("vit_tiny_patch16_224", (64, 96)),
        ("mixer_s32_224", (224, 224)),
    ],
)
def test_the_nearest_size_is_one_that_the_network_accepts(name, size):
    architecture = Architecture(name)
    assert architecture.get_nearest_size((30, 100)) == size
    architecture.validate_input_size(size)


@pytest.mark.parametrize(
    ("name", "weights", "expected"),
    [
        ("resnet18", "imagenet", ("sgd", 0.03)),
        ("mobilenetv3_small_100", "imagenet", ("adamw", 1e-3)),
        ("mobilenetv3_small_100", "none", ("sgd", 0.03)),
        ("convnext_atto", "imagenet", ("adamw", 3e-4)),
    ],
)
def test_the_optimizer_suits_the_family_and_its_weights(name, weights, expected, monkeypatch):
    monkeypatch.setattr(
        "lottery.models.pretrained.download_pretrained_weights",
        lambda architecture: architecture.build_model(2).state_dict(),
    )
    recipe = lottery.Recipe(**lottery.open_network(name, weights).training)
    assert (recipe.optimizer, recipe.lr) == expected


def test_depthwise_layers_are_never_pruned():
    names = get_prunable_weights(Architecture("mobilenetv3_small_100").build_model(2))
    assert "blocks.1.0.conv_pw.weight" in names
    assert not any("conv_dw" in name for name in names)


class CustomModule(nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        torch.manual_seed(0)
        self.scale, self.first, self.last = scale, nn.Linear(192, 32), nn.Linear(32, 1000)

    def forward(self, images):
        return self.last(self.first((images * self.scale).flatten(1)).relu())


def test_a_custom_module_is_pruned_saved_loaded_and_exported_without_being_modified(tmp_path):
    module, path = CustomModule(), tmp_path / "t.safetensors"
    chain = lottery.Chain(lottery.open_network(module), create_task(epochs=5, lr=0.1))
    ticket = collect_tickets(chain, keep_ratio=0.5)[-1]
    assert ticket.card.figures.test_accuracy > 0.8
    assert ticket.weights.kept_count == 192 * 16
    assert are_tensors_equal(module.state_dict(), CustomModule().state_dict())

    ticket.save(path)
    images = torch.rand(2, 3, 8, 8)
    assert torch.equal(lottery.load(path, CustomModule())(images), ticket.model()(images))
    assert torch.equal(lottery.load(path)(images), ticket.model()(images))
    report = lottery.export_ticket(ticket, lottery.Request(tmp_path / "own.c"), read_digits())
    assert report.test.accuracy == ticket.card.figures.test_accuracy


def test_modules_that_differ_only_in_their_code_share_no_stage():
    chains = (
        lottery.Chain(lottery.open_network(CustomModule(scale)), create_small_task())
        for scale in (1, 2, 1)
    )
    first, second, third = (collect_tickets(chain, keep_ratio=1)[0].card.ticket for chain in chains)
    assert first == third != second


def test_the_papers_resnet_has_the_papers_number_of_parameters():
    model = Architecture("resnet18", "3x3").build_model(10)
    assert sum(parameter.numel() for parameter in model.parameters()) == 11_173_962


@pytest.mark.parametrize(("stem", "side"), [("stock", 2), ("no_pool", 4), ("3x3", 8)])
def test_a_stem_sets_how_much_the_image_shrinks(stem, side):
    model = Architecture("resnet_tiny", stem).build_model(2)
    assert model.forward_features(torch.zeros(1, 3, 64, 64)).shape[-1] == side


def test_a_size_that_the_network_does_not_accept_is_rejected():
    with pytest.raises(lottery.InputError, match=r"size: test_vit does not accept images of 8×8"):
        Architecture("test_vit").validate_input_size((8, 8))


def test_efficientvit_gets_a_valid_size_and_trains_at_it():
    network = lottery.open_network("efficientvit_m0", "none")
    size = network.architecture.get_nearest_size((8, 8))
    assert size == (64, 64)
    chain = lottery.Chain(network, create_small_task(size=size, step_count=1, optimizer="adamw"))
    ticket = collect_tickets(chain, keep_ratio=0.5, retrain_lr=1e-3)[-1]
    assert ticket.weights.kept_count == round(network.prunable_count / 2)
    assert ticket.model()(torch.rand(2, 3, *size)).shape == (2, 5)
