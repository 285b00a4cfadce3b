"""Step 2: the score of a weight, from its value before training (θi) and after it (θn)."""

import inspect
from collections.abc import Callable

import numpy as np

from lottery.pruning.ranking import Values

Criterion = Callable[..., Values]
"""A function of θi and θn. With a parameter `gradient`, it also gets the loss's gradient at θn."""

GRADIENT_PARAMETER = "gradient"


def takes_gradient(criterion: Criterion) -> bool:
    try:
        return GRADIENT_PARAMETER in inspect.signature(criterion).parameters
    except ValueError:  # A compiled function may have no signature.
        return False


def score_same_sign(initial: Values, final: Values) -> Values:
    return np.maximum(np.sign(initial) * final, 0)


def score_magnitude(initial: Values, final: Values) -> Values:
    return abs(final)


def score_magnitude_increase(initial: Values, final: Values) -> Values:
    return abs(final) - abs(initial)


def score_movement(initial: Values, final: Values) -> Values:
    return abs(final - initial)


def score_taylor(initial: Values, final: Values, gradient: Values) -> Values:
    """Return the first-order estimate of the change in the loss if the weight became 0."""
    return abs(final * gradient)


CRITERIA: dict[str, Criterion] = {
    "same_sign": score_same_sign,
    "magnitude": score_magnitude,
    "magnitude_increase": score_magnitude_increase,
    "movement": score_movement,
    "taylor": score_taylor,
}
"""The keys are the values of `Settings.criterion`, which specs and tickets store."""
