"""Formatting points as text tables and as CSV."""

import csv
import io
import textwrap
from collections.abc import Container, Mapping, Sequence
from typing import Any

from lottery.metrics import LIMITED_COSTS
from lottery.tickets import Figures
from search.analysis.front import find_reference
from search.analysis.points import Point
from search.analysis.recommendation import Defect, find_defect
from search.analysis.replicates import ReplicateGroup
from search.analysis.shortfall import describe_limits
from search.formatting import format_columns, format_interval, pluralize
from search.spec.objective import Objective


def format_front_table(
    listed: Sequence[Point],
    recommended: Point | None,
    objective: Objective,
    *,
    missing: Container[str] = (),
    rounds: bool = False,
) -> list[str]:
    """Return a header and a line for each of `listed`, which includes the reference.

    `missing` holds the tickets whose files should exist and do not.
    """
    reference = find_reference(listed, objective) or listed[-1]
    dense_size = objective.get_size(reference)
    limited = {n: cost for n, cost in LIMITED_COSTS.items() if cost in objective.limits.by_cost}
    # The limited costs replace two columns, so that the table fits in 80 columns.
    position = ["trial", "round"] if rounds else ["trial"] * (not limited)
    limited = {name: cost for name, cost in limited.items() if cost != objective.size}
    costs = [objective.size, *(limited or ["smaller"])]
    rows = [("ticket", *position, *costs, "val", "test", "95% interval", "")]
    for point in listed:
        defect = find_defect(point)
        roles = ["recommended"] * (point == recommended and not defect)
        roles += ["baseline"] * point.is_baseline
        marks = [
            point.control or " ".join(roles),
            "reference" * (point == reference and point.is_dense and not point.is_baseline),
            "over limits" * (not objective.meets_limits(point)),
            defect.label,
            "missing" * (point.ticket in missing),
        ]
        first_mark, *other_marks = [mark for mark in marks if mark] or [""]
        compression = dense_size / max(1, objective.get_size(point))
        rows.append(
            (
                point.ticket,
                *(str(getattr(point, name)) for name in position),
                f"{objective.get_size(point):,}",
                *(
                    [_format_rounded_cost(getattr(point, cost)) for cost in limited.values()]
                    or [f"{compression:,.{1 if compression < 10 else 0}f}x"]
                ),
                *format_scores(point, objective),
                first_mark,
            )
        )
        # Further marks go below the first, so that the table fits in 80 columns.
        rows += [(*[""] * (len(rows[0]) - 1), mark) for mark in other_marks]
    return format_columns(rows, f"<{'>' * (len(rows[0]) - 2)}<", gap=1)


def format_scores(point: Point, objective: Objective) -> tuple[str, str, str]:
    """Return the cells of the validation score, the test score and the test score's interval."""
    test_score, interval = point.get_test_score(objective.metric)
    interval_cell = format_interval(interval) if interval else "-"
    return f"{objective.get_score(point):.2%}", f"{test_score:.2%}", interval_cell


def format_legend(points: Sequence[Point], recommended: Point, objective: Objective) -> list[str]:
    """Return the lines that explain a front table of `points`."""
    scores = f"val and test are {objective.metric_name}"
    if point := next((point for point in points if not point.is_legacy), None):
        lines = [
            f"{scores} on {point.val_images:,} and {point.test_images:,} images.",
            f"The smallest test class has {pluralize(point.test_min_class_images or 0, 'image')}.",
        ]
    else:
        lines = [f"{scores} on validation and test data."]
    if objective.limits:
        limits = f"The front is within {describe_limits(objective.limits)}."
        lines += textwrap.wrap(limits + " Its scores are for int8." * recommended.is_int8, 79)
    elif recommended.ram_bytes and recommended.flash_bytes:
        ram, flash = map(_format_rounded_cost, (recommended.ram_bytes, recommended.flash_bytes))
        lines.append(f"As int8 C, {recommended.ticket} takes {ram}B of RAM and {flash}B of flash.")
    if not find_defect(recommended):
        return [
            *lines,
            "The recommended ticket is the smallest that val cannot tell from the best.",
        ]
    return [
        *lines,
        f"No ticket is recommended. By default, `export` writes {recommended.ticket}.",
        *textwrap.wrap(describe_defect(recommended), 79),
    ]


