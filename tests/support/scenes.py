"""Synthetic photographs, and the changed copies of them that data sets contain."""

import numpy as np
from PIL import Image, ImageEnhance, ImageOps


def create_scene(seed, size=(160, 120)):
    """Return large shapes with finer ones on them, as a photograph has."""
    rng = np.random.default_rng(seed)
    layers = (rng.integers(256, size=(n, n * 4 // 3, 3), dtype=np.uint8) for n in (4, 15))
    coarse, fine = (Image.fromarray(x).resize(size, Image.Resampling.BICUBIC) for x in layers)
    return Image.blend(coarse, fine, 0.4)


def crop_image(image, ratio, x, y):
    """Crop to `ratio` of each side at the relative position (x, y), and restore the size."""
    left, top = x * (1 - ratio) * image.width, y * (1 - ratio) * image.height
    box = left, top, left + ratio * image.width, top + ratio * image.height
    return image.resize(image.size, box=box)


def augment_image(image, seed):
    """Return a rotated, a cropped, and a rotated, mirrored and brightened copy."""
    rng = np.random.default_rng(seed)
    first, second = (
        image.rotate(angle, Image.Resampling.BILINEAR)
        for angle in rng.uniform(10, 30, 2) * rng.choice([-1, 1], 2)
    )
    cropped = crop_image(image, rng.uniform(0.7, 0.85), *rng.random(2))
    return [first, cropped, ImageEnhance.Brightness(ImageOps.mirror(second)).enhance(1.2)]


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **{"quality": 90} | options)
    return path


def save_scenes(directory, seeds):
    """Save one PNG file for each seed, alternately in the classes a and b."""
    for seed in seeds:
        save_image(create_scene(seed), directory / "ab"[seed % 2] / f"{seed}-original.png")
    return directory


def get_splits_by_name(data):
    return {name: split for split, members in data.splits.items() for name in members.names}
