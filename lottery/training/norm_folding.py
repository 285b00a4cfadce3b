"""Folding fixed batch norms into their convolutions at every forward pass.

A MobileNet on a CPU spends a fifth of its time normalizing feature maps. Scaling the much smaller
weights gives the same outputs and gradients, and leaves the state dict as it is.
"""

from itertools import pairwise

from timm.layers import BatchNormAct2d
from timm.models import EfficientNet, MobileNetV3
from torch import Tensor, nn


def find_normalized_convolutions(model: nn.Module) -> dict[str, str]:
    """Map the name of each convolution that only feeds a batch norm to the name of that norm.

    In these families, a batch norm is defined after its convolution. Others give no names.
    """
    if not isinstance(model, MobileNetV3 | EfficientNet):
        return {}
    return {
        conv_name: norm_name
        for (conv_name, conv), (norm_name, norm) in pairwise(model.named_modules())
        if type(conv) is nn.Conv2d and conv.bias is None and type(norm) is BatchNormAct2d
    }


def fold_batch_norms(model: nn.Module) -> None:
    """Change `model` in place."""
    for names in find_normalized_convolutions(model).items():
        conv, norm = map(model.get_submodule, names)
        conv.__class__, norm.__class__ = FoldedConv2d, FoldedBatchNormAct2d
        vars(conv)["norm"] = norm  # Plain assignment would register it as a child module.


class FoldedConv2d(nn.Conv2d):
    """Applies the batch norm that follows it, unless that uses batch statistics."""

    norm: nn.BatchNorm2d

    def forward(self, input: Tensor) -> Tensor:
        norm = self.norm
        if norm.training or norm.running_mean is None or norm.running_var is None:
            return super().forward(input)
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        bias = norm.bias - norm.running_mean * scale
        output: Tensor = self._conv_forward(input, self.weight * scale.view(-1, 1, 1, 1), bias)
        return output


class FoldedBatchNormAct2d(BatchNormAct2d):
    """Only activates, if its `FoldedConv2d` has normalized."""

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = super().forward(x) if self.training else self.act(self.drop(x))  # type: ignore[no-untyped-call]
        return output
