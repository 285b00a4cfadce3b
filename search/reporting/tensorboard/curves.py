"""Scalars of each trial: loss and learning rate by step, and scores and costs by round."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from search.analysis.points import COST_FIELDS, SCORE_FIELDS, Point
from search.reporting.tensorboard import events

if TYPE_CHECKING:
    from lottery.training import Curve

_ROUND_FIELDS = (*SCORE_FIELDS, *COST_FIELDS)
_MAX_FILE_NAME_BYTES = 255


class CurveWriter:
    def __init__(self, log_directory: Path) -> None:
        self._log_directory = log_directory
        # A file of an earlier process may end in a partial record, so it is not appended to.
        self._file_name = events.create_file_name()
        # A trial keeps its directory when a changed space would give it another name.
        self._trial_directories = {
            path.name.partition(" ")[0]: path for path in log_directory.glob("trial-*")
        }
        self._last_rounds: dict[Path, int] = {}

    def add_point(self, point: Point, curves: Mapping[str, Curve], settings: str) -> None:
        prefix = f"trial-{point.trial:03}" + f"-replicate-{point.replicate}" * bool(point.replicate)
        prefix += f"-{point.control}" * bool(point.control)
        name = f"{prefix} {settings}".strip().replace("/", "_")
        name = name.encode()[:_MAX_FILE_NAME_BYTES].decode(errors="ignore")
        directory = self._trial_directories.setdefault(prefix, self._log_directory / name)
        if directory not in self._last_rounds:
            self._last_rounds[directory] = events.read_last_step(directory, "chain/macs")
        if point.round > self._last_rounds[directory]:  # A resumed trial reports its rounds again.
            events.append_events(directory / self._file_name, _iter_summaries(point, curves))
            self._last_rounds[directory] = point.round


def _iter_summaries(point: Point, curves: Mapping[str, Curve]) -> Iterator[events.StepSummary]:
    for role, curve in curves.items():
        first_step = point.round * curve[-1][0]
        for step, loss, lr in curve:
            values = {f"{role}/loss": loss, f"{role}/learning_rate": lr}
            yield first_step + step, events.create_scalar_summary(values)
    values = {f"chain/{n}": v for n in _ROUND_FIELDS if (v := getattr(point, n)) is not None}
    yield point.round, events.create_scalar_summary(values)
