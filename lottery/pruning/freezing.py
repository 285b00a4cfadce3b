"""Step 4: the value at which a weight is frozen when it is pruned, from θi and θn."""

from collections.abc import Callable

import numpy as np

from lottery.pruning.ranking import Values

FreezingPolicy = Callable[[Values, Values], Values]


def freeze_by_trend(initial: Values, final: Values) -> Values:
    """Return 0 where training reduced the magnitude, and the initial value elsewhere."""
    return np.where(abs(initial) > abs(final), np.float32(0), initial)


def freeze_at_zero(initial: Values, final: Values) -> Values:
    return np.zeros_like(initial)


def freeze_at_initial(initial: Values, final: Values) -> Values:
    return initial


FREEZING_POLICIES: dict[str, FreezingPolicy] = {
    "trend": freeze_by_trend,
    "zero": freeze_at_zero,
    "initial": freeze_at_initial,
}
"""The keys are the values of `Settings.freeze`, which specs and tickets store."""
