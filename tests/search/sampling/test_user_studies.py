"""Optuna samplers and pruners that the spec names, on simulated chains."""

from functools import partial

import optuna
import pytest

from lottery import InputError
from lottery.user_code import UserCode
from search.spec.user_code import import_user_code
from tests.search.sampling.test_sampler import FIXED, SimulatedSearch, create_spec

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")


def create_search(space=None, **objects):
    """Return a search whose sampler and pruner are `objects`: references, or instances."""
    codes = {k: UserCode.from_object(v) for k, v in objects.items() if not isinstance(v, str)}
    names = objects | {key: code.reference for key, code in codes.items()}
    spec = create_spec(search=names, **space or {})
    user_code = {code.reference: code for code in codes.values()} or import_user_code(spec, [])
    return SimulatedSearch(spec.with_user_code(user_code))


class RecordingSampler(optuna.samplers.RandomSampler):
    def __init__(self, on_trial):
        super().__init__(0)
        self.on_trial = on_trial

    def sample_independent(self, study, trial, name, distribution):
        return (
            0.3
            if name == "prune_rate"
            else super().sample_independent(study, trial, name, distribution)
        )

    def after_trial(self, study, trial, state, values):
        self.on_trial(trial.params["keep_ratio"], values)


def test_a_sampler_chooses_each_trial_after_the_warm_start_and_is_told_its_last_round():
    told = []
    search = create_search(sampler=RecordingSampler(lambda *result: told.append(result)))
    search.run_trials(4)
    assert [trial.params["prune_rate"] for trial in search.trials] == [0.5, 0.3, 0.3, 0.3]
    assert len(told) == 3
    for trial, (keep_ratio, (score, _)) in zip(search.trials, told, strict=False):
        *_, last = (point for point in search.points.values() if point.trial == trial.number)
        assert (keep_ratio, score) == (trial.params["keep_ratio"], last.val_balanced_accuracy)


@pytest.mark.parametrize("name", ["NSGAIISampler", "QMCSampler", "TPESampler", "BruteForceSampler"])
def test_optunas_samplers_are_seeded_and_repeat_no_trial_after_a_resume(name):
    def run_search():
        search = create_search({"keep_ratio": [0.1, 0.3]}, sampler=f"optuna.samplers:{name}")
        search.run_trials(4, worker_count=2)
        search.run_trials(8, worker_count=2)
        return [trial.key for trial in search.trials]

    keys = run_search()
    assert len(set(keys)) == 8
    assert keys == run_search()


def test_a_genetic_sampler_advances_its_generations_also_after_a_resume(monkeypatch):
    generations, select_parent = [], optuna.samplers.NSGAIISampler.select_parent

    def record_generation(sampler, study, generation):
        generations.append(generation)
        return select_parent(sampler, study, generation)

    monkeypatch.setattr(optuna.samplers.NSGAIISampler, "select_parent", record_generation)
    create_sampler = partial(optuna.samplers.NSGAIISampler, population_size=3, seed=0)
    search = create_search(sampler=create_sampler())
    search.run_trials(6)
    assert generations[0] == 1
    generations.clear()
    search.spec = create_search(sampler=create_sampler()).spec
    search.run_trials(7)
    assert max(generations) >= 2


def test_an_exhaustive_sampler_ends_with_the_space():
    space = FIXED | {"keep_ratio": [0.1, 0.2, 0.3]}
    search = create_search(space, sampler="optuna.samplers:BruteForceSampler")
    search.run_trials()
    assert sorted(trial.params["keep_ratio"] for trial in search.trials) == [0.1, 0.2, 0.3]


def test_a_pruner_ends_the_chains_that_trail_the_completed_ones():
    space = FIXED | {"keep_ratio": 0.01, "rewind": ["end", 0, 1]}
    search = create_search(space, pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    search.run_trials()
    assert [trial.paused for trial in search.trials] == [False, True, True]
    assert {point.round for point in search.points.values() if point.trial} == {1}


def test_an_exception_in_a_sampler_names_it():
    search = create_search(sampler=RecordingSampler(lambda *_: 1 / 0))
    with pytest.raises(InputError, match=r"RecordingSampler\(\) raised ZeroDivisionError"):
        search.run_trials(2)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"sampler": "optuna.pruners:MedianPruner"}, "search.sampler: .* Optuna's BaseSampler"),
        ({"pruner": "math:pi"}, "search.pruner: math:pi should be .* not 3.14"),
        ({"sampler": "optuna.samplers:GridSampler"}, "missing 1 required .* 'search_space'"),
    ],
)
def test_an_object_of_the_wrong_kind_is_refused(objects, message):
    with pytest.raises(InputError, match=message):
        create_search(**objects)
