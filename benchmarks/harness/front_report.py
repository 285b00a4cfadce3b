"""The files that publish a run: its spec, its front, and a plot beside the frozen baseline."""

import csv
from pathlib import Path

import tomli_w
from matplotlib import ticker
from matplotlib.figure import Figure

from search import Run
from search.reporting.plots import BLUE, RED
from search.run_layout import FRONT_CSV, SPEC_FILE


def write_report(run: Run, baseline: tuple[int, float], directory: Path) -> None:
    """Write the files to `directory`. `baseline` has the non-zeros and the test accuracy."""
    directory.mkdir(parents=True, exist_ok=True)
    spec = run.manifest.spec
    target = {key: value for key, value in spec["target"].items() if key != "data"}
    header = "# Give the images with --set target.data=DIRECTORY.\n\n"
    (directory / SPEC_FILE).write_text(header + tomli_w.dumps(spec | {"target": target}), "utf-8")

    with (run.directory / FRONT_CSV).open(encoding="utf-8", newline="") as source:
        rows = list(csv.DictReader(source))
    with (directory / FRONT_CSV).open("w", encoding="utf-8", newline="") as output:
        columns = [name for name in rows[0] if name != "file"]
        writer = csv.DictWriter(output, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    plot_front(run, baseline, directory.name).savefig(directory / "front.png", dpi=110)


def plot_front(run: Run, baseline: tuple[int, float], data_name: str) -> Figure:
    figure = Figure((7.2, 4), layout="constrained")
    axes, recommended = figure.subplots(), run.pick()
    sizes = [point.nonzero for point in run.front]
    scores, intervals = zip(*(p.get_test_score("accuracy") for p in run.front), strict=True)
    lows, highs = zip(*intervals, strict=True)
    axes.vlines(sizes, lows, highs, BLUE, alpha=0.35)
    axes.plot(sizes, scores, "o-", color=BLUE, ms=5, label="the front, with 95% intervals")
    axes.axhline(baseline[1], color="black", ls="--", lw=0.8)
    for name, (size, score), marker, marker_size, colour in (
        ("recommended", (recommended.nonzero, recommended.test_accuracy), "*", 17, RED),
        ("frozen MobileNetV3-large", baseline, "s", 7, "black"),
    ):
        label = f"{name}: {score:.1%} with {size:,}"
        axes.plot(size, score, marker, ms=marker_size, color=colour, label=label)
    axes.set(xscale="log", xlabel="non-zero parameters", ylabel="test accuracy")
    axes.set_title(f"{data_name}: the tickets that validation data selects", parse_math=False)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(steps=(1, 2, 5, 10)))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    return figure
