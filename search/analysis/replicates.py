"""Means and standard deviations over replicates, by setting, control and round."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from search.analysis.points import COST_FIELDS, SCORE_FIELDS, Point, find_varied_settings
from search.formatting import format_assignments
from search.spec.params import TRAIN_PREFIX, Backbone, Params


@dataclass(frozen=True)
class ReplicateGroup:
    """The points that differ only in their seed."""

    settings: Params
    """The chain settings that vary within the run. Round 0 has only those that it depends on."""
    points: list[Point]

    @property
    def label(self) -> str:
        first = self.points[0]
        role = "screening" if first.is_screening else "baseline" * first.is_dense
        parts = [format_assignments(self.settings), first.control or role]
        return " ".join(filter(None, parts)) or "ticket"

    @property
    def has_source(self) -> bool:
        return self.points[0].source_accuracy is not None

    @property
    def row(self) -> dict[str, Any]:
        """The group's entry in `lottery front --means --json`."""
        first = self.points[0]
        row: dict[str, Any] = {"control": first.control, "round": first.round}
        row["replicates"] = len(self.points)
        for field in (*COST_FIELDS, *SCORE_FIELDS):
            row[field], row[f"{field}_sd"] = self.get_mean_and_std(field)
        unused_names = (name for name in first.chain_params if not _depends_on(first, name))
        return row | {"params": first.params | dict.fromkeys(unused_names)}

    def get_mean_and_std(self, field: str) -> tuple[float | None, float | None]:
        """Return the mean of `field`, and its standard deviation if there are several values."""
        values = [value for point in self.points if (value := getattr(point, field)) is not None]
        return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def group_replicates(points: Sequence[Point]) -> list[ReplicateGroup]:
    """Return the groups of round 0, then those of each setting and its controls, by round."""
    dense_names = (n for n in Backbone._fields if len({p.params.get(n) for p in points}) > 1)
    varied_names = list(dict.fromkeys([*dense_names, *find_varied_settings(points)]))
    series: dict[Any, dict[Any, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for point in sorted(points, key=lambda p: (p.round > 0, p.round and p.trial, p.control or "")):
        chain_params = point.chain_params
        names = (name for name in varied_names if name in chain_params and _depends_on(point, name))
        settings = tuple((name, chain_params[name]) for name in names)
        series_key = point.round > 0, settings, (point.control, point.is_screening)
        # Whole channels give each replicate of a trial a slightly different keep ratio.
        ratio_key = point.trial if point.has_fewer_channels else -point.keep_ratio
        series[series_key][point.round, ratio_key].append(point)
    return [
        ReplicateGroup(dict(settings), rounds[key])
        for (_, settings, _), rounds in series.items()
        for key in sorted(rounds)
    ]


def _depends_on(point: Point, name: str) -> bool:
    """Return whether the parameter `name` has an effect on `point`."""
    affects_dense_training = name.startswith(TRAIN_PREFIX) and not point.is_screening
    return bool(point.round) or name in Backbone._fields or affects_dense_training
