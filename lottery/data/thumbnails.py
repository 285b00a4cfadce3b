"""The fixed-size summary of an image on which near-duplicate detection works."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

GREY_SIDE, COLOUR_SIDE = 64, 16
MAX_FILL_VALUE = 12
"""The brightest grey level of the black corners that a rotation leaves, after compression."""
THUMBNAIL_DTYPE = np.dtype(
    [
        ("size", "<i4", (2,)),  # The image's height and width.
        ("grey", "u1", (GREY_SIDE, GREY_SIDE)),
        ("colour", "u1", (COLOUR_SIDE, COLOUR_SIDE, 3)),
    ]
)

type Thumbnail = np.void
type Thumbnails = NDArray[np.void]


def create_thumbnail(image: Image.Image) -> Thumbnail:
    """Stretch an RGB image to the two squares of `THUMBNAIL_DTYPE`."""
    square = image.resize((GREY_SIDE, GREY_SIDE), Image.Resampling.BILINEAR)
    fields = image.size[::-1], square.convert("L"), square.reduce(GREY_SIDE // COLOUR_SIDE)
    thumbnail: Thumbnail = np.array([tuple(map(np.asarray, fields))], THUMBNAIL_DTYPE)[0]
    return thumbnail


def estimate_field_of_view(thumbnail: Thumbnail) -> float:
    """Return a score that is usually higher for an image than for its crops and rotations.

    It is the relative gradient, which a crop lowers, less the black area that a rotation adds.
    """
    grey = thumbnail["grey"].astype(np.float64)
    gradient = abs(np.diff(grey, axis=0)).mean() + abs(np.diff(grey, axis=1)).mean()
    return float(gradient / (grey.mean() + 1) - 10 * (grey <= MAX_FILL_VALUE).mean())
