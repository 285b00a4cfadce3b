import math
import random
from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile

import pytest

from lottery import Settings
from search.analysis.points import TrialRecord, get_chain_params
from search.sampling import sampler as sampler_module
from search.sampling.sampler import ChainSampler
from search.spec.backbone_space import DEFAULT_DEPTH_RATIOS
from search.spec.params import SCREENING_KEY, Backbone, get_backbone, get_settings
from search.spec.schema import ADAMW_RATES, Budget, Spec
from search.spec.space import Space
from tests.support.samples import create_point

FIXED = {"prune_rate": 0.6, "rewind": "end", "freeze": "zero", "retrain_lr": 0.1}
PRUNABLE_COUNTS = {None: 1_000_000, "large": 4_000_000, "small": 1_500_000, "weak": 2_000_000}
BACKBONE_SPACE = {
    "network": ["large", "small", "weak"],
    "image_size": [160, 96],
    "depth_ratio": DEFAULT_DEPTH_RATIOS[::-1],
    "recovery": ["both", "retrain", "reconstruct"],
    "retrain_lr": ADAMW_RATES,
    "train": {"epochs": [1.5, 4.5, 14.0]},
}


def create_spec(sampler="tpe", seed=0, search=None, **space):
    search = {"sampler": sampler} | (search or {})
    return Spec(seed=seed, target={"data": "digits"}, space=space, search=search)


def compute_typical_score(params):
    """Model real chains: rewinding costs more at higher sparsity, and one network is inferior."""
    dense = 0.8 + 0.1 * params.get("depth_ratio", 1) - 0.3 * (params.get("network") == "weak")
    slope = 0.1 * params["prune_rate"] + 0.25 * (params["rewind"] != "end")
    return dense + slope * math.log(params["keep_ratio"], 1000)


@dataclass
class SimulatedSearch:
    """A search whose workers take turns, and whose scores are a function of the parameters."""

    spec: Spec
    compute_score: object = compute_typical_score
    """It returns None for a round that diverges."""
    unprunable_count: int = 2000
    start_keep_ratio: float = 1
    test_score: float = 0.5
    trials: list = field(default_factory=list)
    points: dict = field(default_factory=dict)

    def run_trials(self, trial_count=math.inf, worker_count=1):
        """Continue the search with a new sampler, as resuming does."""
        sampler, workers = self.create_sampler(), deque()
        while True:
            while len(workers) < worker_count and len(self.trials) < trial_count:
                if (params := sampler.ask(self.trials)) is None:
                    break
                self.trials.append(TrialRecord(number=len(self.trials), params=params))
                workers.append(self._iter_steps(sampler, self.trials[-1]))
            if not workers:
                return self
            if next(worker := workers.popleft(), False):
                workers.append(worker)

    def create_sampler(self):
        space = Space(self.spec.space)
        screening_macs = {
            Backbone(network, side): PRUNABLE_COUNTS[network] * (side or 1)
            for network in filter(None, space.list_values("network"))
            for side in space.list_values("image_size")
        }
        sampler = ChainSampler(
            self.spec, 10, start_keep_ratio=self.start_keep_ratio, screening_macs=screening_macs
        )
        for point in self.points.values():
            sampler.tell(point)
        return sampler

    @property
    def trial_params(self):
        return [trial.params for trial in self.trials if not trial.is_screening]

    @property
    def last_rounds(self):
        return list({point.trial: point for point in self.points.values() if point.round}.values())

    def _iter_steps(self, sampler, trial):
        outcome = {}
        for point in self._iter_points(trial):
            yield True
            if point is None:
                outcome = {"error": "diverged"}
                break
            if point.ticket not in self.points:
                self.points[point.ticket] = point
                sampler.tell(point)
                if sampler.should_pause(point, self.trials):
                    outcome = {"paused": True}
                    break
        self.trials[trial.number] = trial.model_copy(update=outcome | {"ended": True})

    def _iter_points(self, trial):
        if trial.is_screening:
            for depth_ratio in Space(self.spec.space).list_values("depth_ratio"):
                yield self._create_point(trial, 0, keep_ratio=1, depth_ratio=depth_ratio)
            return
        counts = get_settings(trial.params).compute_kept_counts(10**6, 10**6, 1)
        for index, kept_count in enumerate([10**6, *counts]):
            for replicate in range(self.spec.search.replicates):
                yield self._create_point(trial, index, replicate, keep_ratio=kept_count / 10**6)

    def _create_point(self, trial, index, replicate=0, **updates):
        params = {k: v for k, v in (trial.params | updates).items() if k != SCREENING_KEY}
        if (score := self.compute_score(params)) is None:
            return None
        ticket = repr([replicate, sorted(params.items()) if index else get_backbone(params)])
        prunable_count = PRUNABLE_COUNTS[params.get("network")] * params.get("depth_ratio", 1) ** 4
        frozen_fraction = (1 - params["keep_ratio"]) / 3 * (params["freeze"] == "trend")
        nonzero_count = prunable_count * (params["keep_ratio"] + frozen_fraction)
        return create_point(
            ticket,
            score + random.Random(ticket).gauss(0, 0.005),
            round(nonzero_count) + self.unprunable_count,
            parameters=round(prunable_count),
            val_balanced_accuracy_error=0.01,
            trial=trial.number,
            round=index,
            replicate=replicate,
            params=params,
            is_screening=trial.is_screening,
            **dict.fromkeys(("test_accuracy", "test_balanced_accuracy"), self.test_score),
        )


