"""The measured duration of each part of a stage on one machine."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class StepTimings:
    """Durations in seconds for the dense network. Runs store these field names."""

    train: float
    """The seconds per image in a training step."""
    score: float
    """The seconds per image in scoring."""
    stage: float
    """The seconds to prune, pack and hash the largest stage."""
    sparse: tuple[tuple[float, float], ...] = ()
    """Pairs of a keep ratio, ascending, and the step time relative to the dense network's."""

    def get_relative_time(self, keep_ratio: float) -> float:
        keep_ratios, relative_times = zip(*self.sparse, (1, 1), strict=True)
        return float(np.interp(np.log(keep_ratio), np.log(keep_ratios), relative_times))
