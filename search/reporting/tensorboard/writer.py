"""The writer of a search's TensorBoard logs: curves, HParams, plots and progress."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from search.analysis.front import compute_hypervolume
from search.analysis.points import Point
from search.reporting.snapshot import ProgressSnapshot
from search.reporting.tensorboard import events
from search.reporting.tensorboard.curves import CurveWriter
from search.reporting.tensorboard.hparams import HParamsWriter
from search.reporting.tensorboard.plot_writer import PlotWriter
from search.runs.store import RunStore
from search.spec.space import Space

if TYPE_CHECKING:
    from lottery.training import Curve

_SNAPSHOT_INTERVAL_SECONDS = 10
"""Minimum time between two writes of the search's progress scalars."""
_HYPERVOLUME_COST_RATIO = 10_000
"""Ratio of the largest cost in the hypervolume's box, the baseline's, to the smallest."""
HYPERVOLUME_TAG = "search/hypervolume by second"


class TensorBoardWriter:
    def __init__(self, store: RunStore, warn: Callable[[str], None]) -> None:
        self._store, self._space = store, Space(store.spec.space)
        log_directory = store.directory / events.LOG_DIRECTORY
        self._curves, self._plots = CurveWriter(log_directory), PlotWriter(store, warn)
        self._hparams = HParamsWriter(log_directory, store.spec.objective, self._space.varied_names)
        self._progress_file = log_directory / "search" / events.create_file_name()
        self._last_second = events.read_last_step(self._progress_file.parent, HYPERVOLUME_TAG)
        # A killed process may have recorded a point in the journal but not in HParams.
        for point in store.points.values():
            self._hparams.add_point(point)

    def add_point(self, point: Point, curves: Mapping[str, Curve]) -> None:
        settings = self._space.describe_params(self._store.trials[point.trial].params)
        self._curves.add_point(point, curves, settings)
        self._hparams.add_point(self._store.points[point.ticket])

    def write_snapshot(self, snapshot: ProgressSnapshot, *, now: bool = False) -> None:
        """Write the progress scalars and the plots that are due, or all of them if `now`."""
        second = max(int(snapshot.seconds), self._last_second + 1)
        if now or second >= self._last_second + _SNAPSHOT_INTERVAL_SECONDS:
            values = {
                HYPERVOLUME_TAG: self._compute_hypervolume(),
                "search/throughput (images a second)": snapshot.images_per_second,
                "search/points by second": len(self._store.points),
            }
            events.append_events(
                self._progress_file, [(second, events.create_scalar_summary(values))]
            )
            self._last_second = second
        self._plots.update_plots(now=now)

    def _compute_hypervolume(self) -> float:
        store, objective = self._store, self._store.spec.objective
        if not store.points:
            return 0
        baseline_cost = max(map(objective.get_size, store.points.values()))
        pairs = [(objective.get_size(point), objective.get_score(point)) for point in store.front]
        return compute_hypervolume(pairs, 0, baseline_cost / _HYPERVOLUME_COST_RATIO, baseline_cost)
