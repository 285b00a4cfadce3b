"""The gradient of the training loss, for the criteria that read it."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

from lottery.data.dataset import Dataset
from lottery.errors import Diverged
from lottery.models.architecture import Architecture
from lottery.models.inputs import to_inputs
from lottery.models.weights import Weights
from lottery.pruning.ranking import Values
from lottery.training.hardware import select_device, use_device

MAX_GRADIENT_IMAGES = 256
_BATCH_SIZE = 16
"""The backward pass keeps float32 activations, so it must not exceed a training batch."""


def compute_gradients(
    architecture: Architecture,
    weights: Weights,
    data: Dataset,
    seed: int,
    *,
    device: str | torch.device | None = None,
    on_step: Callable[[], None] = lambda: None,
) -> dict[str, Values]:
    """Return the flat gradient of the mean cross-entropy for each prunable layer of `weights`.

    The network is in eval mode, and the images are an unaugmented sample of the training split.
    """
    train, device = data.splits["train"], select_device(device)
    indices = np.random.default_rng(seed).permutation(len(train.labels))[:MAX_GRADIENT_IMAGES]
    model = architecture.build_model(len(data.classes))
    model.load_state_dict(weights.tensors)
    model.to(device).eval().requires_grad_(False)
    parameters = {name: model.get_parameter(name).requires_grad_() for name in weights.body}
    for parameter in parameters.values():
        parameter.grad = torch.zeros_like(parameter)  # A layer that never runs gets none.
    with use_device(device, exact=True), torch.enable_grad():
        for start in range(0, len(indices), _BATCH_SIZE):
            batch = indices[start : start + _BATCH_SIZE]
            images, labels = (
                torch.from_numpy(array[batch]).to(device) for array in (train.images, train.labels)
            )
            loss = F.cross_entropy(model(to_inputs(images)), labels, reduction="sum")
            (loss / len(indices)).backward()
            on_step()
    gradients = {
        n: p.grad.cpu().numpy().ravel() for n, p in parameters.items() if p.grad is not None
    }
    if not all(np.isfinite(gradient).all() for gradient in gradients.values()):
        raise Diverged("Training diverged: a gradient is not finite. Lower the learning rate.")
    return gradients
