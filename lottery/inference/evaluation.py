"""A classifier's accuracy on labelled images that it was not trained on."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lottery.data.record_cache import ProgressCallback
from lottery.data.ticket_data.held_out import read_held_out_data
from lottery.inference.classifier import Classifier
from lottery.metrics.probabilities import compute_top_probabilities, rank_errors
from lottery.metrics.scores import Score


@dataclass(frozen=True)
class Misclassification:
    file: str
    label: str
    predicted_label: str
    probability: float
    """The probability of `predicted_label`."""
    pixels: NDArray[np.uint8] = field(repr=False, compare=False)
    """The image as the classifier received it."""


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    classes: list[str]
    score: Score
    selection_note: str
    """A sentence that states which images were scored."""
    problems: list[str]
    trained_count: int
    """The number of images that are not scored because they, or their groups, trained it."""
    unknown_counts: dict[str, int]
    """The number of images in each class that the classifier lacks. They are not scored."""
    errors: list[Misclassification]
    """The misclassified images, the most confident first."""
    mean_probability: float
    """The mean probability of the predicted labels, which equals the accuracy if calibrated."""
    accepted_fraction: float | None
    """The fraction of images that are in distribution, or None without such a test."""
    input_paths: list[Path] = field(repr=False)
    """The image files that were read."""

    @cached_property
    def confusion(self) -> NDArray[np.int64]:
        """The confusion matrix, with true classes as rows and predicted classes as columns."""
        return Score.build_confusion_matrix(self.score.confusion, len(self.classes))

    @property
    def by_class(self) -> dict[str, dict[str, Any]]:
        """The scores of each class with images. `precision` is None if it is never predicted."""
        counts = (self.confusion.diagonal(), self.confusion.sum(1), self.confusion.sum(0))
        intervals = iter(self.score.class_intervals)
        return {
            name: {
                "images": image_count,
                "accuracy": correct_count / image_count,
                "interval": next(intervals),
                "precision": correct_count / predicted_count if predicted_count else None,
            }
            for name, (correct_count, image_count, predicted_count) in zip(
                self.classes, np.transpose(counts).tolist(), strict=True
            )
            if image_count
        }


def evaluate(
    classifier: Classifier, data: str | Path, on_progress: ProgressCallback | None = None
) -> Evaluation:
    """Score `classifier` on the images of `data` that it has not been trained on."""
    held_out = read_held_out_data(data, classifier.card, on_progress)
    split, classes = held_out.split, classifier.card.classes
    logits, is_accepted = classifier.classify_images(split.images)
    predicted, probabilities = logits.argmax(1), compute_top_probabilities(logits)
    errors = [
        Misclassification(
            held_out.locate_image(split.names[index]),
            classes[split.labels[index]],
            classes[predicted[index]],
            float(probabilities[index]),
            split.images[index],
        )
        for index in rank_errors(logits, split.labels)
    ]
    return Evaluation(
        classes=classes,
        score=Score.from_predictions(predicted, split.labels),
        selection_note=held_out.selection_note,
        problems=held_out.problems,
        trained_count=held_out.trained_count,
        unknown_counts=held_out.unknown_counts,
        errors=errors,
        mean_probability=float(probabilities.mean()),
        accepted_fraction=None if is_accepted is None else float(is_accepted.mean()),
        input_paths=[e.source for e in held_out.listing.entries if isinstance(e.source, Path)],
    )