def test_trial_0_of_one_network_has_the_best_known_settings_and_the_lowest_ratio():
    search = SimulatedSearch(create_spec()).run_trials(1)
    assert list(map(get_settings, search.trial_params)) == [Settings()]
    assert search.last_rounds[0].keep_ratio == 0.001


def test_trial_0_uses_the_nearest_settings_in_the_space():
    spec = create_spec(
        prune_rate={"low": 0.1, "high": 0.35, "step": 0.1},
        keep_ratio=[0.3, 0.02],
        rewind={"low": 0, "high": 40},
        freeze="trend",
        retrain_lr=[0.001, 0.05],
    )
    assert get_settings(ChainSampler(spec, 10).ask([])) == Settings(
        prune_rate=0.3, keep_ratio=0.02, rewind=40, freeze="trend", retrain_lr=0.05
    )


def test_without_a_warm_start_trial_0_depends_on_the_seed():
    specs = [create_spec(seed=seed, search={"warm_start": False}) for seed in range(12)]
    first_trials = [ChainSampler(spec, 10).ask([]) for spec in specs]
    for name in ("rewind", "freeze", "retrain_lr"):
        assert len({params[name] for params in first_trials}) > 1


@pytest.mark.parametrize("warm_start", [True, False])
def test_screening_comes_first_and_covers_each_network_and_size_once(warm_start):
    spec = create_spec(search={"warm_start": warm_start}, **BACKBONE_SPACE)
    search = SimulatedSearch(spec).run_trials(20)
    screened = [get_backbone(t.params)[:2] for t in search.trials if t.is_screening]
    assert search.trials[0].is_screening
    assert sorted(screened) == [(n, side) for n in ("large", "small", "weak") for side in (96, 160)]
    assert all(params["network"] != "weak" for params in search.trial_params)


@pytest.mark.parametrize(("lead", "expected_count"), [(0.001, 0), (0.05, 1)])
def test_a_backbone_that_ties_with_a_smaller_one_waits_for_its_long_chain(lead, expected_count):
    scores = {1_000_000: 0.95, 300_000: 0.8 + lead, 100_000: 0.8}
    screened = [
        create_point(
            size,
            score,
            parameters=size,
            val_balanced_accuracy_error=0.01,
            params={"network": "large", "image_size": 160, "depth_ratio": depth_ratio},
        )
        for (size, score), depth_ratio in zip(scores.items(), (0.75, 0.6, 0.4), strict=True)
    ]
    warm_start = SimulatedSearch(create_spec(**BACKBONE_SPACE)).create_sampler()._warm_start
    trials = takewhile(lambda p: p["train.epochs"] == 1.5, warm_start.iter_trials(screened))
    assert [params["depth_ratio"] for params in trials].count(0.6) == expected_count


