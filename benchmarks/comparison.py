"""Compare how soon lottery-search and the peer reach a front, in turn and with cold caches."""

import json
import math
import statistics
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.harness import workload
from benchmarks.harness.measurement import Measurement, run_peer, run_product
from lottery.data import list_data
from search.formatting import format_columns
from search.spec.schema import Budget

IMAGE_COUNTS = {"train": 200, "val": 80, "test": 80}
"""Images per class. A subset lets the peer finish several trials on two cores."""
CPU_SECONDS, GPU_SECONDS = (600, 120), (75, 55)
"""The default time budgets of the peer and of lottery-search."""
TARGET_FRACTION = 0.99
"""The target hypervolume, as a fraction of the peer's final one."""
NONZERO_LIMITS = (math.inf, 100_000, 30_000)

Curve = list[tuple[float, float]]


@dataclass(frozen=True)
class Comparison:
    peer: Measurement
    product: Measurement
    class_count: int

    def compute_curve(self, measurement: Measurement) -> Curve:
        return measurement.compute_curve(self.class_count)

    @property
    def target_hypervolume(self) -> float:
        return TARGET_FRACTION * self.compute_curve(self.peer)[-1][1]

    def get_time_to_target(self, measurement: Measurement) -> float:
        """Return the seconds until the target hypervolume, or infinity if it was not reached."""
        curve, target = self.compute_curve(measurement), self.target_hypervolume
        return next((seconds for seconds, volume in curve if volume >= target), math.inf)

    @property
    def speedup(self) -> float:
        return self.get_time_to_target(self.peer) / self.get_time_to_target(self.product)

    def format_column(self, measurement: Measurement) -> dict[str, str]:
        seconds = self.get_time_to_target(measurement)
        column = {
            "seconds in all": f"{measurement.seconds:.0f}",
            "in training steps": f"{measurement.training_fraction:.0%}",
            "networks measured": f"{len(measurement.points)}",
            "final hypervolume": f"{self.compute_curve(measurement)[-1][1]:.3f}",
            f"seconds to {TARGET_FRACTION:.0%} of the peer's": (
                f"{seconds:.0f}" if seconds < math.inf else "not reached"
            ),
        }
        for limit in NONZERO_LIMITS:
            best = measurement.select_best_point(limit)
            label = "best on validation" if limit == math.inf else f"within {limit:,} non-zeros"
            column[label] = (
                f"{best.val_accuracy:.1%}, {best.test_accuracy:.1%}, {best.nonzero:,}"
                if best
                else "none"
            )
        return column


def print_summary(comparisons: list[Comparison]) -> None:
    for seed, comparison in enumerate(comparisons):
        peer, product = map(comparison.format_column, (comparison.peer, comparison.product))
        lines = [(f"seed {seed}", "peer", "lottery-search")]
        lines += [(label, peer[label], product[label]) for label in peer]
        print("", *format_columns(lines, "<>>"), sep="\n")
    speedups = [comparison.speedup for comparison in comparisons]
    print(
        "\nA network's cell has its validation accuracy, test accuracy and non-zeros.\n"
        f"Times sooner: {statistics.median(speedups):.1f}, the median of "
        f"{', '.join(f'{speedup:.1f}' for speedup in speedups)}. 0 means not reached."
    )


def plot_hypervolumes(comparisons: list[Comparison], path: Path) -> None:
    figure = Figure((max(5, 3.4 * len(comparisons)), 3.2), layout="constrained")
    panels = figure.subplots(1, len(comparisons), sharey=True, squeeze=False)[0]
    for seed, (comparison, panel) in enumerate(zip(comparisons, panels, strict=True)):
        for label, measurement in (
            ("lottery-search", comparison.product),
            ("plain Ray Tune", comparison.peer),
        ):
            curve = comparison.compute_curve(measurement)
            seconds, volumes = zip((0, 0), *curve, (measurement.seconds, curve[-1][1]), strict=True)
            panel.step(seconds, volumes, where="post", label=label)
        panel.axhline(
            comparison.target_hypervolume,
            color="grey",
            linestyle=":",
            label="99% of the peer's final value",
        )
        panel.set(title=f"seed {seed}", xlabel="seconds, with start-up", xlim=0, ylim=(0, 1))
    panels[0].set(ylabel="hypervolume")
    panels[0].legend(loc="lower right", fontsize="small")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = workload.create_parser(__doc__)
    parser.add_argument(
        "--seconds",
        nargs=2,
        type=int,
        default=GPU_SECONDS if torch.cuda.is_available() else CPU_SECONDS,
        metavar=("PEER", "PRODUCT"),
        help="the time budgets, with start-up",
    )
    options = parser.parse_args()
    data = workload.copy_subset(options.data, options.out / "images", IMAGE_COUNTS)
    spec, class_count = workload.build_spec(data, options.set), len(list_data(data).classes)
    workload.compile_kernels()
    sides = {"peer": run_peer, "lottery-search": run_product}

    comparisons = []
    for seed in range(1 if options.short else 3):
        measurements = []
        for (name, run), seconds in zip(sides.items(), options.seconds, strict=True):
            print(f"\nSeed {seed}: {name}, for {seconds} s.")
            budgeted = spec.model_copy(update={"seed": seed, "budget": Budget(time=f"{seconds}s")})
            path = workload.write_spec(budgeted, options.out / f"seed-{seed}" / name)
            measurement = run(path)
            path.with_name("measurement.json").write_text(json.dumps(asdict(measurement)))
            if not measurement.points:
                sys.exit(f"{name} measured no network in {seconds} s. Increase --seconds.")
            measurements.append(measurement)
        comparisons.append(Comparison(measurements[0], measurements[1], class_count))
        print_summary(comparisons)
        plot_hypervolumes(comparisons, options.out / "hypervolume.png")
    print(f"Plot: {options.out / 'hypervolume.png'}")


if __name__ == "__main__":
    main()
