"""Small networks that cover the int8 kernels, and their C exports."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.harness.cortex_m4 import COMPILER, EMULATOR
from lottery.export.c.int8.tables import generate_int8_source
from lottery.int8.memory_plan import MemoryPlan
from lottery.int8.quantization import quantize_model
from lottery.models import Architecture
from lottery.models.inputs import to_inputs
from lottery.tickets import read_card
from tests.support.compilers import STORED_TICKET
from tests.support.samples import sparsify_model

EVERY_KERNEL_SIZE = (41, 46)
needs_board = pytest.mark.skipif(
    not all(map(shutil.which, [COMPILER, EMULATOR])), reason=f"needs {COMPILER} and {EMULATOR}"
)


class EveryKernel(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Sequential(
            *(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2, 1), nn.ReLU6())
        )
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 5, padding=2, groups=8), nn.Hardswish(), nn.Conv2d(8, 8, 3, padding=1)
        )
        self.gate = nn.Sequential(
            nn.Conv2d(8, 4, 1), nn.SiLU(), nn.Conv2d(4, 8, 1), nn.Hardsigmoid()
        )
        self.shortcut = nn.Conv2d(8, 6, 1, 2)
        self.main = nn.Sequential(
            nn.Conv2d(8, 6, 3, 2, 1), nn.Hardswish(), nn.Conv2d(6, 6, 3, 1, 1)
        )
        # More than 255 terms in a channel, and gaps of more than 255 channels.
        self.wide = nn.Sequential(nn.Conv2d(6, 700, 1), nn.ReLU(), nn.Conv2d(700, 6, 3, 3, 1))
        self.head = nn.Sequential(nn.AvgPool2d((2, 1)), nn.Flatten(), nn.Linear(12, 4))
        sparsify_model(self, EVERY_KERNEL_SIZE, 0.5, seed)
        self.wide[2].weight.data[:2, 1:600] = 0

    def forward(self, x):
        x = self.stem((x - 0.45) / 0.25)
        x = (x + self.block(x)).relu()
        x = self.gate(x.mean((2, 3), keepdim=True)) * x
        x = self.main(x) + self.shortcut(x)
        return self.head(self.wide(x * x.sigmoid()))


class RandomBranches(nn.Module):
    """Short random networks in parallel, so that one compilation tests them all."""

    def __init__(self, seed, size):
        super().__init__()
        torch.manual_seed(seed)
        rng, self.branches = random.Random(seed), nn.ModuleList()
        while len(self.branches) < 5:
            layers = nn.Sequential(*(self.create_layer(rng) for _ in range(3)))
            try:
                count = layers(torch.zeros(1, 3, *size)).numel()
            except RuntimeError:
                continue
            self.branches.append(nn.Sequential(layers, nn.Flatten(), nn.Linear(count, 3)))
        sparsify_model(self, size, 0.6, seed)

    @staticmethod
    def create_layer(rng):
        kernel, stride = (tuple(rng.randint(1, top) for _ in "yx") for top in (5, 3))
        if rng.random() < 0.25:
            padding = tuple(rng.randint(0, side // 2) for side in kernel)
            return nn.MaxPool2d(kernel, stride, padding, ceil_mode=rng.random() < 0.5)
        padding = tuple(rng.randint(0, side) for side in kernel)
        convolution = nn.Conv2d(
            3, 3, kernel, stride, padding, rng.randint(1, 2), rng.choice([1, 3])
        )
        return nn.Sequential(convolution, rng.choice([nn.ReLU, nn.Hardswish, nn.Identity])())

    def forward(self, x):
        x = x - 0.5
        first, *others = (branch(x) for branch in self.branches)
        return sum(others, first)


def create_backbone(name, size, density, depth_ratio=1.0):
    model = Architecture(name, depth_ratio=depth_ratio).build_model(3)
    return sparsify_model(model, size, density)


def generate_images(size, count, seed=0):
    """Return noise whose brightness and contrast vary between images and colours."""
    rng = np.random.default_rng(seed)
    low, high = rng.uniform(0, 60, (count, 1, 1, 3)), rng.uniform(196, 256, (count, 1, 1, 3))
    return rng.uniform(low, high, (count, *size, 3)).astype(np.uint8)


@torch.no_grad()
def compute_float_logits(model, images):
    return model(to_inputs(torch.from_numpy(images))).numpy()


class Int8Export:
    """A model that is calibrated on 16 images, with other `images` to test it on."""

    def __init__(self, model, size):
        self.network = quantize_model(model, generate_images(size, 16))
        self.plan = MemoryPlan(self.network.graph.layers)
        # The last two images saturate the maps.
        extremes = np.stack([np.full((*size, 3), value, np.uint8) for value in (0, 255)])
        self.images = np.concatenate([generate_images(size, 2, seed=1), extremes])
        self.logits = self.network.compute_logits(self.images)
        fields = {"size": size, "classes": list(map(str, range(self.logits.shape[1])))}
        card = read_card(STORED_TICKET).model_copy(update=fields)
        self.files = generate_int8_source(self.network, self.plan, card, Path("model.c")).files