@pytest.mark.parametrize(
    ("lead", "expected"), [(0.02, [(0.4, "both")]), (0.04, [(0.75, "reconstruct"), (0.75, "both")])]
)
def test_the_first_chain_has_the_cheapest_backbone_that_is_near_the_best(lead, expected):
    screened = [
        create_point(
            size,
            score,
            macs=size,
            parameters=size,
            val_balanced_accuracy_error=0.01,
            params={"network": "large", "image_size": 160, "depth_ratio": depth_ratio},
        )
        for size, score, depth_ratio in [(900_000, 0.8 + lead, 0.75), (80_000, 0.8, 0.4)]
    ]
    warm_start = SimulatedSearch(create_spec(**BACKBONE_SPACE)).create_sampler()._warm_start
    chains = list(warm_start.iter_trials(screened))[1 : 1 + len(expected)]
    assert [(params["depth_ratio"], params["recovery"]) for params in chains] == expected


def test_the_first_chain_has_the_lowest_ratio_if_no_backbone_is_small():
    spec = create_spec(**BACKBONE_SPACE | {"network": ["large"], "depth_ratio": [1.0]})
    first_chain = next(
        p for p in SimulatedSearch(spec).run_trials(5).trial_params if p["recovery"] == "both"
    )
    assert (first_chain["keep_ratio"], first_chain["train.epochs"]) == (0.001, 1.5)


def test_eight_workers_go_on_to_vary_the_pruning_settings_on_the_best_networks():
    search = SimulatedSearch(create_spec(**BACKBONE_SPACE)).run_trials(50, worker_count=8)
    after_screening = [point for point in search.last_rounds if point.trial >= 20]
    assert {point.params["network"] for point in after_screening} <= {"large", "small"}
    for name in ("prune_rate", "rewind", "freeze", "keep_ratio"):
        pairs = {(get_backbone(point.params), point.params[name]) for point in after_screening}
        assert len(pairs) >= 2 + len({backbone for backbone, _ in pairs}), name


@pytest.mark.parametrize("sampler", ["tpe", "random"])
@pytest.mark.parametrize("space", [{}, BACKBONE_SPACE], ids=["one network", "backbones"])
def test_trials_are_in_the_space_and_never_repeat(sampler, space):
    search = SimulatedSearch(create_spec(sampler, **space)).run_trials(25, worker_count=3)
    assert len({trial.key for trial in search.trials}) == 25
    assert all(map(Space(search.spec.space).contains_params, search.trial_params))


@pytest.mark.parametrize(("controls", "trial_count"), [([], 1), (["reinit"], 3 * 4 * 2)])
def test_reconstruction_is_not_repeated_for_training_parameters_that_it_ignores(
    controls, trial_count
):
    space = {"network": "small", "depth_ratio": 1.0, "recovery": "reconstruct", "keep_ratio": 0.5}
    space |= {"prune_rate": 0.5, "freeze": "zero", "train": {"epochs": [1, 2]}}
    search = SimulatedSearch(create_spec("random", search={"controls": controls}, **space))
    assert len(search.run_trials().trial_params) == trial_count


def test_tpe_favours_settings_that_scored_well():
    def count_best_rate_trials(sampler):
        spec = create_spec(sampler, search={"warm_start": False}, keep_ratio=[0.1, 0.2])
        search = SimulatedSearch(spec, lambda params: 0.9 if params["retrain_lr"] == 0.03 else 0.5)
        return sum(params["retrain_lr"] == 0.03 for params in search.run_trials(40).trial_params)

    assert count_best_rate_trials("tpe") > 1.5 * count_best_rate_trials("random")


