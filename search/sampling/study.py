"""Sampling parameters from an Optuna study that is rebuilt in memory from the run's points."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from search.spec.params import Backbone, Params, get_backbone
from search.spec.space import Space

_BACKBONE_INDEX = "backbone"

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Observation(NamedTuple):
    """One completed trial of the study."""

    params: Params
    score: float
    size: float
    constraints: dict[str, float] | None = None
    """By limited cost, a value that is positive if the limit is exceeded."""


class _ObservationStorage(InMemoryStorage):
    """Lists `observed` before its own trials.

    `Study.add_trial` would copy each of them, which takes longer than sampling.
    """

    def __init__(self, observed: Sequence[FrozenTrial]) -> None:
        super().__init__()
        self._observed = observed

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        observed = self._observed if states is None or TrialState.COMPLETE in states else ()
        return [*observed, *super().get_all_trials(study_id, deepcopy, states)]


def iter_samples(
    sampler: BaseSampler,
    space: Space,
    backbones: Sequence[Backbone],
    observations: Sequence[Observation],
) -> Iterator[Params]:
    """Yield samples indefinitely, from a study that maximizes the score and minimizes the size.

    If there are `backbones`, they form one categorical dimension in place of their own three. A
    stored study could not do that, as Optuna refuses a list of choices that changes.
    """
    distributions, observed = space.varied_distributions, []
    if backbones:
        distributions = {n: d for n, d in distributions.items() if n not in Backbone._fields}
        distributions[_BACKBONE_INDEX] = CategoricalDistribution(range(len(backbones)))
    # Negative numbers precede those of the study's own trials.
    for number, observation in enumerate(observations, -len(observations)):
        params = {n: v for n, v in observation.params.items() if n in distributions}
        params = {n: v for n, v in params.items() if space.dimensions[n].contains_value(v)}
        if (backbone := get_backbone(observation.params)) in backbones:
            params[_BACKBONE_INDEX] = backbones.index(backbone)
        values = [observation.score, math.log(max(1, observation.size))]
        trial = optuna.create_trial(values=values, constraints=observation.constraints)
        trial.number, trial.params = number, params
        trial.distributions = {name: distributions[name] for name in params}
        observed.append(trial)
    study = optuna.create_study(
        storage=_ObservationStorage(observed), directions=["maximize", "minimize"], sampler=sampler
    )
    while True:
        sample = study.ask(distributions).params
        backbone = backbones[sample.pop(_BACKBONE_INDEX)] if backbones else Backbone()
        yield space.get_nearest_params(sample | backbone.params)
