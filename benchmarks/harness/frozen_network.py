"""The frozen baseline: logistic regression on the features of a pretrained MobileNetV3-large."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import nn

import lottery
from lottery.data import Dataset, Split
from lottery.inference.forward import Batch, Forward, to_float_batch
from lottery.inference.torch_runtime import create_forward

NETWORK, IMAGE_SIDE = "mobilenetv3_large_100", 160
_BATCH_SIZE = 16


@dataclass(frozen=True)
class FrozenBaseline:
    model: nn.Module
    data: Dataset
    """The search's splits, at the baseline's image size."""

    @property
    def nonzero(self) -> int:
        return sum(int(parameter.count_nonzero()) for parameter in self.model.parameters())

    def measure_test_accuracy(self) -> float:
        return measure_accuracy(create_forward(self.model), self.data.splits["test"])


def fit_baseline(data_path: str | Path) -> FrozenBaseline:
    """Fit the head to standardized features, and fold the standardization into it."""
    data, network = lottery.read_data(data_path, IMAGE_SIDE), lottery.open_network(NETWORK)
    assert network.body
    model: Any = network.architecture.build_model(len(data.classes))
    model.load_state_dict(network.body.tensors, strict=False)
    model.eval().to(memory_format=torch.channels_last)
    head, model.classifier, train = model.classifier, nn.Identity(), data.splits["train"]
    features = _compute_outputs(create_forward(model), train)
    scaler = StandardScaler().fit(features)
    regression = LogisticRegression(max_iter=1000).fit(scaler.transform(features), train.labels)
    weight = regression.coef_ / scaler.scale_
    bias = regression.intercept_ - weight @ scaler.mean_
    with torch.no_grad():  # For two classes, scikit-learn fits only the second row.
        head.weight.zero_()[-len(bias) :] = torch.tensor(weight)
        head.bias.zero_()[-len(bias) :] = torch.tensor(bias)
    model.classifier = head
    return FrozenBaseline(model, data)


def measure_accuracy(forward: Forward, split: Split) -> float:
    return float((_compute_outputs(forward, split).argmax(1) == split.labels).mean())


def _compute_outputs(forward: Forward, split: Split) -> Batch:
    batches = np.split(split.images, range(_BATCH_SIZE, len(split.images), _BATCH_SIZE))
    return np.concatenate([forward(to_float_batch(batch)) for batch in batches])
