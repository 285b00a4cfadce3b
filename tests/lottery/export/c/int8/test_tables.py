import numpy as np
import pytest
from torch import nn

from benchmarks.harness import cortex_m4
from lottery.int8.footprint import compute_footprint
from tests.support.compilers import RGB_MAIN, WARNING_FLAGS, build_program, run_program
from tests.support.int8 import (
    EVERY_KERNEL_SIZE,
    EveryKernel,
    Int8Export,
    RandomBranches,
    create_backbone,
    needs_board,
)

SANITIZERS = ["gcc", "-O1", "-fsanitize=address,undefined"]


@pytest.fixture(scope="module")
def every_kernel():
    return Int8Export(EveryKernel(), EVERY_KERNEL_SIZE)


def run_on_host(export, directory, command=SANITIZERS):
    program = build_program(directory, command, RGB_MAIN, export.files)
    logits = np.frombuffer(run_program(program, export.images.tobytes()), np.float32)
    return logits.reshape(export.logits.shape)


@pytest.mark.parametrize(
    "command",
    [SANITIZERS, ["clang", *SANITIZERS[1:]], ["gcc", "-O2", "-std=c99"]],
    ids=" ".join,
)
def test_every_kernel_equals_pytorch_bit_for_bit(every_kernel, command, tmp_path):
    assert len(np.unique(every_kernel.logits, axis=0)) == len(every_kernel.images)
    np.testing.assert_array_equal(run_on_host(every_kernel, tmp_path, command), every_kernel.logits)


@needs_board
@pytest.mark.parametrize(
    "flags",
    [cortex_m4.DEFAULT_FLAGS, ["-O0", "-mcpu=cortex-m4"], ["-Os", "-mcpu=cortex-m0plus"]],
    ids=lambda flags: " ".join(flags[:2]),
)
def test_every_kernel_gives_the_same_logits_on_a_cortex_m(every_kernel, flags, tmp_path):
    for name, content in every_kernel.files.items():
        (tmp_path / name).write_bytes(content)
    result = cortex_m4.run_on_board(tmp_path, every_kernel.images, [*flags, *WARNING_FLAGS])
    np.testing.assert_array_equal(result.logits, every_kernel.logits)


@needs_board
@pytest.mark.parametrize(
    ("name", "size", "density", "depth_ratio"),
    [("mobilenetv3_small_100", (72, 64), 0.2, 0.4), ("resnet18", (64, 64), 0.01, 0.4)],
)
def test_a_backbone_runs_in_strips_within_its_footprint(name, size, density, depth_ratio, tmp_path):
    model = create_backbone(name, size, density, depth_ratio)
    export, footprint = Int8Export(model, size), compute_footprint(model, size)
    assert len(export.plan.steps) > len(export.plan.maps)
    host_logits = run_on_host(export, tmp_path)
    np.testing.assert_array_equal(host_logits, export.logits)
    result = cortex_m4.run_on_board(tmp_path, export.images)
    np.testing.assert_array_equal(result.logits, host_logits)
    assert result.ram_bytes <= footprint.ram_bytes <= 1.2 * result.ram_bytes
    assert result.flash_bytes <= footprint.flash_bytes <= 1.2 * result.flash_bytes


@pytest.mark.parametrize("max_overhead", [0, 1000])
def test_random_strides_and_paddings_work_with_and_without_strips(
    max_overhead, tmp_path, monkeypatch
):
    monkeypatch.setattr("lottery.int8.strips.MAX_OVERHEAD", max_overhead)
    export = Int8Export(RandomBranches(max_overhead, (37, 30)), (37, 30))
    assert (len(export.plan.steps) > len(export.plan.maps)) == bool(max_overhead)
    np.testing.assert_array_equal(run_on_host(export, tmp_path), export.logits)


def test_a_network_that_ignores_its_input_returns_its_logits(tmp_path):
    layers = (nn.Conv2d(3, 2, 3), nn.Hardswish(), nn.Conv2d(2, 2, 3, padding=1))
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    model[0].weight.data.zero_()
    export = Int8Export(model, (6, 6))
    np.testing.assert_array_equal(run_on_host(export, tmp_path), export.logits)
