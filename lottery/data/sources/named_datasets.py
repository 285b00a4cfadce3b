"""Lists the published data sets that can be requested by name."""

import gzip
import hashlib
import math
import struct
import sys
import tarfile
import urllib.request
import zlib
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lottery.data.entry import ImageEntry
from lottery.errors import InputError
from lottery.storage.disk_cache import get_cache_directory
from lottery.storage.files import write_atomically

NORB_URL = "https://cs.nyu.edu/~ylclab/data/norb-v1.0-small/"
NORB_FILES = {
    "train": "smallnorb-5x46789x9x18x6x2x96x96-training",
    "test": "smallnorb-5x01235x9x18x6x2x96x96-testing",
}
NORB_MD5 = {
    f"{NORB_FILES['train']}-dat.mat.gz": "66054832f9accfe74a0f4c36a75bc0a2",
    f"{NORB_FILES['train']}-cat.mat.gz": "23c8b86101fbf0904a000b43d3ed2fd9",
    f"{NORB_FILES['train']}-info.mat.gz": "51dee1210a742582ff607dfd94e332e3",
    f"{NORB_FILES['test']}-dat.mat.gz": "e4ad715691ed5a3a5f138751a4ceb071",
    f"{NORB_FILES['test']}-cat.mat.gz": "5aa791cd7e6016cf957ce9bdb93b8603",
    f"{NORB_FILES['test']}-info.mat.gz": "a9454f3864d7fd4bb3ea7fc3eb84924e",
}
NORB_CLASSES = ("animal", "human", "airplane", "truck", "car")
_DOWNLOAD_ERRORS = (EOFError, HTTPException, OSError)
_NORB_DTYPES = {0x1E3D4C55: "u1", 0x1E3D4C54: "<i4"}


def list_digits(labels: range) -> list[ImageEntry]:
    """List the 8×8 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, UCI)."""
    from sklearn.datasets import load_digits  # Imported here because it takes a second.

    dataset = load_digits()
    images = (dataset.images * 255 / 16).round().astype(np.uint8)
    return [
        ImageEntry(str(index), str(digit), "train", images[index], is_published=True)
        for index, digit in enumerate(dataset.target.tolist())
        if digit in labels
    ]


def list_cifar(name: str, directory: Path | None = None) -> list[ImageEntry]:
    """List CIFAR10 or CIFAR100. Torchvision verifies the checksums before it unpickles."""
    from torchvision import datasets

    dataset_class, root, entries = (
        getattr(datasets, name),
        directory or _get_download_directory(),
        [],
    )
    for split in ("train", "test"):
        try:
            if directory is None and not (root / dataset_class.base_folder).exists():
                archive = root / dataset_class.filename
                _download_file(dataset_class.url, archive, dataset_class.tgz_md5)
            with redirect_stdout(sys.stderr):
                dataset = dataset_class(root, train=split == "train", download=directory is None)
        except (*_DOWNLOAD_ERRORS, RuntimeError, tarfile.TarError) as error:
            raise _create_unavailable_error(name, dataset_class.url, error) from error
        entries += [
            ImageEntry(f"{split}/{index}", dataset.classes[label], split, pixels, is_published=True)
            for index, (pixels, label) in enumerate(zip(dataset.data, dataset.targets, strict=True))
        ]
    return entries


def list_smallnorb(directory: Path | None = None) -> list[ImageEntry]:
    """List the first camera's images. Each toy is a group, so val has no toy of train."""
    entries = []
    for split, stem in NORB_FILES.items():
        try:
            pairs, labels, info = (
                _read_norb_matrix(f"{stem}-{p}.mat", directory) for p in ("dat", "cat", "info")
            )
            for index, (pair, label, (toy, *_)) in enumerate(zip(pairs, labels, info, strict=True)):
                name = NORB_CLASSES[label]
                entries.append(
                    ImageEntry(
                        f"{split}/{index}", name, split, pair[0], f"{name} {toy}", is_published=True
                    )
                )
        except (*_DOWNLOAD_ERRORS, LookupError, ValueError, struct.error, zlib.error) as error:
            raise _create_unavailable_error(
                "smallNORB", f"the six files at {NORB_URL}", error
            ) from error
    return entries


def _read_norb_matrix(name: str, directory: Path | None) -> NDArray[Any]:
    plain_path = (directory or _get_download_directory()) / name
    gzip_path = plain_path.with_name(f"{name}.gz")
    if directory is None and not plain_path.exists():
        _download_file(NORB_URL + gzip_path.name, gzip_path, NORB_MD5[gzip_path.name])
    content = (
        plain_path.read_bytes() if plain_path.exists() else gzip.decompress(gzip_path.read_bytes())
    )
    magic, dimension_count = struct.unpack_from("<ii", content)
    if magic not in _NORB_DTYPES:
        raise ValueError(f"{name} is not a matrix of uint8 or int32")
    shape = struct.unpack_from(f"<{dimension_count}i", content, 8)
    start = 8 + 4 * max(dimension_count, 3)  # The header always has at least three dimensions.
    return np.frombuffer(content, _NORB_DTYPES[magic], math.prod(shape), start).reshape(shape)


def _download_file(url: str, path: Path, expected_md5: str) -> None:
    """Download `url` unless `path` has the checksum. Content with another checksum is not kept."""
    if path.exists() and _compute_md5(path.read_bytes()) == expected_md5:
        return
    path.unlink(missing_ok=True)
    with urllib.request.urlopen(url, timeout=60) as response:
        content = response.read()
    if (md5 := _compute_md5(content)) != expected_md5:
        raise OSError(
            f"{url} returned {len(content):,} bytes with the MD5 checksum {md5}, expected "
            f"{expected_md5}; a proxy or a login page may have replaced the file"
        )
    write_atomically(path, content)


def _compute_md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def _get_download_directory() -> Path:
    (directory := get_cache_directory() / "data").mkdir(parents=True, exist_ok=True)
    return directory


def _create_unavailable_error(name: str, source: str, error: Exception) -> InputError:
    return InputError(
        f"{name} cannot be downloaded or read ({error}). Unpack {source} into a directory, and "
        "give that directory as the data."
    )


NAMED_DATASETS: dict[str, Callable[..., list[ImageEntry]]] = {
    "cifar10": partial(list_cifar, "CIFAR10"),
    "cifar100": partial(list_cifar, "CIFAR100"),
    "smallnorb": list_smallnorb,
    "digits": partial(list_digits, range(10)),
    "digits-0-4": partial(list_digits, range(5)),
    "digits-5-9": partial(list_digits, range(5, 10)),
}


def list_published_directory(directory: Path) -> list[ImageEntry] | None:
    """List the named data set whose published files are in `directory`, or return None."""
    for name, subdirectory in (
        ("cifar10", "cifar-10-batches-py"),
        ("cifar100", "cifar-100-python"),
    ):
        for root in (directory, directory.parent):
            if (root / subdirectory).is_dir() and directory in (root, root / subdirectory):
                return NAMED_DATASETS[name](root)
    return list_smallnorb(directory) if any(directory.glob("smallnorb-5x*.mat*")) else None