def test_tpe_avoids_settings_that_diverged():
    def compute_score(params):
        return None if params["retrain_lr"] > 1 else compute_typical_score(params)

    spec = create_spec(retrain_lr=[0.1, 1000], prune_rate={"low": 0.5, "high": 0.9})
    later_trials = SimulatedSearch(spec, compute_score).run_trials(40).trials[10:]
    assert sum(bool(trial.error) for trial in later_trials) < len(later_trials) / 3


def test_the_observations_of_tpe_are_bounded_and_include_the_front(monkeypatch):
    sampler, observed = ChainSampler(create_spec(search={"warm_start": False}), 10), []
    for index in range(3 * sampler_module.MAX_OBSERVATIONS):
        sampler.tell(create_point(index, 0.5 if index else 0.9, trial=index))

    def record_observations(sampler, space, backbones, observations):
        observed.extend(observation.score for observation in observations)
        return iter(())

    monkeypatch.setattr(sampler_module, "iter_samples", record_observations)
    sampler.ask([])
    assert observed == [0.9, *[0.5] * sampler_module.MAX_OBSERVATIONS]


@pytest.mark.parametrize(
    "spec",
    [create_spec(), create_spec(**BACKBONE_SPACE), create_spec(search={"replicates": 3})],
    ids=["one network", "backbones", "replicates"],
)
def test_a_resumed_search_equals_an_uninterrupted_one(spec):
    resumed = SimulatedSearch(spec)
    for trial_count in range(1, 23):
        resumed.run_trials(trial_count)
    assert resumed == SimulatedSearch(spec).run_trials(22)


def test_a_query_for_pausing_changes_no_later_sample():
    search = SimulatedSearch(create_spec()).run_trials(2)
    sampler, dense = search.create_sampler(), next(iter(search.points.values()))
    trials = [search.trials[0]] * 40
    expected = sampler.ask(trials)
    for number in range(40):
        sampler.should_pause(dense.model_copy(update={"trial": number}), trials)
    assert sampler.ask(trials) == expected


def test_test_scores_influence_no_decision():
    low, high = (
        SimulatedSearch(create_spec(**BACKBONE_SPACE), test_score=score).run_trials(25).trials
        for score in (0.0, 1.0)
    )
    assert low == high


def test_a_chain_ends_when_its_score_collapses_while_its_size_barely_falls():
    scores = {1: 0.96, 0.5: 0.96, 0.25: 0.77}
    search = SimulatedSearch(
        create_spec(), lambda params: scores.get(params["keep_ratio"], 0.18), 500_000
    ).run_trials(1)
    assert search.trials[0].paused
    assert search.last_rounds[0].keep_ratio >= 0.125


def test_a_chain_is_paused_only_within_the_range_of_ratios():
    spec = create_spec(freeze="trend", keep_ratio={"low": 0.001, "high": 0.1, "log": True})
    last_rounds = SimulatedSearch(spec).run_trials(5).last_rounds
    assert len(last_rounds) == 5
    assert all(0.02 < point.keep_ratio <= 0.1 for point in last_rounds)


def test_a_trial_is_paused_only_after_all_replicates_of_a_round():
    spec = create_spec(search={"replicates": 3}, freeze="trend")
    search = SimulatedSearch(spec).run_trials(1)
    assert (search.trials[0].paused, search.last_rounds[0].replicate) == (True, 2)


@pytest.mark.parametrize(
    ("sampler", "keep_ratio"),
    [
        ("tpe", 0.001),
        ("tpe", [0.01, 0.001]),
        ("random", {"low": 0.001, "high": 0.5, "log": True}),
        ("grid", {"low": 0.001, "high": 0.201, "step": 0.2}),
    ],
)
def test_only_the_default_sampler_pauses_and_only_for_a_range(sampler, keep_ratio):
    search = SimulatedSearch(create_spec(sampler, keep_ratio=keep_ratio, freeze="trend"))
    assert not any(trial.paused for trial in search.run_trials(4).trials)


