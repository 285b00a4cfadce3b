"""Asking the user's Optuna sampler, for which each chain is one trial of a lasting study."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from statistics import fmean

import optuna
from optuna.samplers import BaseGASampler, CmaEsSampler
from optuna.study import StudyDirection
from optuna.trial import TrialState

from lottery.user_code import UserCode
from search.analysis.points import Point, TrialRecord, get_chain_params
from search.spec.objective import Objective
from search.spec.optuna_objects import create_sampler, translate_errors
from search.spec.params import Params
from search.spec.space import Space

MAX_REPEATED_SAMPLES = 20
"""The consecutive samples that may repeat an earlier trial before the sampler is bypassed."""


class SamplerStudy:
    """Samplers such as NSGA-II keep state in their study, so it is not rebuilt for each trial."""

    def __init__(self, code: UserCode, seed: int, space: Space, objective: Objective) -> None:
        self._code, self._space, self._objective = code, space, objective
        self._distributions = space.varied_distributions
        sampler = create_sampler(code, seed)
        directions = [StudyDirection.MAXIMIZE, StudyDirection.MINIMIZE]
        if isinstance(sampler, CmaEsSampler):  # It supports only one objective.
            directions.pop()
        self._study = optuna.create_study(directions=directions, sampler=sampler)
        # An exhaustive sampler calls this, which raises outside of `Study.optimize`.
        self._study.stop = lambda: None  # type: ignore[method-assign]
        self._points: dict[Hashable, list[Point]] = {}
        """The pruned points by chain: a trial's rounds may belong to an earlier, longer trial."""
        self._running: dict[Hashable, optuna.Trial] = {}
        self._told: set[Hashable] = set()
        self._is_first_request = True
        """A seeded sampler first repeats the trials that preceded a resume."""

    def add_point(self, point: Point) -> None:
        self._points.setdefault(frozenset(point.chain_params.items()), []).append(point)

    def iter_samples(
        self, trials: Sequence[TrialRecord], normalize: Callable[[Params], Params]
    ) -> Iterator[Params]:
        """Yield samples. The caller starts one as a trial, or rejects it by taking the next."""
        with translate_errors(self._code):
            for record in trials:
                if record.ended and not record.is_screening and record.key not in self._told:
                    self._tell_ended_trial(record)
        attempt_count = MAX_REPEATED_SAMPLES + len(trials) * self._is_first_request
        self._is_first_request = False
        for _ in range(attempt_count):
            with translate_errors(self._code):
                trial = self._study.ask(self._distributions)
            params = normalize(self._space.get_nearest_params(trial.params))
            self._running.setdefault(key := TrialRecord.get_key(params), trial)
            yield params
            if self._running[key] is trial:
                del self._running[key]
            with translate_errors(self._code):
                self._tell_values(trial, params if key in self._told else None)

    def _tell_ended_trial(self, record: TrialRecord) -> None:
        self._told.add(record.key)
        if (trial := self._running.pop(record.key, None)) is None:
            # It is a warm start, or it preceded a resume.
            params = {n: v for n, v in record.params.items() if n in self._distributions}
            if len(params) < len(self._distributions) or not self._space.contains_params(params):
                return
            self._study.enqueue_trial(params)
            trial = self._study.ask(self._distributions)
            if isinstance(sampler := self._study.sampler, BaseGASampler):
                sampler.get_trial_generation(self._study, self._study.get_trials(False)[-1])
        self._tell_values(trial, None if record.error else record.params)

    def _tell_values(self, trial: optuna.Trial, params: Params | None) -> None:
        """Tell the mean over the replicates of the round that is nearest to `params`."""
        points = params and self._points.get(frozenset(get_chain_params(params).items()))
        if not (params and points):
            self._study.tell(trial, state=TrialState.FAIL)
            return
        target = float(params["keep_ratio"])
        nearest = min(points, key=lambda point: abs(math.log(point.keep_ratio / target)))
        points = [point for point in points if point.keep_ratio == nearest.keep_ratio]
        score = fmean(map(self._objective.get_score, points))
        size = math.log(max(1, fmean(map(self._objective.get_size, points))))
        constraints = [self._objective.limits.compute_constraints(vars(point)) for point in points]
        for cost in constraints[0]:
            trial.set_constraint(cost, max(values[cost] for values in constraints))
        self._study.tell(trial, [score, size][: len(self._study.directions)])
