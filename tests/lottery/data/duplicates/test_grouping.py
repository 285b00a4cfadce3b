from collections import defaultdict
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance

from lottery import read_data
from lottery.data.duplicates import verification
from tests.support.scenes import (
    augment_image,
    create_scene,
    crop_image,
    get_splits_by_name,
    save_image,
    save_scenes,
)

COPIES = {
    "small.png": lambda image: image.resize((60, 45)),
    "stretched.jpg": lambda image: image.resize((90, 150)),
    "rotated.jpg": lambda image: image.rotate(90, expand=True),
    "mirrored.jpg": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "saved.webp": lambda image: image,
}
SHOTS = {
    "later.jpg": lambda image: image.crop((3, 2, 160, 120)),
    "darker.jpg": lambda image: ImageEnhance.Brightness(image.crop((0, 0, 156, 119))).enhance(0.8),
}


def save_versions(directory, seed, versions):
    for name, transform in versions.items():
        save_image(transform(create_scene(seed)), directory / "ab"[seed % 2] / f"{seed}-{name}")


def assert_scenes_are_whole(data, scenes):
    """Check that each scene of `scenes`, a map from file names, is a group in a single split."""
    splits, assignments = defaultdict(set), get_splits_by_name(data)
    assert assignments.keys() == scenes.keys()
    for name, split in assignments.items():
        splits[scenes[name]].add(split)
    assert all(len(each) == 1 for each in splits.values())
    assert len(set(data.provenance.grouping.group_keys.values())) == len(splits)


def save_parts(directory, count, first_seed, part_count=3):
    """Save noisy exposures from a fixed camera. Every other one has a scratch of a few pixels."""
    parts = [create_scene(1), create_scene(2), Image.new("RGB", (160, 120), "silver")]
    for index in range(count):
        rng, part = np.random.default_rng(first_seed + index), parts[index // 2 % part_count].copy()
        if index % 2:
            x, y = rng.integers(20, 100, 2).tolist()
            ImageDraw.Draw(part).line((x, y, x + 6, y + 3), "black", 2)
        pixels = np.asarray(part) * rng.uniform(0.97, 1.03) + rng.normal(0, 2, (120, 160, 3))
        path = directory / ("good", "scratched")[index % 2] / f"{index}.png"
        save_image(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), path, compress_level=1)


def test_rotated_cropped_and_mirrored_copies_stay_with_their_scene(tmp_path):
    scenes = {}
    for seed in range(24):
        image = create_scene(seed)
        for letter, copy in zip("wxyz", [image, *augment_image(image, seed)], strict=True):
            scenes[name := f"{'ab'[seed % 2]}/{seed}{letter}{seed}.jpg"] = seed
            save_image(copy, tmp_path / name)
    assert_scenes_are_whole(read_data(tmp_path, 16), scenes)


@pytest.mark.parametrize(
    "pattern",
    [
        "IMG_{scene}_jpg.rf.{index:032x}.jpg",
        "clip{scene}_mp4-{index}_jpg.rf.{index:032x}.jpg",
        "clip{scene}_frame_{index:04}.jpg",
        "photo{scene}_aug{index}.jpg",
    ],
)
def test_file_names_group_images_that_have_no_visible_overlap(tmp_path, pattern):
    scenes = {}
    for index in range(36):
        name = f"{'ab'[index // 3 % 2]}/{pattern.format(scene=index // 3, index=index)}"
        scenes[name] = index // 3
        save_image(create_scene(index, (32, 24)), tmp_path / name)
    assert_scenes_are_whole(read_data(tmp_path, 16), scenes)


@pytest.mark.parametrize("pattern", ["{number:05}.jpg", "{number}x{number}.jpg"])
def test_a_clip_that_pans_stays_together_with_or_without_frame_numbers(tmp_path, pattern):
    scenes = {}
    for clip, frame in product(range(8), range(8)):
        scenes[name := f"{'ab'[clip % 2]}/{pattern.format(number=8 * clip + frame)}"] = clip
        save_image(crop_image(create_scene(clip), 0.6, frame / 7, frame % 3 / 4), tmp_path / name)
    assert_scenes_are_whole(read_data(tmp_path, 16), scenes)


def test_adding_copies_and_shots_moves_no_original(tmp_path):
    before = get_splits_by_name(read_data(save_scenes(tmp_path, range(16)), 16))
    for seed in range(16):
        save_versions(tmp_path, seed, COPIES | SHOTS)
    after = get_splits_by_name(read_data(tmp_path, 24))
    assert after == {name: before[f"{name.partition('-')[0]}-original.png"] for name in after}
    assert len(after) == 16 * 8