@pytest.mark.parametrize("sampler", ["grid", "tpe", "random"])
def test_a_small_space_is_tried_once_and_then_exhausted(sampler):
    steps = {"low": 0.1, "high": 0.3, "step": 0.1}
    spec = create_spec(sampler, prune_rate=steps, keep_ratio=0.5, retrain_lr=0.1, freeze="zero")
    trial_params = SimulatedSearch(spec).run_trials().trial_params
    assert len(trial_params) == 9
    assert {(params["prune_rate"], params["rewind"]) for params in trial_params} == {
        (rate, rewind) for rate in (0.1, 0.2, 0.3) for rewind in (0, "5%", "end")
    }


def test_a_grid_runs_every_backbone_without_screening():
    backbones = {"network": ["large", "weak"], "image_size": [96], "recovery": "both"}
    spec = create_spec("grid", **FIXED, **backbones, keep_ratio=0.5)
    trials = SimulatedSearch(spec).run_trials().trials
    assert [(t.params["network"], t.is_screening) for t in trials] == [
        ("large", False),
        ("weak", False),
    ]


@pytest.mark.parametrize(("sampler", "trial_count"), [("tpe", 4), ("grid", 1)])
def test_a_trial_budget_repeats_an_exhausted_space_unless_it_is_a_grid(sampler, trial_count):
    spec = create_spec(sampler, **FIXED, keep_ratio=0.1)
    spec = spec.model_copy(update={"budget": Budget(trials=4)})
    assert len(SimulatedSearch(spec).run_trials(4).trial_params) == trial_count


@pytest.mark.parametrize("sampler", ["tpe", "random"])
@pytest.mark.parametrize("keep_ratio", [[1 / 30, 1 / 7], {"low": 1 / 30, "high": 0.5, "step": 0.1}])
def test_a_value_with_many_digits_is_sampled_as_it_was_given(sampler, keep_ratio):
    spec = create_spec(sampler, prune_rate=1 / 3, keep_ratio=keep_ratio)
    assert all(
        map(Space(spec.space).contains_params, SimulatedSearch(spec).run_trials(8).trial_params)
    )


def test_the_upper_bound_of_a_range_with_many_digits_is_sampled():
    spec = create_spec("random", keep_ratio={"low": 1 / 30, "high": 0.25, "step": 0.1})
    sampled = {params["keep_ratio"] for params in SimulatedSearch(spec).run_trials(30).trial_params}
    assert sorted(sampled) == pytest.approx([1 / 30, 4 / 30, 7 / 30])


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_parameters_that_would_prune_nothing_are_not_tried(sampler):
    spec = create_spec(sampler, **FIXED, keep_ratio=[0.1, 0.002, 0.001])
    trial_params = SimulatedSearch(spec, start_keep_ratio=0.01).run_trials().trial_params
    assert sorted(params["keep_ratio"] for params in trial_params) == [0.001, 0.002]


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_a_space_that_prunes_nothing_still_gives_the_dense_network(sampler):
    spec = create_spec(sampler, search={"warm_start": False}, keep_ratio=1)
    assert [point.round for point in SimulatedSearch(spec).run_trials().points.values()] == [0]


def test_samples_stay_in_the_space_after_it_changes():
    search = SimulatedSearch(create_spec(**BACKBONE_SPACE)).run_trials(20)
    changes = {"network": ["weak"], "rewind": [3, 7], "keep_ratio": [0.1, 0.15]}
    search.spec, old_trial_count = create_spec(**BACKBONE_SPACE | changes), len(search.trial_params)
    new_trials = search.run_trials(35).trial_params[old_trial_count:]
    assert len(new_trials) == 15
    assert all(map(Space(search.spec.space).contains_params, new_trials))


def test_a_lower_keep_ratio_on_resuming_first_extends_the_best_known_chain():
    spec = create_spec(keep_ratio={"low": 0.01, "high": 0.5, "log": True})
    search = SimulatedSearch(spec).run_trials(3)
    search.spec = create_spec()
    first, *_, latest = search.run_trials(4).trial_params
    assert (get_chain_params(latest), latest["keep_ratio"]) == (get_chain_params(first), 0.001)
