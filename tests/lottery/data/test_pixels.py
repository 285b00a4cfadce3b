import io
import struct
import warnings

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms

from lottery import InputError
from lottery.data.pixels import fit_float_range, open_image, read_upright_size, to_pixels


def save_and_reopen(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return Image.open(file)


@pytest.mark.parametrize(
    ("image", "image_format", "expected"),
    [
        (Image.new("RGBA", (9, 9), (9, 9, 9, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (9, 9), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("CMYK", (9, 9), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGB", (9, 9), (0, 0, 255)).convert("P"), "GIF", (0, 0, 255)),
        (Image.new("L", (9, 9), 70), "JPEG", (70, 70, 70)),
        (Image.new("I;16", (9, 9), 0x4000), "PNG", (64, 64, 64)),
        (Image.new("F", (9, 9), 0.25), "TIFF", (64, 64, 64)),
        (Image.new("I;16B", (9, 9), 0x4000), "TIFF", (64, 64, 64)),
        (Image.new("RGB", (9, 9), (0, 200, 0)), "WEBP", (0, 200, 0)),
    ],
)
def test_every_format_gives_the_colour_that_a_viewer_shows(image, image_format, expected):
    pixels = to_pixels(save_and_reopen(image, image_format), (4, 6))
    assert pixels.shape == (4, 6, 3)
    assert np.abs(pixels - np.array(expected)).max() <= 3  # Some are lossy.


def test_exif_rotation_is_applied():
    upright = Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = save_and_reopen(upright.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)
    assert np.array_equal(to_pixels(stored, (2, 3)), upright)


def test_downscaling_is_antialiased():
    stripes = Image.fromarray(np.tile(np.array([255, 0, 0, 0], np.uint8), (64, 16)))
    assert np.abs(to_pixels(stripes, (8, 8))[:, 1:-1].astype(int) - 64).max() <= 1


def create_quadrants():
    colours = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.uint8)
    return Image.fromarray(colours).resize((96, 64), Image.Resampling.NEAREST)


@pytest.mark.parametrize("name", ["a.tif", "a.jpg", "a.HEIC"])
def test_an_oriented_file_has_the_size_and_pixels_that_a_viewer_shows(tmp_path, name):
    upright, exif, file = create_quadrants(), Image.Exif(), tmp_path / name
    exif[ExifTags.Base.Orientation] = 6
    stored = upright.transpose(Image.Transpose.ROTATE_90)
    if name.endswith("HEIC"):
        pillow_heif.encode("RGB", stored.size, stored.tobytes(), file, exif=exif.tobytes())
    else:
        stored.save(file, exif=exif)
    for source in (file, io.BytesIO(file.read_bytes())):
        with open_image(source) as image:
            assert read_upright_size(image) == (64, 96)
            assert np.abs(to_pixels(image, (64, 96)) - np.asarray(upright, int)).mean() < 6


def create_display_p3_profile():
    """Return the sRGB profile with the D50-adapted primaries of Display P3."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.2920, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_converted_to_srgb(mode):
    red_in_p3 = Image.new("RGB", (4, 4), (234, 51, 35))
    image = red_in_p3.quantize() if mode == "P" else red_in_p3.convert(mode)
    stored = save_and_reopen(image, "PNG", icc_profile=create_display_p3_profile())
    assert np.abs(to_pixels(stored, (4, 4)) - np.array([255, 0, 0])).max() <= 4


@pytest.mark.parametrize(
    "profile", [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"corrupt"]
)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_an_srgb_or_corrupt_profile_changes_no_pixel(profile, mode):
    noise = np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8)
    image = Image.fromarray(noise).convert(mode)
    stored = save_and_reopen(image, "PNG", icc_profile=profile)
    assert np.array_equal(to_pixels(stored, (9, 9)), image.convert("RGB"))


@pytest.mark.parametrize(
    ("extrema", "expected"),
    [
        ([(0, 1.01)], (0, 1)),
        ([(-0.02, 0.3), (0, 1.01)], (0, 1)),
        ([(0, 0.9), (0, 200), (0, 180)], (0, 255)),
        ([(0, 0.9)] * 20 + [(0, 1e9)], (0, 1)),
        ([(0, 4000)], (0, 4095)),
        ([(0, 7.5)], (0, 8)),
        ([(-1, 1)], (-1, 1)),
        ([(0, 0)], (0, 1)),
    ],
)
def test_the_float_range_fits_the_values(extrema, expected):
    assert fit_float_range(extrema) == expected


def test_a_large_image_gives_no_warning_and_an_oversized_one_names_the_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    large, oversized = io.BytesIO(), io.BytesIO()
    Image.new("L", (13, 13)).save(large, "TIFF")
    Image.new("L", (15, 15)).save(oversized, "PNG")
    with warnings.catch_warnings(action="error"):
        assert to_pixels(open_image(large), (2, 2)).shape == (2, 2, 3)
    with pytest.raises(InputError, match=r"225 pixels.*limit of 200"):
        open_image(oversized)
