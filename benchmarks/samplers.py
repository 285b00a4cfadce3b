"""Compare samplers under equal budgets of stages, by replaying tables of `benchmarks.chain_table`.

The figure is the fraction that a search attains of the hypervolume that all chains together add to
the screened points.
"""

import argparse
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

from optuna import Study
from optuna.samplers import BaseSampler, GPSampler, NSGAIISampler, RandomSampler
from optuna.trial import FrozenTrial, TrialState

from benchmarks.chain_table import ChainTable
from search.analysis.front import compute_hypervolume
from search.analysis.points import Point, TrialRecord
from search.sampling import sampler as sampler_module
from search.sampling.sampler import ChainSampler
from search.spec.params import SCREENING_KEY, Params
from search.spec.schema import Spec


class SteadyStateNSGAIISampler(NSGAIISampler):
    """Selects parents among all completed trials, as a rebuilt study has no generations."""

    def get_trial_generation(self, study: Study, trial: FrozenTrial) -> int:
        return 1

    def get_parent_population(self, study: Study, generation: int) -> list[FrozenTrial]:
        trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        return list(self._elite_population_selection_strategy(study, trials))


def _replace_tpe(create_sampler: Callable[[int], BaseSampler]) -> dict[str, Any]:
    return {"TPESampler": lambda seed, **_: create_sampler(seed)}


_NO_STOPPING = dict.fromkeys(("has_saturated", "is_trailing"), lambda *_: False)
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "default": ("tpe", {}),
    "no-stopping": ("tpe", _NO_STOPPING),
    "random-stopping": ("tpe", _replace_tpe(RandomSampler)),
    "random": ("random", {}),
    "nsga2": ("tpe", _replace_tpe(lambda s: SteadyStateNSGAIISampler(population_size=8, seed=s))),
    "gp": ("tpe", _replace_tpe(lambda s: GPSampler(seed=s, n_startup_trials=0))),
}
"""By name, `search.sampler` and the attributes of the sampler's module to replace."""


class TableReplay:
    """Runs searches with one worker, whose points come from a table."""

    def __init__(self, table: ChainTable, recovery: str | None = None) -> None:
        """`recovery` restricts the space to one of its recorded values."""
        space = table.spec["space"] | ({"recovery": recovery} if recovery else {})
        self._table, self._spec = table, Spec.model_validate(table.spec | {"space": space})
        self._chains = {_get_chain_key(trial.params): trial.points for trial in table.trials}
        trials = (t for t in table.trials if recovery in (None, t.params["recovery"]))
        screenings = (t for t in table.trials if SCREENING_KEY in t.params)
        points = [point for trial in (*screenings, *trials) for point in trial.points]
        self._screened = [point for point in points if point.is_screening]
        sizes = list(map(self._spec.objective.get_size, points))
        # The box reaches below the smallest size, or the score there would have no area.
        self._box = 1 / table.class_count, min(sizes) / 2, max(sizes)
        self._min_volume, self._max_volume = map(self._compute_volume, ([], points))

    def run_search(self, variant: str, *, warm_start: bool, seed: int, stages: int) -> list[Point]:
        """Return the points of the first `stages` stages. Screening costs no stage."""
        name, replacements = VARIANTS[variant]
        search = self._spec.search.model_copy(update={"sampler": name, "warm_start": warm_start})
        spec = self._spec.model_copy(update={"seed": seed, "search": search})
        macs = dict(self._table.screening_macs)
        sampler = ChainSampler(
            spec, self._table.class_count, optimizer="adamw", screening_macs=macs
        )
        with ExitStack() as stack:
            for attribute, replacement in replacements.items():
                stack.enter_context(mock.patch.object(sampler_module, attribute, replacement))
            return list(
                islice((p for p in self._iter_points(sampler) if not p.is_screening), stages)
            )

    def compute_attained_fraction(self, points: Iterable[Point]) -> float:
        gain = self._compute_volume(points) - self._min_volume
        return gain / (self._max_volume - self._min_volume)

    def _compute_volume(self, points: Iterable[Point]) -> float:
        objective = self._spec.objective
        pairs = [
            (objective.get_size(p), objective.get_score(p)) for p in (*self._screened, *points)
        ]
        return compute_hypervolume(pairs, *self._box)

    def _iter_points(self, sampler: ChainSampler) -> Iterator[Point]:
        trials: list[TrialRecord] = []
        tickets = set()
        while params := sampler.ask(trials):
            trials.append(trial := TrialRecord(number=len(trials), params=params))
            for recorded in self._chains[_get_chain_key(params)]:
                if recorded.ticket not in tickets:
                    tickets.add(recorded.ticket)
                    point = recorded.model_copy(update={"trial": trial.number})
                    sampler.tell(point)
                    yield point
                    if sampler.should_pause(point, trials):
                        break
                if recorded.round and recorded.keep_ratio <= float(params["keep_ratio"]):
                    break
            trials[-1] = trial.model_copy(update={"ended": True})


def _get_chain_key(params: Params) -> object:
    return TrialRecord.get_key(params | {"keep_ratio": 0})


def _format_mean(values: Sequence[float]) -> str:
    error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{100 * statistics.fmean(values):.0f} ± {100 * error:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--stages", type=int, nargs="+", default=[12, 36])
    parser.add_argument("--seeds", type=int, default=20, help="2 or more")
    parser.add_argument("--only", choices=VARIANTS, nargs="+", default=list(VARIANTS))
    parser.add_argument("--recovery", help="restrict the space to this value")
    options = parser.parse_args()
    print(f"Mean percentage ± standard error after {options.stages} stages")
    for path in options.tables:
        replay = TableReplay(ChainTable.model_validate_json(path.read_bytes()), options.recovery)
        for warm_start in (True, False):
            for variant in options.only:
                searches = [
                    replay.run_search(
                        variant, warm_start=warm_start, seed=seed, stages=max(options.stages)
                    )
                    for seed in range(options.seeds)
                ]
                cells = (
                    _format_mean([replay.compute_attained_fraction(s[:count]) for s in searches])
                    for count in options.stages
                )
                print(path.stem, f"{warm_start=}", variant, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