@pytest.mark.parametrize("given_splits", [["test"], ["val", "test"]])
def test_a_changed_copy_of_a_training_image_does_not_count_in_a_given_split(tmp_path, given_splits):
    save_scenes(tmp_path / "train", range(10))
    for index, split in enumerate(given_splits):
        save_scenes(tmp_path / split, [20 + 2 * index, 21 + 2 * index])
    clean = read_data(tmp_path, 24)
    save_versions(tmp_path / "test", 2, COPIES)
    for index, copy in enumerate(augment_image(create_scene(3), 0)):
        save_image(copy, tmp_path / given_splits[0] / f"b/{index}.jpg")
    data = read_data(tmp_path, 24)
    assert data.identity == clean.identity
    assert "test/a/2-small.png is a copy of train/a/2-original.png and is skipped." in data.problems


def test_a_given_split_that_holds_only_copies_is_generated_instead(tmp_path):
    save_scenes(tmp_path / "train", range(10))
    save_scenes(tmp_path / "val", [20, 21])
    save_image(augment_image(create_scene(2), 0)[0], tmp_path / "test/a/copy.jpg")
    data = read_data(tmp_path, 24)
    assert data.generated_splits == ("test",)
    assert "No image of the given test split is usable" in data.problems[0]


def test_a_fixed_cameras_images_are_all_used_in_their_given_splits_at_any_size(tmp_path):
    counts = {"train": 36, "val": 12, "test": 12}
    for index, (split, count) in enumerate(counts.items()):
        save_parts(tmp_path / split, count, 100 * index)
    for size in (1, 64):
        data = read_data(tmp_path, size)
        assert all(name.startswith(split) for name, split in get_splits_by_name(data).items())
        assert (len(get_splits_by_name(data)), data.problems) == (60, [])


def test_generated_splits_do_not_separate_a_fixed_cameras_parts(tmp_path):
    save_parts(tmp_path, 60, 0)
    keys = read_data(tmp_path, 8).provenance.grouping.group_keys
    assert len({key for image, key in keys.items() if image.entry.label == "good"}) == 30


def test_a_class_that_is_one_scene_is_still_split_with_a_warning(tmp_path):
    save_scenes(tmp_path, range(1, 17, 2))
    for index in range(30):
        (image := create_scene(0)).paste(0, (4 * index, 9, 4 * index + 3, 12))
        save_image(image, tmp_path / f"a/{index}.png")
    data = read_data(tmp_path, 64)
    assert all(0 in split.labels for split in data.splits.values())
    assert 'such as "a", are too alike' in data.problems[0]


def test_a_long_burst_stays_whole_and_hides_no_copy(tmp_path):
    shots = {f"{n}x{n}.jpg": lambda x, n=n: x.crop((n % 5, n // 5, 160, 120)) for n in range(25)}
    save_versions(tmp_path / "train", 0, shots)
    save_scenes(tmp_path / "train", range(1, 25))
    save_scenes(tmp_path / "test", [30, 31])
    save_versions(tmp_path / "test", 2, {"small.png": COPIES["small.png"]})
    data = read_data(tmp_path, 24)
    assert len({split for name, split in get_splits_by_name(data).items() if "a/0-" in name}) == 1
    assert "test/a/2-small.png is a copy" in data.problems[0]


def test_one_shape_in_another_colour_is_no_copy(tmp_path):
    colours = {"train": ["red", "blue", "black"], "val": ["green"], "test": ["orange"]}
    for split, names in colours.items():
        for name, (label, box) in product(names, [("a", (9, 9, 40, 40)), ("b", (20, 5, 30, 60))]):
            (image := Image.new("RGB", (64, 64), "white")).paste(name, box)
            save_image(image, tmp_path / split / label / f"{name}.png")
    assert read_data(tmp_path).problems == []


def test_the_search_is_cached_across_sizes_and_repeated_only_for_a_changed_class(
    tmp_path, monkeypatch
):
    read_data(save_scenes(tmp_path, range(100, 110)), 16)
    extracted, extract = [], verification.extract_features
    monkeypatch.setattr(
        verification, "extract_features", lambda t: extracted.append(t) or extract(t)
    )
    read_data(tmp_path, 24)
    assert not extracted
    read_data(save_scenes(tmp_path, [110]), 24)
    assert len(extracted) == 6
