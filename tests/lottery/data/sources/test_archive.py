import shutil
import tarfile
import zipfile

import pytest

from lottery import InputError, read_data
from lottery.data import list_data
from lottery.data.sources import archive
from tests.support.samples import create_image_directory


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOTTERY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def leaves(tmp_path):
    return create_image_directory(tmp_path / "leaves", {"crème": 4, "rust": 4})


@pytest.mark.parametrize("archive_format", ["zip", "gztar", "xztar"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_archive_gives_the_data_of_its_directory(leaves, archive_format, is_wrapped):
    root, base = (leaves.parent, leaves.name) if is_wrapped else (leaves, ".")
    file = shutil.make_archive(leaves.parent / "packed", archive_format, root, base)
    data, expected = read_data(file), read_data(leaves)
    assert data.fingerprint == expected.fingerprint
    assert data.splits["test"].names == expected.splits["test"].names


def test_an_archive_is_unpacked_again_only_if_it_or_its_copy_has_changed(leaves):
    file = shutil.make_archive(leaves, "zip", leaves)
    image = list_data(file).entries[0].source
    changed_ns = image.stat().st_ctime_ns
    assert list_data(file).entries[0].source.stat().st_ctime_ns == changed_ns
    image.unlink()
    assert len(list_data(file).entries) == 8
    shutil.rmtree(leaves / "rust")
    shutil.make_archive(leaves, "zip", create_image_directory(leaves, {"scab": 3}))
    assert list_data(file).classes == ["crème", "scab"]


@pytest.mark.parametrize("name", ["../../../../escaped.png", "{}/escaped.png", "..\\escaped.png"])
def test_a_member_outside_the_archive_is_refused(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zip_file:
        zip_file.writestr(name.format(tmp_path), "x")
    with pytest.raises(InputError, match=r"escaped.png.*outside"):
        list_data(tmp_path / "a.zip")
    assert list(tmp_path.rglob("*escaped.png")) == []


def test_a_tar_link_to_a_directory_outside_is_refused(tmp_path, leaves):
    (leaves / "link").symlink_to(tmp_path)
    with tarfile.open(tmp_path / "a.tar", "w") as tar_file:
        tar_file.add(leaves, ".")
    with pytest.raises(InputError, match=r"cannot be unpacked.*link"):
        list_data(tmp_path / "a.tar")


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_the_unpacked_size_has_a_limit(leaves, cache, monkeypatch, archive_format):
    monkeypatch.setattr(archive, "MIN_SIZE_LIMIT", 10**6)
    (leaves / "rust/zeros.png").write_bytes(bytes(2 * 10**6))
    file = shutil.make_archive(leaves, archive_format, leaves)
    with pytest.raises(InputError, match=r"at least 2,0\d\d,\d+ bytes.*limit is 1,000,000"):
        list_data(file)
    assert list(cache.rglob("*.png")) == []


def test_errors_name_the_archive(tmp_path, leaves):
    file = shutil.make_archive(leaves, "zip", leaves / "rust")
    with pytest.raises(InputError, match=r"leaves.zip has images but no subdirectories"):
        list_data(file)
    (tmp_path / "leaves.zip").write_text("<html>")
    with pytest.raises(InputError, match=r"leaves.zip cannot be unpacked"):
        list_data(file)
