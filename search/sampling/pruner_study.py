"""Asking the user's Optuna pruner whether to end a chain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import optuna
from optuna.samplers import RandomSampler
from optuna.trial import TrialState

from lottery.user_code import UserCode
from search.analysis.points import Point, TrialRecord
from search.spec.objective import Objective
from search.spec.optuna_objects import create_pruner, translate_errors


@dataclass
class _Chain:
    trial: optuna.Trial
    round_points: list[Point]
    """The replicates of the latest round."""
    step: int = 0
    score: float = math.nan


class PrunerStudy:
    """A study of the validation score alone, as Optuna prunes no multi-objective trial.

    A step is one halving of the kept weights, so that different pruning rates are comparable.
    """

    def __init__(self, code: UserCode, objective: Objective, replicate_count: int) -> None:
        self._code, self._objective, self._replicate_count = code, objective, replicate_count
        self._study = optuna.create_study(
            study_name="lottery",  # Hyperband derives each trial's bracket from it.
            direction="maximize",
            sampler=RandomSampler(0),
            pruner=create_pruner(code),
        )
        self._running: dict[int, _Chain] = {}

    def add_point(self, point: Point) -> None:
        if point.trial not in self._running:
            self._running[point.trial] = _Chain(self._study.ask(), [])
        chain = self._running[point.trial]
        chain.round_points = [*(p for p in chain.round_points if p.round == point.round), point]
        step = round(-math.log2(point.keep_ratio))
        if len(chain.round_points) == self._replicate_count and step > chain.step:
            chain.step = step
            chain.score = fmean(map(self._objective.get_score, chain.round_points))
            chain.trial.report(chain.score, step)

    def should_prune(self, number: int, trials: Sequence[TrialRecord]) -> bool:
        for ended in [n for n in self._running if trials[n].ended]:
            chain = self._running.pop(ended)
            if trials[ended].paused or trials[ended].error or not chain.step:
                self._study.tell(chain.trial, state=TrialState.PRUNED)
            else:
                self._study.tell(chain.trial, chain.score)
        with translate_errors(self._code):
            return number in self._running and bool(self._running[number].trial.should_prune())
