import itertools

import pytest

from search.analysis.effects import fit_effect_model
from search.analysis.importance import compute_importances
from search.spec.objective import Objective
from tests.search.analysis.test_effects import create_chain


def create_grid(rounds):
    """`rewind` adds four points, `retrain_lr` one, and `freeze` none, at any size."""
    combinations = itertools.product(["zero", "trend"], [0, "5%", "end"], [0.01, 0.1])
    return [
        point
        for trial, (freeze, rewind, lr) in enumerate(combinations)
        for point in create_chain(
            trial,
            rounds[freeze],
            0.04 * (rewind == "end") + 0.01 * (lr == 0.1),
            freeze=freeze,
            rewind=rewind,
            retrain_lr=lr,
        )
    ]


def test_settings_are_ranked_at_equal_size_with_their_trial_counts():
    points = create_grid({"zero": 9, "trend": 3})
    importances = compute_importances(points, Objective(), ["keep_ratio", "freeze"])
    assert list(importances) == ["rewind", "retrain_lr", "freeze", "keep_ratio"]
    fractions = [entry.importance for entry in importances.values()]
    assert fractions == pytest.approx([0.93, 0.07, 0, 0], abs=0.05)
    assert sum(fractions) == pytest.approx(1)
    assert [effect.trials for effect in importances["rewind"].effects] == [4, 4, 4]
    assert compute_importances(points, Objective(), ["keep_ratio", "freeze"]) == importances


@pytest.mark.parametrize("rounds", [1, 4])
@pytest.mark.parametrize("settings", [{"allocation": "global"}, {"freeze": "trend"}])
def test_one_collapsed_trial_of_one_round_ranks_no_setting_first(rounds, settings):
    points = create_grid({"zero": rounds, "trend": rounds})
    points += create_chain(99, 1, -0.7, **settings)
    assert next(iter(compute_importances(points, Objective()))) == "rewind"
    assert next(iter(fit_effect_model(points, Objective()).effects)) == "rewind"


def test_nothing_is_important_without_a_difference_between_trials():
    equal_chains = create_chain(0, 3, 0, freeze="zero") + create_chain(1, 3, 0, freeze="trend")
    for points in ([], create_chain(0, 3, 0), equal_chains):
        assert compute_importances(points, Objective(), ["freeze"])["freeze"].importance == 0
