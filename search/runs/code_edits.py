"""Resuming a run after the user's code has been edited."""

from collections.abc import Collection, Iterable
from pathlib import Path

from lottery.errors import InputError
from search.analysis.points import Point, TrialRecord
from search.run_layout import JOURNAL_FILE
from search.runs.journal import read_points
from search.runs.manifest import Manifest
from search.spec.schema import Spec
from search.spec.user_code import iter_references


def validate_code_edits(spec: Spec, stored: Manifest, run_directory: Path) -> list[str]:
    """Return the references whose code has changed since the run's previous invocation.

    Raise `InputError` if a point came from the earlier code, as both would have the same name.
    """
    keys = {
        reference: key
        for key, reference in iter_references(spec)
        if stored.code_digests.get(reference) not in (None, spec.user_code[reference].digest)
    }
    points = read_points(run_directory / JOURNAL_FILE) if keys else []
    if changes := [
        f"the code of {reference} ({key}) has changed"
        for reference, key in keys.items()
        if any(_depends_on_code(point, reference) for point in points)
    ]:
        raise InputError(
            f"{run_directory} holds another search: {'; '.join(changes)}. Revert the edit, give "
            "the edited code another name, or give --out a new directory: the stages that do not "
            "depend on it stay in the cache."
        )
    return list(keys)


def list_retriable_trials(
    trials: Iterable[TrialRecord], spec: Spec, edited: Collection[str]
) -> list[int]:
    """Return the numbers of the failed trials that use one of the `edited` references."""
    return [
        trial.number
        for trial in trials
        if trial.error and any(name in edited for name in (spec.model.name, *trial.params.values()))
    ]


def _depends_on_code(point: Point, reference: str) -> bool:
    return reference == point.network or (point.round > 0 and reference in point.params.values())
