"""Estimating how much each value of each setting adds to the validation score, at equal size."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from search.analysis.points import Point, find_varied_settings
from search.formatting import format_value
from search.spec.objective import Objective

_KNOT_COUNT = 6
"""The number of knots in the piecewise linear curve of score over log size."""
_MAX_DISTINCT_VALUES, _BIN_COUNT = 6, 4
"""A numeric setting with more distinct values than the maximum is grouped into bins."""
_RIDGE_PENALTY = 0.3
_MIN_POINTS_TO_WINSORIZE = 5

type ValueMasks = dict[str, dict[str, NDArray[np.bool_]]]
"""A mask over the points for each value, or bin of values, of each varied setting."""


@dataclass(frozen=True)
class Effect:
    """The estimated effect of one value, or one bin of values, of a setting."""

    value: str
    gain: float
    """The score difference from the mean over the setting's values."""
    trials: int
    """The number of trials that used the value."""


@dataclass(frozen=True)
class EffectModel:
    """One ridge regression of the score on a curve over size and a constant for each value.

    A setting gets no credit for the sizes at which it was tried, and little for the settings that
    it was tried with. The arrays have an entry for each point that was used.
    """

    effects: dict[str, list[Effect]]
    """The effects of each varied setting, ordered by decreasing range of gains."""
    masks: ValueMasks
    trials: NDArray[np.int64]
    residuals: NDArray[np.float64]
    """The score minus the curve over size."""


def fit_effect_model(points: Iterable[Point], objective: Objective) -> EffectModel:
    pruned = _select_regression_points(points)
    masks, trials = _compute_setting_masks(pruned), np.array([p.trial for p in pruned], np.int64)
    if not masks:
        return EffectModel({}, masks, trials, np.zeros(len(pruned)))
    log_sizes = np.log([max(1, objective.get_size(point)) for point in pruned])
    knots = np.linspace(log_sizes.min(), log_sizes.max() + 1e-9, _KNOT_COUNT)
    size_basis = np.array([np.interp(log_sizes, knots, unit) for unit in np.eye(_KNOT_COUNT)])
    value_masks = [mask for by_value in masks.values() for mask in by_value.values()]
    design = np.array([*value_masks, *size_basis], float)
    scores = np.array([objective.get_score(point) for point in pruned])
    point_counts = np.bincount(trials)[trials]
    if len(scores) >= _MIN_POINTS_TO_WINSORIZE:
        # No second point confirms an extreme score of a trial that has only one.
        clipped = scores.clip(*np.sort(scores)[[1, -2]])
        scores = np.where(point_counts == 1, clipped, scores)
    scores -= scores.mean()
    weighted = design / point_counts  # The points of a trial are not independent.
    ridge = np.diag([_RIDGE_PENALTY] * len(value_masks) + [1e-6] * _KNOT_COUNT)
    coefficients = np.linalg.solve(weighted @ design.T + ridge, weighted @ scores)
    gains = iter(coefficients.tolist())
    effects = {
        name: [Effect(value, next(gains), len(set(trials[m]))) for value, m in by_value.items()]
        for name, by_value in masks.items()
    }
    effects = dict(sorted(effects.items(), key=lambda item: -np.ptp([e.gain for e in item[1]])))
    return EffectModel(effects, masks, trials, scores - coefficients[-_KNOT_COUNT:] @ size_basis)


def _select_regression_points(points: Iterable[Point]) -> list[Point]:
    """Return the pruned points, without those that could decide a setting's rank on their own.

    A trial with one point is omitted if most trials have more, or if one of its values is unique.
    """
    pruned = [point for point in points if point.round and not point.control]
    point_counts = Counter(point.trial for point in pruned)
    if 2 * sum(count > 1 for count in point_counts.values()) >= len(point_counts):
        return [point for point in pruned if point_counts[point.trial] > 1]
    while True:
        masks = _compute_setting_masks(pruned).values()
        isolated = {m.argmax() for by_value in masks for m in by_value.values() if m.sum() == 1}
        if not isolated:
            return pruned
        pruned = [point for index, point in enumerate(pruned) if index not in isolated]


def _compute_setting_masks(points: Sequence[Point]) -> ValueMasks:
    chain_params = [point.chain_params for point in points]
    return {
        name: _compute_value_masks([params.get(name, "-") for params in chain_params])
        for name in find_varied_settings(points)
    }


def _compute_value_masks(values: list[Any]) -> dict[str, NDArray[np.bool_]]:
    """Return a mask over `values` for the label of each distinct value, or of each bin."""
    distinct = sorted(set(values), key=lambda value: (isinstance(value, str), value))
    if len(distinct) <= _MAX_DISTINCT_VALUES or isinstance(distinct[-1], str):
        return {str(level): np.array([value == level for value in values]) for level in distinct}
    return {
        " to ".join(map(format_value, sorted({levels[0], levels[-1]}))): np.isin(values, levels)
        for levels in np.array_split(distinct, _BIN_COUNT)
    }
