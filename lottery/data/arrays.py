"""Builds a data set from objects in memory: tensors, arrays or torch `Dataset`s."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lottery.data.array_conversion import convert_images
from lottery.data.dataset import Dataset
from lottery.data.entry import ImageEntry
from lottery.data.listing import Listing
from lottery.data.loading import read_data
from lottery.data.pixels import Size
from lottery.data.splits import validate_class_counts
from lottery.data.torch_datasets import Sample, find_class_names, read_samples
from lottery.errors import InputError

type LabelledImages = tuple[Any, Any] | torch.utils.data.Dataset[Any]
"""A pair of images and their labels, or a `Dataset` whose samples are such pairs."""

_LOCATION = "The data"


def data_from(
    train: LabelledImages,
    val: LabelledImages | None = None,
    test: LabelledImages | None = None,
    *,
    classes: Sequence[str] | None = None,
    size: int | Size | None = None,
) -> Dataset:
    """Build a data set from tensors, arrays or `Dataset`s. Omitted splits come from `train`.

    Labels are class names, or logit indices from 0 that `classes` may name.
    """
    return read_data(_list_splits({"train": train, "val": val, "test": test}, classes), size)


def list_objects(data: Any) -> Listing:
    """List the images of a decoded data set, or of what `data_from` takes as `train`."""
    if not isinstance(data, Dataset):
        return _list_splits({"train": data}, None)
    if data.provenance:  # The same splits are generated again, at any size.
        return replace(data.provenance.listing, class_order=data.classes)
    entries = [
        ImageEntry(name, data.classes[label], split_name, image)
        for split_name, split in data.splits.items()
        for name, label, image in zip(split.names, split.labels, split.images, strict=True)
    ]
    return Listing(_LOCATION, entries, [], class_order=data.classes)


def _list_splits(splits: dict[str, Any], classes: Sequence[str] | None) -> Listing:
    samples = {name: _read_split(name, data) for name, data in splits.items() if data is not None}
    if not samples.get("train"):
        raise InputError("train: there are no images.")
    if classes is None and (train_names := find_class_names(splits["train"])):
        for name in samples:  # A directory that lacks a class numbers the others differently.
            samples[name] = _name_labels(
                samples[name], find_class_names(splits[name]) or train_names
            )
        present = {sample.label for split in samples.values() for sample in split}
        classes = [name for name in train_names if name in present]
    names = _get_class_names({s.label for split in samples.values() for s in split}, classes)
    entries = [
        ImageEntry(sample.name, names[sample.label], split_name, sample.source)
        for split_name, split in samples.items()
        for sample in split
    ]
    validate_class_counts(entries, _LOCATION)
    return Listing(_LOCATION, entries, [], class_order=list(names.values()))


def _read_split(split: str, data: Any) -> list[Sample]:
    if not (isinstance(data, tuple | list) and len(data) == 2):
        return read_samples(split, data)
    images, labels = data
    if isinstance(images, torch.utils.data.Dataset):
        raise InputError("Give one Dataset, or lottery.data_from(train, val, test) for several.")
    labels = (labels if torch.is_tensor(labels) else np.asarray(labels)).tolist()
    if len(images) != len(labels) or not all(isinstance(label, int | str) for label in labels):
        raise InputError(
            f"{split}: give an integer or a name for each of the {len(images):,} images."
        )
    pairs = zip(convert_images(split, images), labels, strict=True)
    return [Sample(f"{split}[{index}]", *pair) for index, pair in enumerate(pairs)]


def _name_labels(samples: list[Sample], names: list[str]) -> list[Sample]:
    names_by_label: dict[int | str, str] = dict(enumerate(names))
    return [replace(s, label=names_by_label.get(s.label, s.label)) for s in samples]


def _get_class_names(unique_labels: set[Any], classes: Sequence[str] | None) -> dict[Any, str]:
    """Map each label to its class name, in the order of the logits."""
    if all(isinstance(label, str) for label in unique_labels):
        names = {name: name for name in (sorted(unique_labels) if classes is None else classes)}
    else:
        names = dict(enumerate(map(str, range(len(unique_labels)) if classes is None else classes)))
    if unique_labels != names.keys() or len(set(names.values())) != len(names):
        raise InputError(
            "The labels and the classes do not match one to one. Numbers must count from 0 without "
            "a gap, and every class needs images and a name of its own."
        )
    return names
