"""Small inputs that tests build for themselves."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import nn

import lottery
from lottery.metrics.cost_counter import CostCounter
from lottery.models import Architecture
from lottery.models.layers import get_prunable_weights
from lottery.models.weights import Weights
from search.analysis.points import Point
from search.runs.manifest import Manifest
from search.runs.store import RunStore
from search.spec.schema import Spec


def create_image(seed, tint=0, size=(12, 12)):
    """Return a noise image that is brighter in the channel `tint`, which identifies its class."""
    pixels = np.random.default_rng(seed).integers(128, size=(*size, 3), dtype=np.uint8)
    pixels[..., tint % 3] += 100
    return Image.fromarray(pixels)


def create_image_directory(root, counts, size=(12, 12), first_seed=0):
    """Write distinct images under `root`. `counts` maps each subdirectory to its image count."""
    seed, tints = first_seed, {}
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        tint = tints.setdefault(name.rpartition("/")[2], len(tints))
        for _ in range(count):
            create_image(seed, tint, size).save(root / name / f"{seed}.png")
            seed += 1
    return root


@cache
def read_digits(name="digits-5-9"):
    return lottery.read_data(name)


def create_task(name="digits-5-9", **recipe):
    """Return a task of five steps per stage, unless `recipe` overrides the defaults."""
    defaults = {"epochs": 0.26, "batch": 32, "flip": False}
    return lottery.Task(read_digits(name), lottery.Recipe(**defaults | recipe))


def replace_split(task, name, **changes):
    splits = task.data.splits | {name: replace(task.data.splits[name], **changes)}
    return replace(task, data=replace(task.data, splits=splits))


@cache
def open_tiny_network():
    return lottery.open_network("resnet_tiny", "none", "3x3")


def collect_tickets(chain, seed=0, **settings):
    settings = lottery.Settings(**{"keep_ratio": 0.25} | settings)
    return [result.ticket for result in chain.run(settings, seed)]


@cache
def train_digits_ticket(keep_ratio=0.1):
    """Return a ticket that is trained on the digits 5 to 9."""
    chain = lottery.Chain(open_tiny_network(), create_task(epochs=3, lr=0.1))
    return collect_tickets(chain, prune_rate=1 - keep_ratio, keep_ratio=keep_ratio)[-1]


@torch.no_grad()
def sparsify_model(model, size, keep, seed=0):
    """Give `model` random sparse weights, and batch norm statistics that match them."""
    torch.manual_seed(seed)
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            density = max(keep, 60 / module.weight.numel())
            module.weight.normal_(0, (module.weight[0].numel() * min(density, 1)) ** -0.5)
            module.weight *= torch.rand_like(module.weight) < density
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1)
            module.bias.normal_(0, 0.5)
            module.momentum, module.eps = 1.0, 0.01
    model.train()(torch.rand(8, 3, *size))
    return model.eval()


@cache
def _create_state_dict(name):
    with torch.random.fork_rng([]):  # The caller's later draws must not depend on a cache hit.
        return sparsify_model(Architecture.from_name(name).build_model(2), (32, 32), 1).state_dict()


def patch_pretrained_weights():
    """Return a context in which every timm network has seeded random "ImageNet" weights."""
    return patch(
        "lottery.models.pretrained.download_pretrained_weights",
        side_effect=lambda architecture: _create_state_dict(architecture.name),
    )


@cache
def open_pretrained_network(name):
    with patch_pretrained_weights():
        return lottery.open_network(name)


def create_untrained_ticket(name, size, keep, stem="stock", depth_ratio=1.0):
    """Return a ticket of the architecture `name` with random sparse weights."""
    architecture = Architecture.from_name(name, stem).with_input_size(size)
    architecture = replace(architecture, depth_ratio=depth_ratio)
    model = sparsify_model(architecture.build_model(5), size, keep)
    masks = {key: weight != 0 for key, weight in get_prunable_weights(model).items()}
    weights = Weights.from_tensors(model.state_dict(), masks)
    figures = train_digits_ticket().card.figures.model_copy(
        update=CostCounter(model, size).count_costs(weights)
    )
    fields = {"network": name, "stem": stem, "mean": architecture.mean, "std": architecture.std}
    fields |= {"size": size, "depth_ratio": depth_ratio, "figures": figures}
    fields |= {"temperature": None, "distribution_test": None}
    card = train_digits_ticket().card.model_copy(update=fields)
    return lottery.Ticket(card, weights)


def create_weights(masks=None, **values):
    """Return `Weights` in which every tensor is prunable, and unpruned unless it is in `masks`."""
    tensors = {name: torch.tensor(value, dtype=torch.float32) for name, value in values.items()}
    full_masks = {name: torch.ones_like(value, dtype=torch.bool) for name, value in tensors.items()}
    given_masks = {name: torch.tensor(mask).bool() for name, mask in (masks or {}).items()}
    return Weights.from_tensors(tensors, full_masks | given_masks)


def are_tensors_equal(first, second):
    """Return whether two dicts have the same keys and equal tensors."""
    return first.keys() == second.keys() and all(
        torch.equal(first[key], second[key]) for key in first
    )


def create_params(**settings):
    """Return the parameters of a trial in a search of one network."""
    return lottery.Settings(**settings).model_dump(exclude={"recovery"})


def create_point(ticket="a", score=0.9, size=100, **fields):
    defaults = {
        **dict.fromkeys(("val_accuracy", "val_balanced_accuracy"), score),
        **dict.fromkeys(("val_accuracy_error", "val_balanced_accuracy_error"), 0.0),
        **dict.fromkeys(("test_accuracy", "test_balanced_accuracy"), 0.5),
        **dict.fromkeys(("nonzero", "trainable", "macs"), size),
        "parameters": 10**6,
        "val_least_recall": score,
        "test_interval": (0.4, 0.6),
        "test_balanced_interval": (0.4, 0.6),
        **dict.fromkeys(("val_images", "test_images"), 100),
        "test_min_class_images": 10,
        **dict.fromkeys(("val_at_chance", "val_misses_class"), False),
        "source_accuracy": None,
        "params": create_params(),
    }
    identity = {"ticket": str(ticket), "trial": 0, "round": 1, "replicate": 0}
    return Point(**defaults | identity | fields)


def open_store(directory, **spec):
    spec = Spec(target={"data": "digits"}, **spec)
    return RunStore(
        directory, spec, Manifest(spec=spec.to_table(), fingerprints={}, timings=[]), {}
    )


class MemoryCache(dict):
    """A stage cache backed by a dict, whose entries a test can inspect."""

    def put(self, key, content):
        existing = self.get(key)
        self.setdefault(key, content)
        return existing
