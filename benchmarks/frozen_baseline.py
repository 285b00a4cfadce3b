"""Compare a default search with a frozen pretrained network, and write its spec, front and plot.

The baseline is logistic regression on the standardized features of MobileNetV3-large at 160 pixels,
on the search's own splits. Each data set gets one search with cold caches. A default search does
not depend on its time budget, so the row of a shorter budget uses the points reached by then.
"""

import argparse
import math
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import tomli_w

from benchmarks.harness import workload
from benchmarks.harness.front_report import write_report
from benchmarks.harness.frozen_network import fit_baseline
from benchmarks.harness.measurement import run_product
from search import Run
from search.analysis.points import Point
from search.formatting import format_columns
from search.run_layout import is_run_directory

SMALL_NONZERO = 100_000
PAPER_NONZERO = 406_495
"""The size of the paper's smallest ticket."""
EARLY_FRACTION = 0.2
"""The shorter budget, as a fraction of the whole."""
_BASELINE_LABEL = "frozen baseline"

type Column = dict[str, tuple[int, float]]
"""The non-zeros and the test accuracy, by row label."""


def run_search(data: Path, directory: Path, seconds: int) -> tuple[Run, list[Point]]:
    """Run a default search, and return it with the points of the shorter budget."""
    table = {"target": {"data": str(data.resolve())}, "budget": {"time": f"{seconds}s"}}
    spec_path = workload.clear_directory(directory) / "spec.toml"
    spec_path.write_text(tomli_w.dumps(table), "utf-8")
    workload.compile_kernels()
    timed_points, run = run_product(spec_path).points, Run(directory / "run")
    pairs = zip(run.points, timed_points, strict=True)
    return run, [point for point, timed in pairs if timed.seconds <= EARLY_FRACTION * seconds]


def select_rows(run: Run, early_points: list[Point], early_seconds: float) -> Column:
    """Return the rows that the run has a point for."""

    def select_best(points: Iterable[Point], max_nonzero: float) -> Point | None:
        eligible = (point for point in points if point.nonzero <= max_nonzero)
        return max(eligible, key=lambda p: (run.objective.get_score(p), -p.nonzero), default=None)

    early_label = f"after {early_seconds:g} s, within {PAPER_NONZERO:,}"
    rows = {
        "recommended": run.pick(),
        "best on validation": select_best(run.points, math.inf),
        f"the same, within {SMALL_NONZERO:,}": select_best(run.points, SMALL_NONZERO),
        early_label: select_best(early_points, PAPER_NONZERO),
    }
    return {label: (p.nonzero, p.test_accuracy) for label, p in rows.items() if p}


def print_table(columns: dict[str, Column]) -> None:
    lines = [("test accuracy (non-zeros)", *columns, "mean", "points ahead")]
    baseline_mean = fmean(column[_BASELINE_LABEL][1] for column in columns.values())
    for label in dict.fromkeys(label for column in columns.values() for label in column):
        row = [column.get(label) for column in columns.values()]
        cells = [f"{result[1]:.1%} ({result[0]:,})" if result else "none" for result in row]
        mean = fmean(result[1] for result in row if result)
        summary = (f"{mean:.1%}", f"{100 * (mean - baseline_mean):+.1f}") if all(row) else ("", "")
        lines.append((label, *cells, *summary))
    print("", *format_columns(lines, "<" + ">" * (len(lines[0]) - 1)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sources", nargs="+", type=Path, metavar="DATA|RUN", help="images, or a finished search"
    )
    parser.add_argument(
        "--out", type=workload.claim_output_directory, default=workload.DEFAULT_OUTPUT_DIRECTORY
    )
    parser.add_argument("--seconds", type=int, default=600, help="the budget of each search")
    parser.add_argument(
        "--reports", type=Path, help="the parent of each set's report. Default: OUT/reports"
    )
    options = parser.parse_args()
    columns = {}
    for source in options.sources:
        if is_run_directory(source):
            run, early_points = Run(source), list[Point]()
        else:
            directory = options.out / "baseline" / source.resolve().name
            run, early_points = run_search(source, directory, options.seconds)
        data = Path(run.manifest.spec["target"]["data"])
        baseline = fit_baseline(data)
        result = baseline.nonzero, baseline.measure_test_accuracy()
        rows = select_rows(run, early_points, EARLY_FRACTION * options.seconds)
        columns[data.name] = {_BASELINE_LABEL: result} | rows
        report_directory = (options.reports or options.out / "reports") / data.name
        write_report(run, result, report_directory)
        print(f"Wrote spec.toml, front.csv and front.png to {report_directory}.")
        print_table(columns)


if __name__ == "__main__":
    main()
