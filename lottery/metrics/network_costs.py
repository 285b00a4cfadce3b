"""All costs of an architecture's weights, whichever channels those have."""

from typing import Any

from torch import nn

from lottery.data.pixels import Size
from lottery.int8.footprint import compute_footprint
from lottery.metrics.cost_counter import CostCounter
from lottery.models.architecture import Architecture
from lottery.models.channels import LayerChannels
from lottery.models.weights import Weights


class NetworkCosts:
    """Keeps a model on the CPU with the shapes of the latest weights."""

    def __init__(self, architecture: Architecture, size: Size, class_count: int) -> None:
        self._architecture, self._size, self._class_count = architecture, size, class_count
        self._latest: dict[LayerChannels, tuple[nn.Module, CostCounter]] = {}

    def count_costs(self, weights: Weights) -> dict[str, Any]:
        """Return the value of each entry of `COSTS`, and the number of parameters."""
        footprint = compute_footprint(self.load_model(weights), self._size)
        return self.get_counter(weights).count_costs(weights, footprint)

    def get_counter(self, weights: Weights) -> CostCounter:
        return self._get_model_and_counter(weights)[1]

    def load_model(self, weights: Weights) -> nn.Module:
        """Return a model in eval mode that has `weights` until the next call."""
        model, _ = self._get_model_and_counter(weights)
        model.load_state_dict({key: x.tensor for key, x in weights.layers.items()} | weights.others)
        return model

    def _get_model_and_counter(self, weights: Weights) -> tuple[nn.Module, CostCounter]:
        architecture = self._architecture.with_channels_of(weights)
        if architecture.channels not in self._latest:
            model = architecture.build_model(self._class_count).eval()
            self._latest = {architecture.channels: (model, CostCounter(model, self._size))}
        return self._latest[architecture.channels]
