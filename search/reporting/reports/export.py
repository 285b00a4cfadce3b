"""The result of `lottery export`."""

from typing import TYPE_CHECKING

from lottery.metrics import get_test_fields
from search.analysis.tables import describe_defect
from search.formatting import escape_unprintable, format_columns, format_interval, pluralize
from search.spec.objective import Objective

if TYPE_CHECKING:
    from lottery.export import ExportReport


def print_export_report(report: ExportReport, objective: Objective) -> None:
    paths = " and ".join(escape_unprintable(str(path)) for path in report.files)
    print(f"Wrote ticket {report.card.ticket} to {paths}.\n")
    print(*_format_cost_table(report), "", sep="\n")
    if report.scratch_bytes is not None:
        print(f"It needs {report.scratch_bytes:,} bytes of scratch memory.")
    elif report.loss is None and 2 * report.own.macs <= report.dense.macs:  # Else C is no faster.
        print("This runtime multiplies by zeros too. For speed, export to .c.")
    figures = report.card.figures
    if footprint := report.footprint:
        print(
            f"On a Cortex-M it takes at most {footprint.ram_bytes:,} bytes of RAM, with the image "
            f"and the stack, and {footprint.flash_bytes:,} bytes of flash."
        )
    elif report.scratch_bytes is not None and figures.ram_bytes and figures.flash_bytes:
        print(
            f"This file uses floats. For a microcontroller add --int8, which takes at most "
            f"{figures.ram_bytes:,} bytes of RAM and {figures.flash_bytes:,} bytes of flash."
        )
    print(f"Its logits are within {report.difference:.2g} of PyTorch's.")
    if report.loss is not None:
        print(f"On validation data, int8 loses {max(0, 100 * report.loss):.2f} points.")
    print(_describe_distribution_test(report))
    print(*_format_test_scores(report, objective), sep="\n")
    if defect := describe_defect(report.card.figures):
        print(f"Warning: this ticket is not recommended. {defect}")


def _describe_distribution_test(report: ExportReport) -> str:
    if report.card.temperature is None:
        return "It has no calibration and no out-of-distribution test. --data fits both."
    if not (report.has_distribution_test and (test := report.card.distribution_test)):
        return "Its probabilities are calibrated. It has no out-of-distribution test."
    return (
        "Its probabilities are calibrated. Its out-of-distribution test adds "
        f"{test.parameter_count:,} values and multiply-adds to the counts above."
    )


def _format_test_scores(report: ExportReport, objective: Objective) -> list[str]:
    """Return a line for the objective's metric, and then one for the other metric."""
    figures, origin, lines = report.card.with_float_figures().figures, "on record", []
    if report.test:
        figures, origin = figures.model_copy(update=get_test_fields(report.test)), "of the file"
    for metric in dict.fromkeys([objective.metric, "balanced_accuracy", "accuracy"]):
        score, interval = figures.get_test_score(metric)
        details = [f"95% interval {format_interval(interval)}"] if interval else []
        details += [pluralize(figures.test_images, "image")] if figures.test_images else []
        suffix = f" ({', '.join(details)})" if details else ""
        lines.append(f"Test {metric.replace('_', ' ')} {origin}: {score:.2%}{suffix}.")
    return lines


def _format_cost_table(report: ExportReport) -> list[str]:
    exported, dense = report.own, report.dense
    size_label = "bytes" if report.scratch_bytes is None else "bytes, compiled"
    costs = (
        (size_label, ",", exported.bytes, dense.bytes),
        ("non-zeros", ",", exported.nonzero, dense.nonzero),
        ("multiply-adds", ",", exported.macs, dense.macs),
        ("ms an image, one core", ".3f", 1000 * exported.seconds, 1000 * dense.seconds),
    )
    rows = [("", "this export", "dense", "gain")]
    for label, style, cost, dense_cost in costs:
        gain = dense_cost / max(cost, 1e-9)
        rows.append((label, format(cost, style), format(dense_cost, style), f"{gain:,.1f}x"))
    rows.append(("run by", exported.runtime, dense.runtime, ""))
    return format_columns(rows, "<>>>", 3)
