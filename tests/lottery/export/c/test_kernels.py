import random
import re

import numpy as np
import pytest
import torch
from PIL import Image
from timm.models.vgg import VGG
from torch import nn

from lottery.models import Architecture
from lottery.tickets.ticket import Transform
from tests.support.compilers import (
    RGB_MAIN,
    SANITIZER_COMMAND,
    assert_same_logits,
    build_program,
    generate_c_source,
    require_compiler,
    run_program,
)
from tests.support.samples import sparsify_model

EVERY_KERNEL_SIZE = (41, 46)
ARM64 = ["aarch64-linux-gnu-gcc", "-O3"]
ARM32 = ["arm-linux-gnueabihf-gcc", "-O3", "-mfpu=neon-vfpv4"]


class EveryKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            *(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2, 1), nn.ReLU6())
        )
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 5, padding=2, groups=8), nn.Hardswish(), nn.Conv2d(8, 8, 3, padding=1)
        )
        self.gate = nn.Sequential(
            nn.Conv2d(8, 4, 1), nn.SiLU(), nn.Conv2d(4, 8, 1), nn.Hardsigmoid()
        )
        self.tail = nn.Sequential(
            *(nn.BatchNorm2d(8), nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 40, 3, 2), nn.ReLU()),
            *(nn.AvgPool2d(2, ceil_mode=True), nn.Conv2d(40, 6, 3, padding=1)),
            *(nn.Flatten(), nn.Dropout(), nn.Linear(6 * 3 * 3, 4)),
        )

    def forward(self, x):
        x = self.stem((x - 0.5) / 0.25)
        x = (x + self.block(x)).relu()
        x = self.gate(x.mean((2, 3), keepdim=True)) * x
        return self.tail(x * x.sigmoid())


@pytest.fixture(scope="module")
def every_kernel():
    model = sparsify_model(EveryKernel(), EVERY_KERNEL_SIZE, 0.5)
    return model, generate_c_source(model, EVERY_KERNEL_SIZE)


@pytest.mark.parametrize(
    "command",
    [
        ["gcc", "-O3", "-march=native"],
        ["gcc", "-O2", "-mavx2", "-mfma", "-std=c99"],
        ["gcc", "-O0", "-fsanitize=address,undefined"],
        ["clang", "-O3", "-march=native"],
        ["clang", "-Os", "-std=c11"],
        ["clang", *SANITIZER_COMMAND[1:]],
        ARM64,
        ARM32,
        ARM32[:2],
    ],
    ids=" ".join,
)
def test_every_kernel_builds_without_a_warning_and_agrees_with_pytorch(
    every_kernel, command, tmp_path
):
    model, source = every_kernel
    assert_same_logits(model, EVERY_KERNEL_SIZE, tmp_path, command, source)


@pytest.mark.parametrize(
    ("command", "instruction"),
    [
        (["gcc", "-O3", "-mavx2", "-mfma"], r"vfmadd\d+ps.*%ymm"),
        (["clang", "-O3", "-mavx512f"], r"vfmadd\d+ps.*%zmm"),
        (ARM64, r"fmla\s+v\d+\.4s"),
        (ARM32, r"vmla\.f32\s+q\d+"),
    ],
)
def test_a_convolution_is_vectorised_and_allocates_no_heap_memory(command, instruction, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Flatten())
    require_compiler(command)
    for name, content in generate_c_source(model, (6, 6)).files.items():
        (tmp_path / name).write_bytes(content)
    assembly = run_program([*command, "-S", "-o", "-", tmp_path / "model.c"]).decode()
    assert re.search(instruction, assembly[assembly.index("sum_0") :])
    assert "alloc" not in assembly


def remove_repeated_blocks(model):
    """Keep the first block of each stage, and one more that has an identity shortcut."""
    if hasattr(model, "blocks"):
        stages = list(model.blocks)
    else:
        stages = [model.layer1, model.layer2, model.layer3, model.layer4]
    for index, stage in enumerate(stages):
        del stage[2 if index == 1 else 1 :]
    return model


@pytest.mark.parametrize(
    ("name", "stem", "size"),
    [
        ("resnet18", "stock", (64, 64)),
        ("resnet10t", "no_pool", (23, 30)),
        ("mobilenetv2_050", "stock", (32, 32)),
        ("tf_mobilenetv3_small_075", "stock", (48, 40)),
    ],
)
def test_timms_networks_pass_the_sanitizers(name, stem, size, tmp_path):
    model = remove_repeated_blocks(Architecture.from_name(name, stem).build_model(3))
    density = 0.003 if "resnet" in name else 0.2
    assert_same_logits(sparsify_model(model, size, density), size, tmp_path)


