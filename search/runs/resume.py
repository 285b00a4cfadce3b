"""Validating that a spec and its data are compatible with the run that they resume."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from lottery.data import Dataset
from lottery.errors import InputError
from search.runs.manifest import Manifest
from search.runs.splits_file import describe_changes
from search.spec.schema import Spec, flatten_table

_MUTABLE_TABLES = ("budget", "cluster", "space")


class IncompatibleRunError(InputError):
    """The spec, the data or the starting weights differ from those of a stored run."""

    summary = ""
    """The differences, without the advice for a resumed search."""


def adopt_stored_schedule(spec: Spec, manifest: Manifest, run_directory: Path) -> Spec:
    """Return `spec` with the run's fitted schedule. Raise `InputError` for any other difference."""
    stored_spec = Spec.model_validate(manifest.spec)
    for role, (data, recipe) in stored_spec.tasks.items():
        # A search over backbones fits no schedule: its trials choose theirs.
        if role in spec.tasks and data.size and not stored_spec.has_backbone_dimensions:
            spec = spec.with_schedule(role, data.size, recipe.epochs, recipe.batch)
    if bool(spec.source) != bool(stored_spec.source):
        _refuse_differences(
            run_directory, [f"[source] was {'added' if spec.source else 'removed'}"]
        )
    old_values, new_values = (dict(flatten_table(s.to_table())) for s in (stored_spec, spec))
    differences = [
        f"{key} was {_format_value(old_values, key)} and is now {_format_value(new_values, key)}"
        for key in old_values | new_values
        # Paths may change: `validate_same_content` compares what the files hold.
        if not key.startswith(_MUTABLE_TABLES) and key not in manifest.fingerprints
        if old_values.get(key) != new_values.get(key)
    ]
    _refuse_differences(run_directory, differences)
    return spec


def validate_same_content(
    fingerprints: Mapping[str, str],
    data: Mapping[str, Dataset],
    manifest: Manifest,
    run_directory: Path,
) -> None:
    """Raise `InputError` if the data or the starting weights differ from the run's."""
    differences = []
    for key, fingerprint in fingerprints.items():
        if fingerprint != manifest.fingerprints[key]:
            role = key.removesuffix(".data")
            changes = describe_changes(run_directory, role, data[role]) if role in data else []
            details = f" ({'; '.join(changes)})" if changes else ""
            differences.append(f"the content of {key} has changed{details}")
    hint = ""
    if fingerprints.get("target.data") != manifest.fingerprints.get("target.data"):
        hint = (
            " To update the run's ticket for new images or classes, add --from "
            f"{shlex.quote(str(run_directory))} as well."
        )
    _refuse_differences(run_directory, differences, hint)


def _format_value(values: Mapping[str, object], key: str) -> str:
    return repr(values[key]) if key in values else "omitted"


def _refuse_differences(run_directory: Path, differences: list[str], hint: str = "") -> None:
    if summary := "; ".join(differences):
        error = IncompatibleRunError(
            f"{run_directory} holds another search: {summary}. Only the budget, the space and the "
            f"cluster may change. Revert the change, or give --out a new directory.{hint}"
        )
        error.summary = summary
        raise error
