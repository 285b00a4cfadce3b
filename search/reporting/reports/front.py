"""The results of `lottery front` and `lottery search`."""

import shlex
from typing import Any

from search.analysis import tables
from search.analysis.replicates import group_replicates
from search.formatting import escape_unprintable, get_program_name
from search.runs.comparison import Comparison
from search.runs.run import Run
from search.spec.schema import SearchSpec


def print_front(run: Run, *, all_points: bool = False) -> None:
    print(*run.format_front(every=all_points), sep="\n")


def print_comparison(comparison: Comparison, *, all_points: bool, means: bool) -> None:
    """Print the table of one run or of several. The means have a table for each run."""
    first, *others = comparison.runs.values()
    if means:
        for label, run in comparison.runs.items():
            if others:
                print("\n" * (run is not first) + f"Run {escape_unprintable(label)}")
            _print_means(run)
    elif others:
        print(*comparison.format_table(every=all_points), sep="\n")
    else:
        print_front(first, all_points=all_points)


def build_front_rows(
    comparison: Comparison, *, all_points: bool, means: bool
) -> list[dict[str, Any]]:
    runs = list(comparison.runs.values())
    if means:
        return [{"run": str(r.location)} | g.row for r in runs for g in group_replicates(r.points)]
    return comparison.build_rows(every=all_points) if runs[1:] else runs[0].rows(every=all_points)


def _print_means(run: Run) -> None:
    if not run.points:
        print(run)
        return
    print(*tables.format_means_table(group_replicates(run.points), run.objective), sep="\n")


def print_next_steps(run: Run) -> None:
    directory, name = str(run.location), run.directory.resolve().name
    if not run.front:
        print()
    elif run.objective.limits.requires_int8:
        print("\nTo export it as the int8 C that meets the limits:")
        _print_command("export", directory, "--out", f"{name}.c", "--int8")
    else:
        print("\nTo export it, as .onnx, .safetensors or, for speed, .c:")
        _print_command("export", directory, "--out", f"{name}.onnx")
    print("To see every point, the curves, and which settings mattered:")
    _print_command("board", directory)
    if SearchSpec(**run.manifest.spec["search"]).is_experiment:
        print(f"To compare settings and controls, as {run.location / 'means.png'} does:")
        _print_command("front", directory, "--means")


def _print_command(*arguments: str) -> None:
    print(f"  {shlex.join([get_program_name(), *arguments])}")
