import os

import pytest

from lottery import InputError, read_data
from lottery.data import decoding, entry, list_data, listing, read_data_at_sizes
from tests.support.samples import create_image, create_image_directory


@pytest.fixture
def decoded(monkeypatch):
    names, real = [], decoding._decode_entry
    monkeypatch.setattr(
        decoding, "_decode_entry", lambda e, **kw: names.append(e.name) or real(e, **kw)
    )
    return names


def test_only_what_has_changed_is_decoded_again(tmp_path, decoded):
    first = read_data(create_image_directory(tmp_path, {"a": 50, "b": 50}))
    decoded.clear()
    assert (read_data(tmp_path).fingerprint, decoded) == (first.fingerprint, [])

    before = (tmp_path / "a/7.png").stat()
    create_image(999).save(tmp_path / "a/7.png")
    os.utime(tmp_path / "a/7.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_data(tmp_path).fingerprint != first.fingerprint
    assert "a/7.png" in decoded
    assert len(decoded) < 10
    assert read_data(tmp_path, 5).size == (5, 5)


def test_progress_reaches_the_total_even_without_a_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOTTERY_CACHE", "/proc/nowhere")
    calls = []
    read_data(
        create_image_directory(tmp_path, {"a": 9, "b": 9}),
        None,
        lambda *counts: calls.append(counts),
    )
    assert (calls[-1], calls) == ((18, 18), sorted(set(calls)))
    assert len(calls) > 1


def test_data_past_a_limit_is_refused_before_any_is_decoded(tmp_path, monkeypatch, decoded):
    create_image_directory(tmp_path, {"a": 3, "b": 3}, (200, 100))
    monkeypatch.setattr(listing, "_get_total_memory", lambda: 4 * 6 * 3 * 130 * 65)
    assert list_data(tmp_path).get_size_within(224) == (128, 64)
    with pytest.raises(InputError, match="6 images of 200×200 need more than 25%"):
        read_data(tmp_path, 200)
    monkeypatch.setattr(entry, "MAX_IMAGES", 5)
    with pytest.raises(InputError, match="more than 5 images"):
        read_data(tmp_path)
    assert decoded == []


def test_one_of_several_decoded_sizes_comes_from_the_cache(tmp_path, decoded):
    create_image_directory(tmp_path, {"a": 9, "b": 9})
    small, large, repeated = read_data_at_sizes(list_data(tmp_path), [(8, 8), (12, 16), (8, 8)])
    decoded.clear()

    for size, expected in ((8, 8), small), ((12, 16), large), ((8, 8), repeated):
        images = read_data(tmp_path, size).splits["train"].images
        assert images.shape[1:3] == size
        assert (images == expected.splits["train"].images).all()
    assert decoded == []
    read_data(tmp_path, (16, 12))
    assert len(decoded) == 18
