"""A model on its device, into which the weights of successive stages are loaded."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from lottery.data.pixels import Size
from lottery.models.architecture import Architecture
from lottery.models.weights import Weights, take_indices
from lottery.training.hardware import (
    get_inference_batch_size,
    has_strided_conv_on_one_pixel,
    move_to_device,
)
from lottery.training.sparse.blocks import SparseBlocks

_FUSED_FAMILIES = ("mobilenetv3_large_", "mobilenetv3_small_")
_MAX_FUSED_PIXELS = 256 * 256
"""A fused network keeps all feature maps of a batch. MobileNetV3-large then takes 0.7 GB."""


def supports_fusion(architecture: Architecture, size: Size, device: torch.device) -> bool:
    """Return whether `FusedNetwork` can run `architecture`, if its batch norms are fixed."""
    is_stock = architecture.module is None and architecture.name.startswith(_FUSED_FAMILIES)
    return is_stock and device.type == "cpu" and size[0] * size[1] <= _MAX_FUSED_PIXELS


class DeviceModel:
    """Keeps tensor addresses fixed on a GPU. On a CPU, loading may install sparse layers."""

    def __init__(
        self,
        model: nn.Module,
        size: Size,
        batch_size: int,
        device: torch.device,
        *,
        fuse: bool = False,
    ) -> None:
        self.model = model
        self._loaded_weights: Weights | None = None
        self.inference_batch_size = get_inference_batch_size(device, size)
        self.max_batch_size = batch_size
        """The most images in one training pass."""
        self._sparse_layers: FusedNetwork | SparseBlocks | None = None
        if fuse:
            # These import Numba.
            from lottery.training.fused.network import FusedNetwork
            from lottery.training.fused.vectors import LANE_COUNT

            self._sparse_layers, self.allows_bf16 = FusedNetwork(model, size), False
            self.inference_batch_size = self.max_batch_size = LANE_COUNT
            return
        self.allows_bf16 = device.type != "cpu" or not has_strided_conv_on_one_pixel(model, size)
        move_to_device(model, device)
        if SparseBlocks.supports_model(model, device):
            self._sparse_layers = SparseBlocks(model, size, batch_size)

    def load_weights(self, weights: Weights) -> None:
        if weights is self._loaded_weights:
            return
        self.mark_modified()
        sparse_keys = (
            self._sparse_layers.install_sparse_layers(weights) if self._sparse_layers else ()
        )
        tensors = {
            name: torch.from_numpy(layer.values) if name in sparse_keys else layer.tensor
            for name, layer in weights.layers.items()
        }
        self.model.load_state_dict(tensors | weights.others)
        self._loaded_weights = weights

    def mark_modified(self) -> None:
        """Record that the model's tensors changed. Every caller that changes them must call it."""
        self._loaded_weights = None

    def get_masks(self, weights: Weights) -> dict[str, Tensor]:
        """Return the masks of the parameters with frozen weights. `weights` must be loaded."""
        masks = {}
        for name, layer in weights.layers.items():
            weight = self.model.get_parameter(name)
            if layer.kept_count < weight.numel():
                masks[name] = torch.from_numpy(layer.kept) if weight.ndim == 1 else layer.mask
        return masks

    def read_weights(self, start: Weights) -> Weights:
        """Copy the model's current values to the CPU, with the masks of `start`."""
        tensors = {
            name: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, value in self.model.state_dict().items()
        }
        layers = {
            name: replace(
                layer, values=take_indices(tensors.pop(name).numpy().ravel(), layer.indices)
            )
            for name, layer in start.layers.items()
        }
        self._loaded_weights = Weights(layers, tensors)
        return self._loaded_weights
