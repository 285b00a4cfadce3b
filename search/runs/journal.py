"""The run's Optuna journal: an Optuna trial for each point, a study attribute for each chain."""

from collections.abc import Iterable
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from optuna.trial import TrialState

from lottery.errors import InputError
from lottery.pruning import CHOICES
from search.analysis.points import Point, TrialRecord
from search.spec.objective import Objective
from search.spec.space import Space

STUDY = "lottery"


class JournalWriter:
    """Appends points and trial records. Only the driver that holds the run's lock opens one."""

    def __init__(self, path: Path, objective: Objective, space: Space) -> None:
        # A killed driver may have left Optuna's lock file and an incomplete last line.
        path.with_name(f"{path.name}.lock").unlink(missing_ok=True)
        with path.open("ab+") as file:
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
        self._study = optuna.create_study(
            storage=_open_storage(path),
            study_name=STUDY,
            directions=["maximize", "minimize"],
            load_if_exists=True,
        )
        self._objective = objective
        self._choices = {
            name: CHOICES.get(name, dimension.extremes)
            for name, dimension in space.dimensions.items()
        }

    def add_point(self, point: Point) -> None:
        trial = optuna.create_trial(
            # Optuna excludes pruned trials from `best_trials`, as the front excludes controls.
            state=TrialState.PRUNED if point.control else TrialState.COMPLETE,
            params=point.params,
            distributions={
                name: _create_distribution(value, self._choices.get(name, ()))
                for name, value in point.params.items()
            },
            values=[self._objective.get_score(point), self._objective.get_size(point)],
            constraints=self._objective.limits.compute_constraints(vars(point)),
            user_attrs=point.model_dump(mode="json", exclude={"params"}),
        )
        self._study.add_trial(trial)

    def write_trial(self, trial: TrialRecord) -> None:
        self._study.set_user_attr(f"trial {trial.number}", trial.model_dump())


def read_journal(path: Path) -> tuple[list[Point], list[TrialRecord]]:
    """Return the points in the order of recording, and the trials. A search may be appending."""
    if not (study := _load_study(path)):
        return [], []
    # The trials are read last, so that they include the trial of every point.
    points = [Point(params=t.params, **t.user_attrs) for t in study.get_trials(deepcopy=False)]
    attributes = study.user_attrs
    trials = [TrialRecord(**attributes[key]) for key in attributes if key.startswith("trial ")]
    return points, sorted(trials, key=lambda trial: trial.number)


def read_points(path: Path) -> list[Point]:
    return read_journal(path)[0]


def read_trials(path: Path) -> list[TrialRecord]:
    return read_journal(path)[1]


def _create_distribution(
    value: int | float | str, choices: Iterable[int | float | str]
) -> BaseDistribution:
    """Return a distribution that contains `value`, which need not lie in the current space."""
    if not isinstance(value, float):
        return CategoricalDistribution(list(dict.fromkeys([*choices, value])))
    return FloatDistribution(min(1e-6, value), max(1.0, value), log=value > 0)


def _load_study(path: Path) -> optuna.Study | None:
    if not path.exists() or STUDY not in optuna.get_all_study_names(storage := _open_storage(path)):
        return None
    return optuna.load_study(study_name=STUDY, storage=storage)


def _open_storage(path: Path) -> JournalStorage:
    lock = JournalFileOpenLock(str(path))  # The default lock is a symbolic link, which exFAT lacks.
    try:
        return JournalStorage(JournalFileBackend(str(path), lock))
    except (KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error
