"""Prediction of labels for image files."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lottery.data.entry import DECODE_ERROR
from lottery.data.sources.directory_tree import scan_directory, validate_link
from lottery.data.sources.registry import DATA_SOURCES
from lottery.data.sources.remote import fetch_data
from lottery.data.ticket_data.preprocessing import Preprocessor
from lottery.errors import InputError
from lottery.inference.classifier import Classifier
from lottery.job_limits import count_granted_cores
from lottery.metrics.probabilities import compute_top_probabilities
from lottery.storage.remote import is_uri, restore_uris


@dataclass(frozen=True)
class Prediction:
    file: str
    label: str
    probability: float
    in_distribution: bool | None
    """False if the image is unlike every class, or None if the classifier has no such test."""


def predict(
    classifier: Classifier,
    images: Iterable[str | Path],
    on_unreadable: Callable[[Path], None] | None = None,
) -> Iterator[Prediction]:
    """Yield a prediction for each image in `images`, which are files, directories and archives.

    An unreadable file inside a directory is passed to `on_unreadable`, if that is given. Any other
    unreadable file raises InputError.
    """
    paths = [fetch_data(str(path)) if is_uri(path) else Path(path) for path in images]
    named_files = [pair for path in paths for pair in _list_image_files(path).items()]
    files, names, explicit_paths = [file for file, _ in named_files], dict(named_files), set(paths)
    preprocessor = Preprocessor.from_card(classifier.card)

    def decode_image(file: Path) -> NDArray[np.uint8] | str:
        """Return the pixels, or the remedy if the file is unreadable."""
        try:
            return preprocessor.read_pixels(file)
        except InputError as error:
            return str(error)
        except DECODE_ERROR:
            return "Save it as JPEG or PNG."

    with ThreadPoolExecutor(count_granted_cores()) as pool:
        for start in range(0, len(files), classifier.batch_size):
            batch_files, decoded = files[start : start + classifier.batch_size], []
            for file, pixels in zip(batch_files, pool.map(decode_image, batch_files), strict=True):
                if not isinstance(pixels, str):
                    decoded.append((file, pixels))
                elif on_unreadable and file not in explicit_paths:
                    on_unreadable(names[file])
                else:
                    raise InputError(f"{names[file]} cannot be read as an image. {pixels}")
            if not decoded:
                continue
            logits, is_accepted = classifier.classify_images(np.stack([p for _, p in decoded]))
            probabilities = compute_top_probabilities(logits).tolist()
            for index, (file, _) in enumerate(decoded):
                yield Prediction(
                    restore_uris(str(names[file])),
                    classifier.card.classes[logits[index].argmax()],
                    probabilities[index],
                    None if is_accepted is None else bool(is_accepted[index]),
                )


def _list_image_files(path: Path) -> dict[Path, Path]:
    """Map each image file to the name that is reported, which differs for an archive's members."""
    validate_link(path)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give images, or directories of images.")
    root = path
    if DATA_SOURCES["archive"].accepts(str(path)):
        from lottery.data.sources.archive import unpack_archive

        root = unpack_archive(path)
    if not (files := list(scan_directory(root).iter_images()) if root.is_dir() else [path]):
        raise InputError(f"{path} has no images.")
    return {file: path / file.relative_to(root) for file in files}
