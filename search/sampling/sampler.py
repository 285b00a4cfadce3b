"""Selecting the parameters of the next trial, and deciding when to pause a chain."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

import numpy as np
from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from search.analysis.front import compute_front
from search.analysis.points import Point, TrialRecord
from search.sampling.early_stopping import has_saturated, is_trailing
from search.sampling.limited_start import LimitedStart
from search.sampling.pruner_study import PrunerStudy
from search.sampling.sampler_study import SamplerStudy
from search.sampling.study import Observation, iter_samples
from search.sampling.warm_start import WarmStart
from search.spec.params import TRAIN_PREFIX, Backbone, Params, get_backbone
from search.spec.schema import Spec
from search.spec.space import Range, Space

STARTUP_TRIALS = 4
"""TPE samples at random until this many chains have explored the space."""
MAX_OBSERVATIONS = 200
"""TPE is told the front and this many of the latest points, which bounds its time."""
MAX_TPE_SAMPLES, MAX_RANDOM_SAMPLES = 5, 200
"""The attempts to find parameters that have not been tried."""


class ChainSampler:
    """An ask-and-tell sampler of trial parameters.

    Its decisions depend only on the seed, the trials and the points, so resuming reproduces them.
    """

    def __init__(
        self,
        spec: Spec,
        class_count: int,
        *,
        optimizer: str = "sgd",
        start_keep_ratio: float = 1,
        screening_macs: Mapping[Backbone, int] | None = None,
    ) -> None:
        """`start_keep_ratio` is below 1 if chains start from a ticket. See `WarmStart` too."""
        self._spec, self._objective, self._chance = spec, spec.objective, 1 / class_count
        self._start_keep_ratio = start_keep_ratio
        self._space = self._sampled_space = space = Space(spec.space)
        self._best_known = space.get_best_known_params(optimizer)
        keep_ratio, self._max_pause_ratio = space.dimensions["keep_ratio"], 0.0
        if spec.search.sampler == "tpe" and isinstance(keep_ratio, Range):
            # Every chain targets the lowest ratio, and passes the others.
            self._max_pause_ratio = keep_ratio.high
            self._sampled_space = Space(spec.space | {"keep_ratio": self._best_known["keep_ratio"]})
        self._warm_start = WarmStart(
            space=space,
            objective=spec.objective,
            best_known=self._best_known,
            screening_macs=screening_macs or {},
        )
        self._screened: list[Point] = []
        self._pruned: list[Point] = []
        self._limited_start = None
        if spec.limits and screening_macs:
            self._limited_start = LimitedStart(self._warm_start, self._pruned)
        self._front: list[Point] = []
        self._rounds: dict[tuple[int, int], list[Point]] = {}
        """The points of each trial and replicate."""
        self._dense: dict[Backbone, Point] = {}
        self._user_sampler: SamplerStudy | None = None
        self._user_pruner: PrunerStudy | None = None
        if code := spec.user_code.get(spec.search.sampler):
            self._user_sampler = SamplerStudy(code, spec.seed, space, spec.objective)
        if code := spec.user_code.get(spec.search.pruner or ""):
            self._user_pruner = PrunerStudy(code, spec.objective, spec.search.replicates)

    def tell(self, point: Point) -> None:
        """Record a point that is new to the run."""
        if point.control:
            return
        self._front = compute_front([*self._front, point], self._objective)
        if point.round:
            self._pruned.append(point)
            self._rounds.setdefault((point.trial, point.replicate), []).append(point)
            for study in (self._user_sampler, self._user_pruner):
                if study:
                    study.add_point(point)
            return
        self._dense.setdefault(get_backbone(point.params), point)
        if point.is_screening and self._space.contains_params(get_backbone(point.params).params):
            self._screened.append(point)

    def ask(self, trials: Sequence[TrialRecord]) -> Params | None:
        """Return the parameters of the trial after `trials`, or None if the space is exhausted."""
        search, tried = self._spec.search, {trial.key for trial in trials}
        if search.sampler == "grid":
            candidates = self._space.iter_grid()
        else:
            candidates = chain(self._iter_priority_trials(trials), self._iter_samples(trials))
        params = next((p for p in candidates if TrialRecord.get_key(p) not in tried), None)
        # `budget.trials` is met exactly even in a smaller space. The stage cache serves repeats.
        may_repeat = self._spec.budget.trials and search.sampler != "grid"
        return params or (self._best_known if may_repeat or not trials else None)

    def should_pause(self, point: Point, trials: Sequence[TrialRecord]) -> bool:
        """Return whether to end the chain at `point`, which selects a `keep_ratio` in its range."""
        search, trial = self._spec.search, trials[point.trial]
        last_in_round = search.replicates - 1, search.list_round_networks(point.round)[-1]
        own_rounds = self._rounds.get((point.trial, point.replicate))
        if (point.replicate, point.control) != last_in_round or not own_rounds:
            return False
        if point.keep_ratio <= 1.01 * float(trial.params["keep_ratio"]):
            return False
        if not self._front and self._spec.limits:  # Any result is better than none.
            return False
        if self._user_pruner:
            return self._user_pruner.should_prune(point.trial, trials)
        if self._max_pause_ratio and self._ends_planned_chain(point, trial):
            return True
        if point.keep_ratio > self._max_pause_ratio:
            return False
        rounds = own_rounds
        if own_rounds[0].round == 1 and (dense := self._dense.get(get_backbone(point.params))):
            rounds = [dense, *own_rounds]
        return len(rounds) > 1 and (
            has_saturated(rounds, self._objective, self._chance)
            or is_trailing(rounds, self._front, self._objective)
        )

    def _ends_planned_chain(self, point: Point, trial: TrialRecord) -> bool:
        """Return whether `point` is all that the warm start needs of a chain under limits."""
        if not (self._limited_start and self._objective.meets_limits(point)):
            return False
        is_planned = trial.key in map(TrialRecord.get_key, self._list_planned_trials())
        return is_planned and self._limited_start.ends_at_limits(trial.params, self._screened)

    def _list_planned_trials(self) -> list[Params]:
        if not self._spec.search.warm_start:
            return []
        trials = (self._limited_start or self._warm_start).iter_trials(self._screened)
        return list(map(self._reset_unused_params, trials))

    def _can_reach_limits(self, params: Params) -> bool:
        dense = self._dense.get(get_backbone(params))
        start = self._limited_start
        return start.can_reach_limits(dense, params) if start and dense else True

    def _iter_priority_trials(self, trials: Sequence[TrialRecord]) -> Iterator[Params]:
        """Yield the screenings, and the warm starts unless they already occupy most workers."""
        warm_start = self._warm_start
        if not self._spec.search.warm_start:
            return warm_start.iter_screenings()
        planned = self._list_planned_trials()
        keys = set(map(TrialRecord.get_key, planned))
        running = [t.key in keys for t in trials if not (t.ended or t.is_screening)]
        if running.count(True) > running.count(False) + 1:
            return warm_start.iter_screenings()
        return iter(planned)

    def _iter_samples(self, trials: Sequence[TrialRecord]) -> Iterator[Params]:
        seed = int(np.random.SeedSequence([self._spec.seed, len(trials)]).generate_state(1)[0])
        backbones = self._list_candidate_backbones()

        def sample(sampler: BaseSampler, known: list[Observation], count: int) -> Iterator[Params]:
            return islice(iter_samples(sampler, self._sampled_space, backbones, known), count)

        samples = [sample(RandomSampler(seed), [], MAX_RANDOM_SAMPLES)]
        if self._spec.search.sampler == "tpe" and self._has_startup_trials():
            sampler = TPESampler(seed=seed, n_startup_trials=0, multivariate=False)
            samples.insert(0, sample(sampler, self._list_observations(trials), MAX_TPE_SAMPLES))
        if self._user_sampler:
            samples.insert(0, self._user_sampler.iter_samples(trials, self._reset_unused_params))
        # If the starting network is already sparse, some parameters prune nothing.
        return (
            self._reset_unused_params(params)
            for params in chain(*samples, self._sampled_space.iter_grid())
            if float(params["keep_ratio"]) < self._start_keep_ratio
            and self._can_reach_limits(params)
        )

    def _reset_unused_params(self, params: Params) -> Params:
        """Give fixed values to the parameters that have no effect, so repeats share a key."""
        spec = self._spec
        if params.get("granularity") == "channel":
            params = params | {"freeze": self._best_known["freeze"]}
        if params.get("recovery") != "reconstruct" or spec.source or spec.search.controls:
            return params
        names = {"rewind", "retrain_lr"}
        if get_backbone(params).without_depth in self._warm_start.screening_macs:
            # A fitted head replaces the dense training.
            names |= {name for name in params if name.startswith(TRAIN_PREFIX)}
        return params | {name: self._best_known[name] for name in names & params.keys()}

    def _list_observations(self, trials: Sequence[TrialRecord]) -> list[Observation]:
        """Return the front and the latest points, and the worst values for each failed trial."""
        objective, latest = self._objective, self._pruned[-MAX_OBSERVATIONS:]
        points = {p.ticket: p for p in (*self._front, *latest) if p.round}.values()
        failed = [t for t in trials[-MAX_OBSERVATIONS:] if t.error and not t.is_screening]
        constrain = objective.limits.compute_constraints
        worst = constrain(dict.fromkeys(objective.limits.by_cost))
        return [
            *(
                Observation(
                    p.params, objective.get_score(p), objective.get_size(p), constrain(vars(p))
                )
                for p in points
            ),
            *(Observation(trial.params, 0, sys.maxsize, worst) for trial in failed),
        ]

    def _has_startup_trials(self) -> bool:
        """Return whether enough chains have tried different pruning settings to fit TPE."""
        names = ("prune_rate", "rewind", "freeze", "retrain_lr", "criterion", "allocation")
        chains = {trial: rounds[0].params for (trial, _), rounds in self._rounds.items()}
        distinct = {tuple(params[name] for name in names) for params in chains.values()}
        return len(distinct) >= STARTUP_TRIALS or len(chains) >= 4 * STARTUP_TRIALS

    def _list_candidate_backbones(self) -> list[Backbone]:
        """Return the backbones that screening selected or that have reached the front."""
        selected = (self._limited_start or self._warm_start).select_backbones(self._screened)
        on_front = (get_backbone(point.params) for point in self._front if selected)
        backbones = dict.fromkeys([*selected, *on_front])
        return [backbone for backbone in backbones if self._space.contains_params(backbone.params)]
