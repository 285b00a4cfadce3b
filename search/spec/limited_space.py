"""The defaults of a search that depend on its limits and its objective."""

import math
from collections.abc import Sequence

from lottery.metrics import Limits
from search.spec.schema import Spec

_IMAGE_SIDES = (32, 48, 64, 96, 128, 160, 224)
_MAX_SIDE_COUNT = 3
_MAX_IMAGE_RAM_FRACTION = 0.45
"""The feature maps need the rest of the RAM."""
_MIN_MACS_PER_PIXEL = 300
"""With fewer multiply-adds for each pixel, a smaller image with a larger network is better."""
_SHALLOW_DEPTH_RATIO = 0.25


def fit_sides_to_limits(sides: Sequence[int], limits: Limits) -> list[int]:
    """Return the ascending `sides`, or smaller ones if the largest does not suit `limits`."""
    max_pixels = min(
        _MAX_IMAGE_RAM_FRACTION * (limits.ram or math.inf) / 3,
        (limits.macs or math.inf) / _MIN_MACS_PER_PIXEL,
    )
    if sides[-1] ** 2 <= max_pixels:
        return list(sides)
    suitable = [side for side in _IMAGE_SIDES if side**2 <= max_pixels]
    side_count = _MAX_SIDE_COUNT if len(sides) > 1 else 1
    return suitable[-side_count:] or [min(sides[0], _IMAGE_SIDES[0])]


def fit_depths_to_limits(depth_ratios: Sequence[float], limits: Limits) -> list[float]:
    """Return the descending `depth_ratios`, with a shallower one under any limit."""
    return [*depth_ratios, _SHALLOW_DEPTH_RATIO] if limits else list(depth_ratios)


def benefits_from_channels(spec: Spec) -> bool:
    """Return whether the objective or a limit is a cost that removing channels reduces most."""
    return not {"macs", "ram_bytes"}.isdisjoint({spec.objective.size, *spec.limits.by_cost})
