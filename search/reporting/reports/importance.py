"""The result of `lottery importance`."""

import textwrap
from collections.abc import Mapping

from search.analysis.importance import Importance
from search.formatting import escape_unprintable, format_columns
from search.spec.objective import Objective

_MIN_TRIALS_PER_VALUE = 3


def print_importances(importances: Mapping[str, Importance], objective: Objective) -> None:
    if any(entry.effects for entry in importances.values()):
        print(*_format_importance_table(importances), "", sep="\n")
        print(f"Gains are in points of validation {objective.metric_name}, at equal size.")
    if "keep_ratio" in importances:
        print("keep_ratio only sets the size, so it is not ranked.")
    for warning in list_importance_warnings(importances):
        print(textwrap.fill(warning, 79))


def list_importance_warnings(importances: Mapping[str, Importance]) -> list[str]:
    """Return a sentence for each way in which the trials are too few."""
    trial_counts = {name: [e.trials for e in entry.effects] for name, entry in importances.items()}
    trial_counts.pop("keep_ratio", None)
    if not trial_counts:
        return ["No setting is ranked, as the search varies none."]
    warnings = []
    if names := [name for name, counts in trial_counts.items() if not counts]:
        warnings.append(f"Too few trials compare the values of {', '.join(names)}.")
    if names := [n for n, c in trial_counts.items() if c and min(c) < _MIN_TRIALS_PER_VALUE]:
        warnings.append(
            f"Fewer than {_MIN_TRIALS_PER_VALUE} trials used some value of {', '.join(names)}. "
            "Its gain may be noise, or be due to settings that changed with it."
        )
    return warnings


def _format_importance_table(importances: Mapping[str, Importance]) -> list[str]:
    """Return a header, and a line for each value of each setting that was compared."""
    rows = [("setting", "importance", "value", "gain", "trials")]
    for name, entry in importances.items():
        heading = name, f"{entry.importance:.0%}"
        for effect in sorted(entry.effects, key=lambda effect: -effect.gain):
            value, gain = escape_unprintable(effect.value), f"{100 * effect.gain:+.2f}"
            rows.append((*heading, value, gain, f"{effect.trials:,}"))
            heading = "", ""
    return format_columns(rows, "<><>>")