def describe_defect(figures: Figures) -> str:
    """Return a sentence on why a ticket is not recommended, with a remedy, or an empty string."""
    return {
        Defect.NONE: "",
        Defect.MISSES_A_CLASS: "It misses a class: no validation image of that class is labelled "
        "correctly. `lottery evaluate` lists the classes; add images of the weakest.",
        Defect.AT_CHANCE: "It is at chance: validation cannot tell it from guessing. Check the "
        "labels, add images to the smallest classes, or search for longer.",
    }[find_defect(figures)]


def format_backbones(listed: Sequence[Point]) -> list[str]:
    """Return a line for each backbone with its tickets, or nothing for a search of one network."""
    tickets: dict[str, list[str]] = {}
    for point in listed:
        if "recovery" in point.params:
            depth = f", depth {point.params.get('depth_ratio', 1):g}"
            channels = ", fewer channels" * point.has_fewer_channels
            label = f"{point.network} at {point.image_size} pixels{depth}{channels}"
            tickets.setdefault(label, []).append(point.ticket)
    return [
        line
        for label, names in tickets.items()
        for line in textwrap.wrap(f"{label}: {', '.join(names)}", 79, subsequent_indent="  ")
    ]


def subsample_points(
    listed: Sequence[Point], recommended: Point, objective: Objective, max_count: int
) -> list[Point]:
    """Return evenly spaced points of `listed`, always with `recommended` and the reference."""
    if len(listed) <= max_count:
        return list(listed)
    required = [recommended, find_reference(listed, objective)]
    spaced = listed[:: -(-len(listed) // max(1, max_count - len(required)))]
    return [point for point in listed if point in required or point in spaced]


def format_means_table(groups: Sequence[ReplicateGroup], objective: Objective) -> list[str]:
    """Return a line for each group, with each setting's label once above its rounds."""
    score_fields = {split: f"{split}_{objective.metric}" for split in ("val", "test")}
    if any(group.has_source for group in groups):
        score_fields["source"] = "source_accuracy"
    cost_fields = list(dict.fromkeys(["trainable", "nonzero", objective.size]))
    rows = [("round", "kept", "n", *cost_fields, *score_fields)]
    for group in groups:
        first = group.points[0]
        costs = (f"{group.get_mean_and_std(field)[0]:,.0f}" for field in cost_fields)
        scores = (_format_mean(*group.get_mean_and_std(field)) for field in score_fields.values())
        position = str(first.round), f"{first.keep_ratio:.2%}", str(len(group.points))
        rows.append((*position, *costs, *scores))
    header, *body = format_columns(rows, ">" * len(rows[0]))
    lines, previous_label = [header], ""
    for group, line in zip(groups, body, strict=True):
        lines += [line] if group.label == previous_label else [group.label, line]
        previous_label = group.label
    lines += ["", f"val and test are {objective.metric_name}."]
    return [*lines, "Scores are in percent: the mean ± the standard deviation of n replicates."]


def format_csv(rows: Sequence[Mapping[str, Any]], exclude: Container[str] = ()) -> str:
    """Return `rows` as CSV, with a column for each setting and for each bound of an interval."""
    flat_rows, output = [_flatten_row(row) for row in rows], io.StringIO()
    names = dict.fromkeys(name for row in flat_rows for name in row)
    if columns := [name for name in names if name not in exclude]:
        writer = csv.DictWriter(output, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(flat_rows)
    return output.getvalue()


def _format_rounded_cost(cost: int | None) -> str:
    """Return `cost` in thousands or in millions, rounded up."""
    if cost is None:
        return "-"
    return f"{-(-cost // 1000)}k" if cost < 999_000 else f"{-(-cost // 100_000) / 10:.1f}M"


def _flatten_row(row: Mapping[str, Any]) -> dict[str, Any]:
    scalars, bounds = {}, {}
    for key, value in row.items():
        if key.endswith("_interval"):
            prefix = key.removesuffix("_interval")
            bounds[f"{prefix}_low"], bounds[f"{prefix}_high"] = value or (None, None)
        elif key == "run" and value.lstrip().startswith(tuple("=+-@")):
            scalars[key] = f"./{value}"  # A spreadsheet would evaluate it as a formula.
        elif key != "params":
            scalars[key] = value
    return {**scalars, **bounds, **row["params"]}


def _format_mean(mean: float | None, deviation: float | None) -> str:
    if mean is None:
        return "-"
    return f"{100 * mean:.2f}" + ("" if deviation is None else f" ± {100 * deviation:5.2f}")
