import itertools
import math

import numpy as np
import pytest

from search.analysis.effects import fit_effect_model
from search.spec.objective import Objective
from tests.support.samples import create_point


def create_chain(trial, rounds, gain, **settings):
    """Scores fall by five points a round, whatever the settings are."""
    params = create_point().params | settings
    return [
        create_point(
            f"{trial}/{r}",
            0.9 - 0.05 * r + gain,
            2 ** (20 - r),
            trial=trial,
            round=r,
            params=params,
        )
        for r in range(1, rounds + 1)
    ]


def test_a_setting_gets_credit_for_its_gain_and_none_for_the_sizes_that_it_reached():
    points = []
    combinations = itertools.product(["zero", "trend"], [0, "5%", "end"], [0.01, 0.1])
    for trial, (freeze, rewind, lr) in enumerate(combinations):
        rounds, gain = 9 if freeze == "zero" else 3, 0.04 * (rewind == "end") + 0.01 * (lr == 0.1)
        points += create_chain(trial, rounds, gain, freeze=freeze, rewind=rewind, retrain_lr=lr)
    effects = fit_effect_model(points, Objective()).effects
    assert list(effects) == ["rewind", "retrain_lr", "freeze"]
    assert [(e.value, e.trials) for e in effects["rewind"]] == [("0", 4), ("5%", 4), ("end", 4)]
    spreads = [np.ptp([effect.gain for effect in values]) for values in effects.values()]
    assert spreads == pytest.approx([0.04, 0.01, 0], abs=0.004)


def test_a_numeric_range_is_binned_and_a_single_chain_has_no_effects():
    rates = [0.01 * (1 + n) for n in range(8)]
    points = [
        p for n, lr in enumerate(rates) for p in create_chain(n, 2, math.sqrt(lr), retrain_lr=lr)
    ]
    (bins,) = fit_effect_model(points, Objective()).effects.values()
    assert [effect.value for effect in bins][::3] == ["0.01 to 0.02", "0.07 to 0.08"]
    assert [effect.gain for effect in bins] == sorted(effect.gain for effect in bins)
    assert (
        fit_effect_model(points[:2], Objective()).effects
        == fit_effect_model([create_point(round=0)], Objective()).effects
        == {}
    )
