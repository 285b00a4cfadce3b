import numpy as np
import pytest
from PIL import Image

from lottery import read_data
from lottery.data.pixels import to_pixels
from lottery.data.ticket_data.preprocessing import Preprocessor
from tests.support.scenes import create_scene, save_image


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("large")
    for seed in range(6):
        save_image(create_scene(seed, (1200, 900)), directory / "ab"[seed % 2] / f"{seed}.jpg")
    return directory


@pytest.mark.parametrize(("side", "is_reduced"), [(32, True), (256, False)])
def test_prediction_and_training_see_the_same_pixels_of_a_large_jpeg(directory, side, is_reduced):
    split, preprocessor = read_data(directory, side).splits["test"], Preprocessor((side, side))
    path, expected = directory / split.names[0], split.images[0]
    assert np.array_equal(preprocessor.read_pixels(path), expected)
    with Image.open(path) as image:
        assert np.array_equal(preprocessor.convert_image(image), expected)
        assert image.size == (1200, 900)
        difference = abs(to_pixels(image, (side, side)).astype(int) - expected)
    assert difference.any() == is_reduced
    assert difference.mean() < 1


def test_the_decoding_scale_does_not_change_an_images_identity(directory):
    assert read_data(directory, 32).identity == read_data(directory, 256).identity


def test_floating_point_images_have_one_range_in_training_and_prediction(tmp_path):
    for seed in range(6):
        values = np.random.default_rng(seed).random((8, 8), np.float32) * (200 if seed else 1)
        (tmp_path / "ab"[seed % 2]).mkdir(exist_ok=True)
        Image.fromarray(values).save(tmp_path / "ab"[seed % 2] / f"{seed}.tif")
    data = read_data(tmp_path)
    preprocessor = Preprocessor(data.size, data.card_fields["float_range"])
    for split in data.splits.values():
        for name, pixels in zip(split.names, split.images, strict=True):
            assert np.array_equal(preprocessor.read_pixels(tmp_path / name), pixels)
            assert (pixels.max() <= 1) == (name == "a/0.tif")
