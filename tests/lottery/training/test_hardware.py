import copy
import re
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from lottery.models import Architecture
from lottery.training.device_model import DeviceModel
from lottery.training.hardware import PatchConv2d, diagnose_gpu, select_autocast_dtype


@pytest.mark.parametrize(
    ("stride", "size"),
    [
        (1, (2, 2)),
        (1, (1, 2)),
        (2, (4, 4)),
        (2, (3, 4)),
        (2, (1, 1)),
        (1, (3, 3)),
        (1, (1, 1)),
        (2, (2, 2)),
        (2, (2, 3)),
    ],
)
def test_a_convolution_as_a_matrix_product_has_the_same_output_and_gradients(stride, size):
    stock = nn.Conv2d(5, 7, 3, stride, padding=1).double()
    patched = copy.deepcopy(stock)
    patched.__class__ = PatchConv2d
    inputs = torch.randn(2, 5, *size, dtype=torch.float64, requires_grad=True)

    def compute_gradients(layer):
        outputs = layer(inputs)
        return outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, *layer.parameters()])

    torch.testing.assert_close(compute_gradients(patched), compute_gradients(stock))


@pytest.mark.parametrize(
    ("size", "allowed"), [((16, 16), False), ((64, 9), False), ((17, 17), True)]
)
def test_a_cpu_disables_bf16_if_a_strided_convolution_has_a_one_pixel_input(size, allowed):
    model = Architecture("resnet_tiny").build_model(2)
    assert DeviceModel(model, size, 8, torch.device("cpu")).allows_bf16 == allowed


@pytest.mark.parametrize(
    ("capability", "expected"), [((6, 1), None), ((7, 5), torch.float16), ((9, 0), torch.bfloat16)]
)
def test_a_gpu_trains_in_the_fastest_precision_that_it_has(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert select_autocast_dtype(torch.device("cuda")) == expected


@pytest.mark.parametrize(
    ("failing_call", "minor", "expected"),
    [
        ("torch.cuda.init", 0, "the cause.*NVIDIA driver.*cu126"),
        ("torch.ones", 0, "V100 .sm_70.*cu126"),
        ("torch.ones", 6, "failed: the cause$"),
    ],
)
def test_an_unusable_gpu_is_reported_with_the_build_to_install(
    failing_call, minor, expected, monkeypatch
):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, minor))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    monkeypatch.setattr(failing_call, Mock(side_effect=torch.AcceleratorError("the cause")))
    assert re.search(expected, diagnose_gpu.__wrapped__())
