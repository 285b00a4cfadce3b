"""The pooled features of a frozen network, at several depths from one forward pass."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lottery.data.pixels import Size
from lottery.models.architecture import Architecture
from lottery.models.inputs import to_inputs
from lottery.models.pooled_inputs import record_pooled_inputs
from lottery.models.weights import Weights
from lottery.training.device_model import DeviceModel, supports_fusion
from lottery.training.hardware import use_device


class FeatureExtractor:
    """Computes the input of the head of `architecture` at each of `depth_ratios`."""

    def __init__(
        self,
        architecture: Architecture,
        body: Weights,
        size: Size,
        depth_ratios: Collection[float],
        device: torch.device,
        on_step: Callable[[], None],
    ) -> None:
        self._device, self._on_step = device, on_step
        deepest = replace(architecture, depth_ratio=max(depth_ratios))
        model = deepest.build_model(2).eval()
        fuse = supports_fusion(architecture, size, device)
        self._batch_size = DeviceModel(model, size, 1, device, fuse=fuse).inference_batch_size
        model.load_state_dict(body.tensors, strict=False)
        self.model = model
        self._head = model.get_submodule(str(architecture.linear_head_name))
        self._output_names = {
            ratio: replace(architecture, depth_ratio=ratio).find_truncated_output()
            for ratio in depth_ratios
        }

    @torch.no_grad()
    def extract_features(
        self, images: NDArray[np.uint8], layers: Sequence[str] = ()
    ) -> tuple[dict[float, Tensor], dict[str, Tensor]]:
        """Return images × features for each depth ratio, and the pooled inputs of `layers`."""
        features: dict[float, list[Tensor]] = {ratio: [] for ratio in self._output_names}
        pooled_batches = []
        with ExitStack() as stack:
            stack.enter_context(use_device(self._device, exact=True))
            pooled = stack.enter_context(record_pooled_inputs(self.model, layers))
            for ratio, name in self._output_names.items():
                stack.enter_context(self._record_features(name, features[ratio]))
            for start in range(0, len(images), self._batch_size):
                batch = torch.from_numpy(images[start : start + self._batch_size].copy())
                self.model(to_inputs(batch.to(self._device)))
                pooled_batches.append(dict(pooled))
                self._on_step()
        return (
            {ratio: torch.cat(batches) for ratio, batches in features.items()},
            {name: torch.cat([each[name] for each in pooled_batches]) for name in layers},
        )

    def _record_features(self, output_name: str | None, batches: list[Tensor]) -> RemovableHandle:
        """Append the pooled output of `output_name` to `batches`, or for None the head's input."""
        if output_name:
            module = self.model.get_submodule(output_name)
            return module.register_forward_hook(lambda _, x, y: batches.append(y.mean((2, 3))))
        return self._head.register_forward_pre_hook(
            lambda _, x: batches.append(x[0].flatten(1).clone())
        )
