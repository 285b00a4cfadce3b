"""Tests the named data sets on small files in their published formats."""

import gzip
import hashlib
import pickle
import struct

import numpy as np
import pytest
from torchvision import datasets

from lottery import InputError, read_data
from lottery.data.sources import named_datasets


def create_noise(seed, *shape):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


@pytest.mark.parametrize(
    ("dataset_class", "labels"), [(datasets.CIFAR10, "labels"), (datasets.CIFAR100, "fine_labels")]
)
def test_cifar_is_read_by_name_or_from_its_directory_if_its_checksums_match(
    dataset_class, labels, tmp_path, monkeypatch
):
    def write_pickle(name, content):
        (directory / name).write_bytes(pickle.dumps(content))
        return [name, hashlib.md5((directory / name).read_bytes()).hexdigest()]

    (directory := tmp_path / "data" / dataset_class.base_folder).mkdir(parents=True)
    monkeypatch.setenv("LOTTERY_CACHE", str(tmp_path))
    monkeypatch.setattr(dataset_class, "url", (tmp_path / "nothing").as_uri())
    for seed, files in enumerate(("train_list", "test_list")):
        batch = {"data": create_noise(seed, 10, 3072), labels: [0, 1] * 5}
        monkeypatch.setattr(
            dataset_class, files, [write_pickle(getattr(dataset_class, files)[0][0], batch)]
        )
    _, md5 = write_pickle(
        dataset_class.meta["filename"], {dataset_class.meta["key"]: ["frog", "cat"]}
    )
    monkeypatch.setattr(dataset_class, "meta", dataset_class.meta | {"md5": md5})

    data = read_data(dataset_class.__name__.lower())
    test = data.splits["test"]
    index = test.names.index("test/2")
    assert data.classes[test.labels[index]] == "frog"
    assert np.array_equal(
        test.images[index].transpose(2, 0, 1).ravel(), create_noise(1, 10, 3072)[2]
    )
    assert (
        read_data(directory).fingerprint
        == read_data(directory.parent).fingerprint
        == data.fingerprint
    )

    write_pickle(dataset_class.test_list[0][0], "changed")
    with pytest.raises(InputError, match="cannot be downloaded or read"):
        read_data(directory)


def encode_matrix(array):
    magic = 0x1E3D4C55 if array.dtype == np.uint8 else 0x1E3D4C54
    dimensions = [*array.shape, 1, 1][: max(3, array.ndim)]
    return struct.pack(f"<{2 + len(dimensions)}i", magic, array.ndim, *dimensions) + array.tobytes()


def test_smallnorb_is_downloaded_once_and_validates_on_toys_of_its_own(tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    labels, toys = np.arange(100, dtype="<i4") % 5, np.arange(100, dtype="<i4") // 20
    for seed, stem in enumerate(named_datasets.NORB_FILES.values()):
        info = np.stack([toys + 5 * seed, *[0 * toys] * 3], 1)
        for part, array in (
            ("dat", create_noise(seed, 100, 2, 6, 6)),
            ("cat", labels),
            ("info", info),
        ):
            (site / f"{stem}-{part}.mat.gz").write_bytes(gzip.compress(encode_matrix(array)))
    monkeypatch.setenv("LOTTERY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(named_datasets, "NORB_URL", f"{site.as_uri()}/")

    checksums = {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in site.iterdir()}
    monkeypatch.setattr(named_datasets, "NORB_MD5", checksums)
    (tmp_path / "cache/data").mkdir(parents=True)
    (tmp_path / "cache/data" / min(checksums)).write_text("<html>A cached login page</html>")

    data = read_data("smallnorb")
    assert data.classes == ["airplane", "animal", "car", "human", "truck"]
    train, val = ({int(n[6:]) for n in data.splits[name].names} for name in ("train", "val"))
    assert {(labels[i], toys[i]) for i in train}.isdisjoint((labels[i], toys[i]) for i in val)
    test = data.splits["test"]
    index = test.names.index("test/3")
    assert data.classes[test.labels[index]] == "truck"
    assert np.array_equal(test.images[index][..., 1], create_noise(1, 100, 2, 6, 6)[3, 0])

    assert read_data(site).fingerprint == data.fingerprint
    last = site / f"{stem}-dat.mat.gz"
    last.write_bytes(last.read_bytes()[:-50])
    assert read_data("smallnorb").fingerprint == data.fingerprint
    with pytest.raises(InputError, match="smallNORB cannot be downloaded or read"):
        read_data(site)


@pytest.mark.parametrize("name", ["smallnorb", "cifar10"])
def test_a_downloaded_html_page_is_a_checksum_error_and_is_not_cached(name, tmp_path, monkeypatch):
    page = tmp_path / f"{named_datasets.NORB_FILES['train']}-dat.mat.gz"
    page.write_text("<html>Please log in</html>")
    monkeypatch.setenv("LOTTERY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(named_datasets, "NORB_URL", f"{tmp_path.as_uri()}/")
    monkeypatch.setattr(datasets.CIFAR10, "url", page.as_uri())
    with pytest.raises(InputError, match="26 bytes with the MD5 checksum"):
        read_data(name)
    assert list((tmp_path / "cache/data").iterdir()) == []
