"""The near-duplicate search of format 1, on the low frequencies of 32×32 thumbnails."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 32
"""The side of a thumbnail."""

_MARGIN = 2
_INDEXED_FREQUENCIES = 5
"""The number of frequencies per axis in the nearest-neighbour index."""
_NEIGHBOUR_COUNT, _ALIGNED_COUNT = 8, 2
"""The neighbours retrieved per image, and the number of those compared at every shift."""
_MAX_TINT = 0.025
"""The maximum difference in a channel's fraction of the means and standard deviations."""
_GREY = np.array([0.3, 0.59, 0.11], np.float32)
_CHUNK_SIZE = 1024

Floats = NDArray[np.float32]
Thumbnails = NDArray[np.uint8]


@dataclass(frozen=True)
class Thresholds:
    frequencies: int
    """The number of frequencies per axis."""
    shifts: tuple[float, ...]
    """The shifts that are tried, in thumbnail pixels."""
    radius: float
    """The radius of the neighbour search."""
    correlation: float
    """The minimum correlation at the best shift."""
    rotated_correlation: float
    """The minimum correlation under a rotation or mirror."""
    brightness: float
    """The maximum ratio of brightness."""


SHOTS = Thresholds(12, tuple(np.linspace(-_MARGIN, _MARGIN, 7)), 0.35, 0.96, 0.98, 1.6)
COPIES = Thresholds(20, (0,), 0.1, 0.985, 0.985, 1.05)


def create_thumbnail(image: Image.Image) -> Thumbnails:
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=4))


def find_similar_pairs(
    queries: Thumbnails, references: Thumbnails, thresholds: Thresholds
) -> list[tuple[int, int]]:
    """Return the index pairs of similar thumbnails. Only nearest neighbours are compared."""
    from scipy.spatial import KDTree  # It is slow to import.

    def describe_thumbnails(stack: Thumbnails) -> tuple[Floats, Floats]:
        parts = np.split(stack, range(_CHUNK_SIZE, len(stack), _CHUNK_SIZE))
        spectra = [_compute_spectra(part, thresholds.frequencies, (0,))[:, 0] for part in parts]
        return np.concatenate(spectra), np.concatenate([_compute_colours(part) for part in parts])

    first, colours = describe_thumbnails(queries)
    second, other_colours = (
        (first, colours) if references is queries else describe_thumbnails(references)
    )
    tree, within = KDTree(_compute_invariants(second)), {"distance_upper_bound": thresholds.radius}
    _, nearest = tree.query(
        _compute_invariants(first), _NEIGHBOUR_COUNT, eps=1, workers=-1, **within
    )
    min_correlations = np.array([thresholds.correlation, *[thresholds.rotated_correlation] * 7])
    pairs: list[tuple[int, int]] = []
    for start in range(0, len(first), _CHUNK_SIZE):
        others = nearest[start : start + _CHUNK_SIZE]
        own = np.arange(start, start + len(others))[:, None]
        is_found = (others < len(second)) & ((others != own) | (references is not queries))
        others = others * is_found
        differences = abs(colours[own] - other_colours[others])
        is_found &= (differences[..., 1:].max(2) < _MAX_TINT) & (
            differences[..., 0] < np.log(thresholds.brightness)
        )
        transformed = _transform_spectra(first[own[:, 0]])
        scores = transformed @ second[others].reshape(*others.shape, -1).swapaxes(1, 2)
        most_similar = np.where(is_found, scores.max(1), -2).argsort(1)[:, -_ALIGNED_COUNT:]
        rows, ranks = np.nonzero(np.take_along_axis(is_found, most_similar, 1))
        columns = most_similar[rows, ranks]
        variants = (scores[rows, :, columns] - min_correlations).argmax(1)
        best, min_correlation = transformed[rows, variants], min_correlations[variants]
        shifted = _compute_spectra(
            references[others[rows, columns]], thresholds.frequencies, thresholds.shifts
        )
        shifted = shifted.reshape(len(rows), len(thresholds.shifts) ** 2, best.shape[1])
        same = (shifted @ best[..., None]).max((1, 2)) >= min_correlation
        pairs += zip(
            (start + rows[same]).tolist(), others[rows, columns][same].tolist(), strict=True
        )
    return pairs


def _compute_spectra(thumbnails: Thumbnails, frequencies: int, shifts: tuple[float, ...]) -> Floats:
    """Return the centre's low frequencies for each shift, of unit length unless blank."""
    inner = np.arange(SIDE - 2 * _MARGIN)
    waves = np.cos(np.outer(np.arange(frequencies), inner + 0.5) * np.pi / len(inner))
    waves /= np.linalg.norm(waves, axis=1, keepdims=True)
    distances = abs(np.add.outer(shifts, inner + _MARGIN)[..., None] - np.arange(SIDE))
    basis = (waves @ (1 - distances).clip(0)).reshape(-1, SIDE).astype(np.float32)
    count, variants = len(thumbnails), len(shifts)
    spectra = (basis @ (thumbnails @ _GREY) @ basis.T).reshape(
        count, variants, frequencies, variants, frequencies
    )
    spectra = spectra.swapaxes(2, 3).reshape(count, variants**2, frequencies, frequencies)
    spectra[..., 0, 0] = 0
    lengths = np.sqrt(np.einsum("nsij,nsij->ns", spectra, spectra))[..., None, None]
    spectra /= np.where(lengths > SIDE, lengths, np.inf)
    return np.asarray(spectra)


def _compute_colours(thumbnails: Thumbnails) -> Floats:
    """Return the log brightness, and each channel's mean and deviation as fractions of it."""
    planes = np.ascontiguousarray(thumbnails.reshape(-1, SIDE**2, 3).swapaxes(1, 2), np.float32)
    both = np.hstack([planes.mean(2), planes.std(2)])
    total = both.sum(1, keepdims=True) + 10
    return np.hstack([np.log(total), both / total])


def _transform_spectra(spectra: Floats) -> Floats:
    """Return each spectrum's eight rotations and mirrors, which swap axes and signs."""
    signs = [np.ones(spectra.shape[1]), (-1) ** np.arange(spectra.shape[1])]
    mirrors = np.array([np.outer(down, across) for down in signs for across in signs], np.float32)
    both = np.stack([spectra, spectra.swapaxes(1, 2)], 1)
    transformed: Floats = both[:, :, None] * mirrors
    return transformed.reshape(len(spectra), 8, -1)


def _compute_invariants(spectra: Floats) -> Floats:
    """Return coordinates that are invariant under the eight rotations and mirrors."""
    sizes = abs(spectra[:, :_INDEXED_FREQUENCIES, :_INDEXED_FREQUENCIES])
    swapped, upper = (
        sizes.swapaxes(1, 2),
        np.triu(np.ones((_INDEXED_FREQUENCIES, _INDEXED_FREQUENCIES), np.bool_)),
    )
    coordinates = np.where(upper, np.maximum(sizes, swapped), np.minimum(sizes, swapped))
    # Blank images would all fall on one point, which a tree cannot divide.
    coordinates[:, 0, 0] = np.where(coordinates.any((1, 2)), 0, 1 + np.arange(len(coordinates)))
    return coordinates.reshape(len(coordinates), _INDEXED_FREQUENCIES**2)
