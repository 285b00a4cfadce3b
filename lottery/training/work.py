"""Counters of the images and seconds spent in training steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingWork:
    images: int = 0
    seconds: float = 0
    """The time in training steps, excluding pruning, scoring, saving and reporting."""

    def __add__(self, other: TrainingWork) -> TrainingWork:
        return TrainingWork(self.images + other.images, self.seconds + other.seconds)

    def __sub__(self, other: TrainingWork) -> TrainingWork:
        return TrainingWork(self.images - other.images, self.seconds - other.seconds)
