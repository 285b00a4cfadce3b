import numpy as np
import pytest
import torch
from torch import nn

import lottery
from lottery.export.onnx import conversion
from lottery.inference.onnx_runtime import create_session
from lottery.models import Architecture
from tests.support.samples import sparsify_model

SIZE = 32, 40


class Branches(nn.Module):
    """A convolution is read both with and without its batch norm."""

    def __init__(self, finish=lambda features: features):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, (3, 1), (2, 1), (1, 0)), nn.BatchNorm2d(4)
        self.head, self.finish = nn.Linear(8, 3), finish

    def forward(self, images):
        maps = self.conv(images)
        maps = torch.cat([self.norm(maps).tanh(), 1 + nn.functional.relu6(maps) / 2], 1)
        return self.head(self.finish(maps.mean(2).mean(-1).view(images.shape[0], -1)))


def convert_and_compare(model):
    converted = conversion.convert_to_onnx(sparsify_model(model, SIZE, 0.5), SIZE)
    forward = create_session(converted.SerializeToString(), 1)
    for count in (1, 3):
        images = torch.rand(count, 3, *SIZE)
        np.testing.assert_allclose(forward(images.numpy()), model(images).detach(), atol=1e-4)
    return [node.op_type for node in converted.graph.node]


@pytest.mark.parametrize("name", ["resnet_tiny", "mobilenetv3_small_050", "test_efficientnet"])
def test_common_networks_are_translated_directly_with_folded_norms(name, monkeypatch):
    monkeypatch.delattr(conversion, "_convert_with_pytorch")
    operators = convert_and_compare(Architecture(name).build_model(3))
    assert operators.count("Add") < operators.count("Conv") / 2


def test_a_norm_is_not_folded_into_a_convolution_that_has_another_reader(monkeypatch):
    monkeypatch.delattr(conversion, "_convert_with_pytorch")
    assert "Concat" in convert_and_compare(Branches())


def test_any_other_operation_goes_through_pytorchs_exporter_even_if_the_model_calls_len():
    model = Branches(lambda features: features.erf().view(len(features), -1))
    assert "Erf" in convert_and_compare(model)


def test_a_network_that_branches_on_the_image_is_refused():
    model = Branches(lambda features: features if features.sum() > 0 else -features).eval()
    with pytest.raises(lottery.ExportFailed, match="may depend on the image"):
        conversion.convert_to_onnx(model, SIZE)