def test_a_vgg_upsamples_its_last_feature_map_as_in_timm(tmp_path):
    model = VGG([8, "M", 8, 8, "M", 4, "M"], 3, mlp_ratio=0.005, norm_layer=nn.BatchNorm2d)
    assert_same_logits(sparsify_model(model, (16, 26), 0.5), (16, 26), tmp_path)


class RandomBranches(nn.Module):
    """Many short random networks in parallel, so that one compilation tests them all."""

    def __init__(self, seed, size):
        super().__init__()
        rng, self.branches = random.Random(seed), nn.ModuleList()
        while len(self.branches) < 8:
            layers = nn.Sequential(nn.Conv2d(3, 4, 1), *(self.create_layer(rng) for _ in range(2)))
            try:
                count = layers(torch.zeros(1, 3, *size)).numel()
            except RuntimeError:  # The map became too small.
                continue
            self.branches.append(layers.extend([nn.Flatten(), nn.Linear(count, 3)]))

    @staticmethod
    def create_layer(rng):
        def sample_pair(low, high):
            return rng.randint(low, high), rng.randint(low, high)

        pool, ceil = (sample_pair(2, 4), sample_pair(1, 3), sample_pair(0, 1)), rng.random() < 0.5
        convolution = nn.Conv2d(
            4,
            4,
            sample_pair(1, 5),
            sample_pair(1, 3),
            sample_pair(0, 3),
            sample_pair(1, 2),
            sample_pair(1, 2)[0],
        )
        others = [
            nn.MaxPool2d(*pool, ceil_mode=ceil),
            nn.AvgPool2d(*pool, ceil_mode=ceil, count_include_pad=False),
            nn.AdaptiveAvgPool2d(sample_pair(1, 9)),
            nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU()),
        ]
        return rng.choice([convolution] * 3 + others)

    def forward(self, x):
        return sum(branch(x) for branch in self.branches)


@pytest.mark.parametrize(("seed", "size"), [(0, (1, 1)), (1, (2, 5)), (2, (17, 16)), (3, (9, 70))])
def test_random_kernels_strides_and_paddings_agree_with_pytorch(seed, size, tmp_path):
    assert_same_logits(sparsify_model(RandomBranches(seed, size), size, 0.4, seed), size, tmp_path)


def test_predict_rgb_takes_interleaved_bytes(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 2, (5, 19)), nn.Flatten())
    files = generate_c_source(model, (5, 19)).files
    pixels = torch.randint(256, (2, 5, 19, 3), dtype=torch.uint8)
    program = build_program(tmp_path, SANITIZER_COMMAND, RGB_MAIN, files)
    actual = np.frombuffer(run_program(program, pixels.numpy().tobytes()), np.float32)
    expected = model(pixels.permute(0, 3, 1, 2) / 255).detach().numpy()
    np.testing.assert_allclose(actual, expected.ravel(), atol=1e-5)


PREPARE_MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

int main(int argc, char **argv) {
    static float image[3 * MODEL_HEIGHT * MODEL_WIDTH];
    const int width = atoi(argv[1]), height = atoi(argv[argc - 1]), stride = 3 * width + 6;
    unsigned char *frame = malloc(height * stride - 6);
    if (!fread(frame, height * stride - 6, 1, stdin)) return 1;
    model_prepare(frame, width, height, stride, image);
    fwrite(image, sizeof image, 1, stdout);
    static unsigned char pixels[3 * MODEL_HEIGHT * MODEL_WIDTH];
    model_prepare_rgb(frame, width, height, stride, pixels);
    fwrite(pixels, sizeof pixels, 1, stdout);
    free(frame);
    return 0;
}
"""


def test_prepare_resizes_any_frame_as_training_does_within_rounding_error(tmp_path):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    program = build_program(
        tmp_path, SANITIZER_COMMAND, PREPARE_MAIN, generate_c_source(model, (24, 32)).files
    )
    for height, width in [(24, 32), (1, 1), (7, 50), (480, 640), (301, 1025), (30, 257)]:
        frame = np.random.default_rng(0).integers(256, size=(height, width + 2, 3), dtype=np.uint8)
        output = run_program([*program, str(width), str(height)], frame.tobytes())
        actual = np.frombuffer(output, np.float32, 3 * 24 * 32)
        pixels = np.frombuffer(output, np.uint8, offset=actual.nbytes).reshape(-1, 3)
        assert abs(pixels.T.ravel() - 255 * actual).max() <= 0.501
        expected = Transform((24, 32))(Image.fromarray(frame[:, :width])).numpy().ravel()
        assert abs(actual - expected).max() <= 1.01 / 255
