"""`lottery front`: print the points of a run, or compare those of several."""

from typing import Annotated

from typer import Option

from lottery.errors import InputError
from lottery.storage import write_outputs
from search.cli.arguments import JsonOption, RunsArgument, parse_plot_path
from search.cli.output import print_json, print_warnings
from search.reporting.png_metadata import PNG_SIGNATURE


def show_front(
    runs: RunsArgument,
    all_points: Annotated[bool, Option("--all", help="Every point, not only the front.")] = False,
    means: Annotated[
        bool,
        Option(
            "--means", help="Means and standard deviations of replicates, by setting and round."
        ),
    ] = False,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    plot: Annotated[
        str | None, Option(metavar="FILE", help="A .png file for a plot of every run's front.")
    ] = None,
) -> None:
    """Show the tickets that are Pareto-optimal in validation score and size, or compare runs."""
    from search.analysis.tables import format_csv
    from search.reporting.reports.front import build_front_rows, print_comparison
    from search.runs.comparison import Comparison
    from search.runs.run import Run

    if as_json and as_csv:
        raise InputError("Give --json or --csv, not both.")
    if all_points and means:
        raise InputError("Give --all or --means, not both. The means include every point.")
    plot_path = parse_plot_path(plot, "--plot")
    comparison = Comparison([Run(run) for run in runs])
    print_warnings(problem for run in comparison.runs.values() for problem in run.problems)
    if as_json or as_csv or means:  # The table of several runs includes these.
        print_warnings(comparison.list_warnings())
    if plot_path:
        from search.reporting.plots import plot_comparison

        write_outputs({plot_path: plot_comparison(comparison)}, "--plot", PNG_SIGNATURE)
    if not (as_json or as_csv):
        print_comparison(comparison, all_points=all_points, means=means)
        return
    rows = build_front_rows(comparison, all_points=all_points, means=means)
    if as_json:
        print_json(rows)
    else:  # The CSV of one run equals its `front.csv`, which holds no path.
        print(format_csv(rows, exclude={"run"} if len(runs) == 1 else ()), end="")
