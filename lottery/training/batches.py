"""Batch sampling and augmentation: drawn on the host, and gathered on the device in one pass."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lottery.training.recipe import Recipe

DRAW_COLUMNS = 9
"""The columns of a draw: image index, y and x shift, y and x flip, transposition, and the crop's
area and x and y offset."""
_CROP_STEPS = 1024
"""The crop's columns are integers below this, which stand for fractions of their range."""


def draw_batches(images: Tensor, labels: Tensor, recipe: Recipe, seed: int) -> Iterator[Tensor]:
    """Yield full batches of draws indefinitely. An epoch's remainder starts the next batch."""
    image_count, height, width, _ = images.shape
    batch, generator = recipe.get_batch_size(image_count), torch.Generator().manual_seed(seed)
    labels = labels.cpu()

    def draw_integers(limit: int) -> Tensor:
        return torch.randint(limit, (image_count,), generator=generator)

    pending = torch.empty(0, DRAW_COLUMNS, dtype=torch.long, device=images.device)
    while True:
        max_shifts = [round(recipe.shift * side) for side in (height, width)]
        shifts = [draw_integers(2 * max_shift + 1) - max_shift for max_shift in max_shifts]
        turns, mirror = (
            draw_integers(4 if recipe.turns else 1),
            draw_integers(2 if recipe.flip else 1),
        )
        transpose, flip_y = turns % 2, turns // 2
        flip_x = transpose ^ flip_y ^ mirror  # An even number of reflections is a rotation.
        order = torch.randperm(image_count, generator=generator)
        if recipe.balance:
            order = _balance_classes(order, labels)[
                torch.randperm(image_count, generator=generator)
            ]
        crops = [draw_integers(_CROP_STEPS) if recipe.crop < 1 else 0 * order for _ in range(3)]
        epoch = torch.stack([order, *shifts, flip_y, flip_x, transpose, *crops], dim=1)
        pending = torch.cat([pending, epoch.to(images.device)])
        while len(pending) >= batch:
            yield pending[:batch]
            pending = pending[batch:]


def _balance_classes(order: Tensor, labels: Tensor) -> Tensor:
    """Resample `order` to equal counts per class, cycling through each class's images."""
    class_sizes, indices = labels.unique(return_counts=True)[1], torch.arange(len(order))
    ranks, class_indices = indices // len(class_sizes), indices % len(class_sizes)
    by_class = order[labels[order].argsort(stable=True)]
    return by_class[
        (class_sizes.cumsum(0) - class_sizes)[class_indices] + ranks % class_sizes[class_indices]
    ]


def gather_batch(images: Tensor, draws: Tensor) -> Tensor:
    """Return the drawn uint8 images, augmented by indexing. A shift replicates the edge."""
    _, height, width, channels = images.shape
    image, shift_y, shift_x, flip_y, flip_x, transpose = draws[:, :6, None].unbind(1)

    def compute_coordinates(side: int, flip: Tensor, shift: Tensor) -> Tensor:
        indices = torch.arange(side, device=draws.device)
        return (torch.where(flip > 0, side - 1 - indices, indices) + shift).clamp(0, side - 1)

    stride_offset = transpose * (width - 1)  # Transposing swaps the strides, `width` and 1.
    ys = compute_coordinates(height, flip_y, shift_y) * (width - stride_offset)
    xs = compute_coordinates(width, flip_x, shift_x) * (1 + stride_offset)
    pixels = (image * height * width + ys).unsqueeze(2) + xs.unsqueeze(1)
    gathered = images.view(-1, channels).index_select(0, pixels.flatten())
    return gathered.view(*pixels.shape, channels)


def crop_batch(inputs: Tensor, draws: Tensor, min_area: float) -> Tensor:
    """Return the drawn crop of each float image, resized bilinearly to the size of the image."""
    fractions = draws[:, 6:, None, None] / _CROP_STEPS
    side = (1 - (1 - min_area) * fractions[:, 0]).sqrt()
    height, width = inputs.shape[2:]
    ys, xs = ((torch.arange(n, device=draws.device) * 2 + 1) / n - 1 for n in (height, width))
    grid = torch.broadcast_tensors(
        side * xs + (1 - side) * (2 * fractions[:, 1] - 1),
        side * ys[:, None] + (1 - side) * (2 * fractions[:, 2] - 1),
    )
    cropped = F.grid_sample(inputs, torch.stack(grid, 3), "bilinear", "border", align_corners=False)
    return cropped.contiguous(memory_format=torch.channels_last)
