"""Comparing the fronts of several runs, under the objective of the first."""

import textwrap
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from lottery.errors import InputError
from search.analysis.front import compute_front, select_listed_points
from search.analysis.points import Point
from search.analysis.recommendation import find_defect
from search.analysis.tables import format_scores
from search.formatting import escape_unprintable, format_columns, pluralize
from search.runs.location import fetch_run_files
from search.runs.run import Run
from search.runs.splits_file import SPLITS_FILE, read_val_checksums


class Comparison:
    """Runs by label, and their joint front: the points that no point of any run dominates."""

    def __init__(self, runs: Sequence[Run]) -> None:
        directories = [run.directory.resolve() for run in runs]
        for run, directory in zip(runs, directories, strict=True):
            if directories.count(directory) > 1:
                raise InputError(f"The run {run.location} is given twice. Give each run once.")
        self.runs = dict(zip(_create_labels(runs), runs, strict=True))
        self.objective = runs[0].objective
        self.fronts = {
            label: compute_front(run.points, self.objective) for label, run in self.runs.items()
        }
        candidates = (point for front in self.fronts.values() for point in front)
        self._joint_front = set(map(self._get_values, compute_front(candidates, self.objective)))
        """The values of the joint front, so that no run loses a tie to another."""

    def list_points(self, *, every: bool = False) -> list[tuple[str, Point]]:
        """Return each run's listed points with its label, smallest first."""
        labelled = [
            (label, point)
            for label, run in self.runs.items()
            for point in select_listed_points(
                run.points, [*run.list_points(every=every), *self.fronts[label]], run.objective
            )
        ]
        return sorted(labelled, key=lambda pair: self.objective.get_size(pair[1]))

    def build_rows(self, *, every: bool = False) -> list[dict[str, Any]]:
        """Return the rows that `lottery front --json` prints for several runs."""
        rows = {
            (label, row["ticket"]): row
            for label, run in self.runs.items()
            for row in run.rows(every=True)
        }
        return [
            rows[label, point.ticket] | {"on_joint_front": self._is_on_joint_front(point)}
            for label, point in self.list_points(every=every)
        ]

    def format_table(self, *, every: bool = False) -> list[str]:
        """Return the lines of one table of all runs, and of its legend."""
        objective = self.objective
        rows = [("run", "ticket", objective.size, "val", "test", "95% interval", "")]
        for label, point in self.list_points(every=every):
            marks = ["*" * self._is_on_joint_front(point), point.control, find_defect(point).label]
            rows.append(
                (
                    escape_unprintable(label),
                    point.ticket,
                    f"{objective.get_size(point):,}",
                    *format_scores(point, objective),
                    " ".join(filter(None, [*marks, "dense" * point.is_dense])),
                )
            )
        lines = [*format_columns(rows, "<<>>>><", gap=1), ""]
        lines.append(f"val and test are {objective.metric_name}.")
        lines.append("* marks the joint front: no point of any run dominates it.")
        for label, run in self.runs.items():
            joint_count = sum(map(self._is_on_joint_front, self.fronts[label]))
            point_count = pluralize(len(run.points), "point")
            lines.append(
                f"{escape_unprintable(label)}: {point_count}, {joint_count} of them on it."
            )
        for warning in self.list_warnings():
            lines += textwrap.wrap(f"Warning: {escape_unprintable(warning)}", 79)
        return lines

    def list_warnings(self) -> list[str]:
        """Return a sentence for each run whose scores are not comparable with the first run's."""
        (first_label, first), *others = self.runs.items()
        warnings = []
        for label, run in others:
            if difference := _describe_val_difference(first, run):
                warnings.append(f"The validation images of {first_label} and {label} {difference}")
            if self.objective.limits and run.objective.limits != self.objective.limits:
                warnings.append(f"{label} is compared within the limits of {first_label}.")
            if run.objective.model_dump() != self.objective.model_dump():
                warnings.append(
                    f"{label} searched for {run.objective.metric} and {run.objective.size}, but is "
                    f"compared by {self.objective.metric} and {self.objective.size}."
                )
        return warnings

    def _is_on_joint_front(self, point: Point) -> bool:
        return not point.control and self._get_values(point) in self._joint_front

    def _get_values(self, point: Point) -> tuple[int, float]:
        return self.objective.get_size(point), self.objective.get_score(point)


def _create_labels(runs: Sequence[Run]) -> list[str]:
    """Return the shortest suffixes of the runs' paths that are all distinct."""
    paths = [PurePath(str(run.location)).parts for run in runs]
    for length in range(1, max(map(len, paths)) + 1):
        labels = [str(PurePath(*parts[-length:])) for parts in paths]
        if len(set(labels)) == len(labels):
            break
    return labels


def _describe_val_difference(first: Run, second: Run) -> str | None:
    """Return the end of a sentence on the validation images, or None if they are identical."""
    fingerprint, other = (run.manifest.fingerprints.get("target.data") for run in (first, second))
    if fingerprint and fingerprint == other:
        return None
    splits = [
        read_val_checksums(fetch_run_files(run.location, SPLITS_FILE)) for run in (first, second)
    ]
    if not all(splits):
        return "may differ: the data does, and a splits.json is unreadable."
    images: list[set[int] | set[str]] = [set(split.values()) for split in splits]
    if images[0] == images[1]:
        return None
    if 1 in (first.manifest.format, second.manifest.format):
        images = [set(split) for split in splits]  # Its checksums depend on the image size.
        if images[0] == images[1]:
            return "may differ: their names are equal, but their resized pixels are not."
    return (
        f"differ, so their scores are not comparable: they have {len(images[0]):,} and "
        f"{len(images[1]):,}, and share {len(images[0] & images[1]):,}."
    )
