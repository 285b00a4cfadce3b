"""The importance of each setting for the validation score at equal size, by Optuna's fANOVA."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, FloatDistribution

from search.analysis.effects import Effect, EffectModel, fit_effect_model
from search.analysis.points import Point
from search.spec.objective import Objective

_MAX_TREE_DEPTH = 8
"""fANOVA's time grows with the number of leaves, which this bounds in a long search."""
_SCORE_DECIMALS = 9


@dataclass(frozen=True)
class Importance:
    """How much one setting mattered, and the evidence for it."""

    importance: float
    """The setting's fraction of the variance that single settings explain, from 0 to 1."""
    effects: list[Effect]
    """Each value with its gain and its trial count. It is empty unless two were compared."""


def compute_importances(
    points: Iterable[Point], objective: Objective, sampled_names: Iterable[str] = ()
) -> dict[str, Importance]:
    """Return the settings that `points` compare and `sampled_names`, the most important first."""
    model = fit_effect_model(points, objective)
    fractions = _evaluate_fanova(model) if model.effects else {}
    return {
        name: Importance(fractions.get(name, 0.0), model.effects.get(name, []))
        for name in (*fractions, *model.effects, *sampled_names)
    }


def _evaluate_fanova(model: EffectModel) -> dict[str, float]:
    """Evaluate a study that has one observation for each trial: the mean of its residuals."""
    _, first_indices, inverse = np.unique(model.trials, return_index=True, return_inverse=True)
    targets = (np.bincount(inverse, model.residuals) / np.bincount(inverse)).round(_SCORE_DECIMALS)
    if not np.ptp(targets):
        return {}
    # A value is encoded as the rank of its gain. With categorical distributions, fANOVA would take
    # time that is exponential in the number of values.
    ranks = {}
    for name, effects in model.effects.items():
        masks = [model.masks[name][e.value] for e in sorted(effects, key=lambda e: e.gain)]
        ranks[name] = np.argmax(masks, axis=0).tolist()
    distributions: dict[str, BaseDistribution] = {
        name: FloatDistribution(-0.5, len(effects) - 0.5) for name, effects in model.effects.items()
    }
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study()
    for index, target in zip(first_indices, targets, strict=True):
        params = {name: ranks[name][index] for name in distributions}
        study.add_trial(
            optuna.create_trial(params=params, distributions=distributions, value=target)
        )
    evaluator = optuna.importance.FanovaImportanceEvaluator(max_depth=_MAX_TREE_DEPTH, seed=0)
    fractions = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(fraction) for name, fraction in fractions.items()}
