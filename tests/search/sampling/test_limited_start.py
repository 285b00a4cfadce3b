"""The sampler under limits, on simulated chains."""

from unittest.mock import patch

import optuna

from search.spec.schema import Spec
from tests.search.sampling.test_sampler import BACKBONE_SPACE, SimulatedSearch


def simulate_search(trial_count, **limits):
    space = BACKBONE_SPACE | {"freeze": "zero"}
    spec = Spec(target={"data": "digits"}, space=space, limits=limits)
    return SimulatedSearch(spec).run_trials(trial_count)


def test_the_first_chains_end_at_the_limit_and_the_best_gets_the_most_epochs():
    search = simulate_search(10, nonzero=30_000)

    assert [p["recovery"] for p in search.trial_params] == ["reconstruct", "both", "both", "both"]
    assert [p["train.epochs"] for p in search.trial_params] == [1.5, 1.5, 1.5, 14]
    within_limit = [p for p in search.points.values() if p.round and p.nonzero <= 30_000]
    assert within_limit == search.last_rounds
    best = max(within_limit[1:3], key=lambda point: point.val_balanced_accuracy)
    assert within_limit[3].chain_params == best.chain_params | {"train.epochs": 14}


def test_a_tighter_limit_starts_from_a_smaller_backbone():
    depths = [
        simulate_search(8, nonzero=n).trial_params[1]["depth_ratio"] for n in (10_000, 1_000_000)
    ]
    assert depths[0] < depths[1]


def test_a_limit_that_every_network_meets_changes_no_trial():
    assert simulate_search(12, nonzero=10**8).trial_params == simulate_search(12).trial_params


def test_tpe_is_told_which_points_exceed_the_limit():
    with patch("optuna.create_trial", wraps=optuna.create_trial) as create_trial:
        simulate_search(24, nonzero=30_000)

    constraints = [call.kwargs["constraints"]["nonzero"] for call in create_trial.call_args_list]
    assert min(constraints) <= 0 < max(constraints)
