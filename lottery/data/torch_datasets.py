"""Reads the samples of a torch `Dataset`, or of any collection of (image, label) pairs."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from lottery.data.array_conversion import convert_images
from lottery.data.entry import MAX_IMAGES
from lottery.data.listing import MAX_MEMORY_FRACTION, MAX_NATIVE_SIDE
from lottery.data.pixels import normalize_image, resize_image
from lottery.errors import InputError
from lottery.job_limits import get_granted_memory

MAX_SHORTER_SIDE = 2 * MAX_NATIVE_SIDE
"""A larger sample is scaled down as it is read, so that photographs fit in memory."""
_REPEATED_SAMPLE_COUNT = 20


@dataclass(frozen=True, slots=True)
class Sample:
    name: str
    source: Path | NDArray[np.uint8]
    label: int | str


def read_samples(split: str, dataset: Any) -> list[Sample]:
    """Return the samples of `dataset`. Those of an `ImageFolder` without a transform stay files."""
    if isinstance(dataset, DataLoader):
        raise InputError(
            f"{split}: give the DataLoader's `dataset`, as a search forms its batches."
        )
    if (files := _list_files(dataset)) is not None:
        return files
    samples, byte_count = list[Sample](), 0
    max_bytes = MAX_MEMORY_FRACTION * get_granted_memory()
    for index, item in enumerate(_iterate_items(split, dataset)):
        pixels, label = _convert_item(name := f"{split}[{index}]", item)
        if index < _REPEATED_SAMPLE_COUNT and not isinstance(dataset, IterableDataset):
            _validate_repeatable(name, pixels, dataset[index])
        samples.append(Sample(name, pixels, label))
        if (byte_count := byte_count + pixels.nbytes) > max_bytes or index == MAX_IMAGES:
            raise InputError(
                f"{split}: the Dataset has more than {MAX_IMAGES:,} images, or needs more than "
                f"{MAX_MEMORY_FRACTION:.0%} of this machine's memory. Resize or subset it."
            )
    return samples


def find_class_names(dataset: Any) -> list[str] | None:
    """Return the names that `dataset` gives to its integer labels, as torchvision's do."""
    if isinstance(dataset, Subset):
        return find_class_names(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = map(find_class_names, dataset.datasets)
        if first and any(names and names != first for names in others):
            raise InputError(
                "The parts of the ConcatDataset have different `classes`, so one label would mean "
                "two classes. Give them the same list."
            )
        return first
    classes = getattr(dataset, "classes", None)
    if not isinstance(classes, list | tuple) or getattr(dataset, "target_transform", None):
        return None
    return list(map(str, classes))


def _list_files(dataset: Any) -> list[Sample] | None:
    """Return the files that `dataset` would only decode, or None if it does anything else."""
    from torchvision.datasets.folder import DatasetFolder, default_loader  # It takes seconds.

    getter = getattr(type(dataset), "__getitem__", None)
    if getter is Subset.__getitem__ and (files := _list_files(dataset.dataset)):
        return [files[index] for index in dataset.indices]
    if getter is not DatasetFolder.__getitem__ or dataset.loader is not default_loader:
        return None
    if dataset.transform is not None or dataset.target_transform is not None:
        return None
    return [
        Sample(os.path.relpath(path, dataset.root), Path(path).absolute(), int(label))
        for path, label in dataset.samples
    ]


def _iterate_items(split: str, dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    if isinstance(dataset, dict) or not all(
        hasattr(dataset, n) for n in ("__len__", "__getitem__")
    ):
        raise InputError(
            f"{split}: expected a torch Dataset with a length, or a pair (images, labels), not "
            f"{type(dataset).__name__}."
        )
    return (dataset[index] for index in range(len(dataset)))


def _convert_item(name: str, item: Any) -> tuple[NDArray[np.uint8], int | str]:
    if not (isinstance(item, tuple | list) and len(item) == 2):
        raise InputError(
            f"{name} is a {type(item).__name__}, and should be a pair (image, label). Give a "
            "Dataset of such pairs, or one pair (images, labels)."
        )
    image, label = item
    if isinstance(label, torch.Tensor | np.ndarray | np.generic) and label.ravel().shape == (1,):
        label = label.item()
    if not isinstance(label, int | str):
        raise InputError(f"{name}: the label should be one integer or a name, not {label!r}.")
    if isinstance(image, torch.Tensor | np.ndarray):
        image = Image.fromarray(convert_images(name, image[None])[0])
    elif isinstance(image, Image.Image):
        image = normalize_image(image)
    else:
        raise InputError(
            f"{name}: the image should be a PIL image, a tensor or an array, not a "
            f"{type(image).__name__}."
        )
    scale = min(1, MAX_SHORTER_SIDE / min(image.size))
    return resize_image(image, (round(scale * image.height), round(scale * image.width))), label


def _validate_repeatable(name: str, pixels: NDArray[np.uint8], item: Any) -> None:
    if not np.array_equal(pixels, _convert_item(name, item)[0]):
        raise InputError(
            f"{name} differs each time it is read. Remove random transforms from the Dataset: a "
            "search augments its training images itself, and scores the others unchanged."
        )
