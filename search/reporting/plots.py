"""Matplotlib plots of a run and of its data, as PNG bytes."""

import io
import logging
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from lottery.data import Split
from lottery.inference import Misclassification
from lottery.metrics import Score
from search.analysis.effects import Effect
from search.analysis.front import compute_front, find_reference
from search.analysis.points import Point, TicketDetails
from search.analysis.recommendation import find_defect, recommend_point
from search.analysis.replicates import ReplicateGroup
from search.formatting import escape_unprintable, format_assignments, pluralize
from search.reporting.png_metadata import PNG_METADATA
from search.runs.comparison import Comparison
from search.spec.objective import Objective

BLUE, ORANGE, GREY, RED = "#1f6fb4", "#e08214", "#9aa3ab", "#c0392b"
_DPI = 100
_MAX_SAMPLE_CLASSES = 40
_SAMPLES_PER_CLASS = 8
_ERRORS_PER_ROW, _MAX_PLOTTED_ERRORS = 4, 48
_MAX_ROW_LABELS = 60
_MAX_ANNOTATED_CLASSES = 20
"""Maximum number of classes for which the confusion matrix shows each cell's count."""
_MAX_PLOTTED_SETTINGS = 8
_CONTROL_LINE_STYLES = {None: "-", "scratch": ":", "reinit": ":", "random_mask": "--"}

logging.getLogger("matplotlib").setLevel(logging.ERROR)  # It logs each build of its font cache.


def plot_front(points: Sequence[Point], objective: Objective) -> bytes:
    points = [point for point in points if not point.control]
    front, recommended = compute_front(points, objective), recommend_point(points, objective)
    baseline = find_reference(points, objective) or front[-1]
    sizes, scores = np.array([(objective.get_size(p), objective.get_score(p)) for p in points]).T
    x, y = np.array([(objective.get_size(p), objective.get_score(p)) for p in front]).T
    error = 1.96 * np.array([objective.get_standard_error(point) for point in front])
    tests = (point.get_test_score(objective.metric) for point in front)
    test_scores = np.array([(score, *(interval or (score, score))) for score, interval in tests]).T
    # The worst points are drawn at the edge, or they would flatten the front.
    y_min = min(
        (y - error).min(), test_scores[1].min(), objective.get_score(baseline), np.median(scores)
    )
    y_max = max(np.minimum(y + error, 1).max(), test_scores[2].max())
    margin = max(0.08 * (y_max - y_min), 0.005)

    axes = _create_axes(
        f"The front among {pluralize(len(points), 'network')}", 5.2, left=0.12, bottom=1.05
    )
    is_clipped, edge = scores < y_min - margin / 2, np.full(len(scores), y_min - margin / 2)
    axes.plot(
        sizes[~is_clipped], scores[~is_clipped], ".", color=GREY, alpha=0.6, label="every network"
    )
    if is_clipped.any():
        axes.plot(
            sizes[is_clipped], edge[is_clipped], "v", color=GREY, ms=4, label="below this chart"
        )
    axes.vlines(x * 1.04, test_scores[1], test_scores[2], ORANGE, alpha=0.4)
    axes.plot(
        x * 1.04, test_scores[0], "D", color=ORANGE, ms=4, label="its test score, 95% interval"
    )
    axes.vlines(x, y - error, np.minimum(y + error, 1), BLUE, alpha=0.4)
    axes.plot(x, y, "o-", color=BLUE, ms=5, drawstyle="steps-post", label="front, 95% interval")
    axes.axhline(objective.get_score(baseline), color="black", ls="--", lw=0.8)
    for point, marker, size, colour, name in (
        (baseline, "s", 7, "black", "baseline" if baseline.is_baseline else "reference"),
        (recommended, "*", 16, RED, find_defect(recommended).label or "recommended"),
    ):
        position = objective.get_size(point), objective.get_score(point)
        label = f"{name}: {position[0]:,}, {position[1]:.1%}"
        axes.plot(*position, marker, ms=size, color=colour, label=label)
    axes.set_ylim(y_min - margin, y_max + margin)
    return _render_front(axes, sizes, objective, axes.get_legend_handles_labels()[0][::-1])


def plot_comparison(comparison: Comparison) -> bytes:
    """Plot the front of each run over its other points, with a colour for each run."""
    objective, handles, all_sizes, bounds = comparison.objective, [], [], []
    title = "The front of each run, with 95% intervals"
    axes = _create_axes(title, 5.2, left=0.12, bottom=1.05)
    for index, (label, run) in enumerate(comparison.runs.items()):
        points, front = [p for p in run.points if not p.control], comparison.fronts[label]
        sizes, colour = list(map(objective.get_size, points)), f"C{index}"
        axes.plot(sizes, list(map(objective.get_score, points)), ".", color=colour, alpha=0.3)
        x, y = ([get(p) for p in front] for get in (objective.get_size, objective.get_score))
        error = 1.96 * np.array([objective.get_standard_error(point) for point in front])
        low, high = y - error, np.minimum(y + error, 1)
        axes.vlines(x, low, high, colour, alpha=0.4)
        name = _format_label(label).replace("$", r"\$")
        handles += axes.plot(x, y, "o-", color=colour, ms=5, drawstyle="steps-post", label=name)
        all_sizes += sizes
        bounds += [*low, *high]
    warnings = comparison.list_warnings()
    if bounds:  # Points far below the fronts would flatten them. Warnings go under the fronts.
        margin = 0.01 + (0.25 if warnings else 0.05) * np.ptp(bounds)
        axes.set_ylim(min(bounds) - margin, max(bounds) + 0.01)
    if warnings:
        text = textwrap.fill(_replace_missing_glyphs(" ".join(warnings)), 90, max_lines=4)
        position: dict[str, Any] = {"transform": axes.transAxes, "ha": "right", "va": "bottom"}
        axes.text(0.99, 0.02, text, color=RED, size=9, parse_math=False, **position)
    return _render_front(axes, np.array(all_sizes or [1]), objective, handles)


def _render_front(
    axes: Axes, sizes: NDArray[Any], objective: Objective, handles: Sequence[Artist]
) -> bytes:
    """Add the scales and the legend of a plot of score over size, and render it."""
    axes.set(xscale="log", xlim=(sizes.min() / 1.4, sizes.max() * 1.4))
    axes.set(xlabel=objective.size_name, ylabel=f"validation {objective.metric_name}")
    axes.xaxis.set_major_locator(
        ticker.LogLocator(subs=(1, 2, 5) if np.ptp(np.log10(sizes)) < 4 else (1,))
    )
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend(
        handles=handles,
        loc="upper center",
        bbox_to_anchor=(0.47, -0.13),
        ncols=3,
        frameon=False,
        fontsize=9,
    )
    return _render_png(axes)


def plot_layer_density(details: TicketDetails, ticket: str) -> bytes:
    nonzero, sizes = np.array(list(details.layers.values())).T
    layer_count, fractions = len(sizes), nonzero / sizes
    height = 1.3 + 0.2 * min(layer_count, _MAX_ROW_LABELS)
    axes = _create_axes(f"Density by layer of recommended ticket {ticket}", height, left=0.28)
    bars = axes.barh(range(layer_count), fractions, color=BLUE)
    if layer_count <= _MAX_ROW_LABELS:
        labels = [f"{n:,} of {size:,}" for n, size in details.layers.values()]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    _set_row_labels(axes, [_format_label(name.removesuffix(".weight")) for name in details.layers])
    min_fraction = fractions[fractions > 0].min(initial=1) / 3
    axes.set(xscale="log", xlim=(min_fraction, min_fraction * (1 / min_fraction) ** 1.3))
    axes.set_xticks([10.0**-power for power in range(9) if 10.0**-power >= min_fraction])
    axes.xaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    axes.minorticks_off()
    axes.set_xlabel("weights that are not zero, from the first layer to the last")
    return _render_png(axes)


def plot_confusion(details: TicketDetails, classes: Sequence[str], ticket: str) -> bytes:
    class_count = len(classes)
    counts = Score.build_confusion_matrix(details.confusion, class_count)
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    height = 2 + 0.2 * np.clip(2 * class_count, 12, 36)
    axes = _create_axes(f"Test confusion matrix of recommended ticket {ticket}", height, left=0.3)
    # The square root makes rare errors visible.
    axes.imshow(fractions**0.5, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for true, predicted, image_count in (
        details.confusion if class_count <= _MAX_ANNOTATED_CLASSES else ()
    ):
        colour = "white" if fractions[true, predicted] > 0.4 else "black"
        axes.text(predicted, true, str(image_count), ha="center", va="center", color=colour, size=8)
    _set_row_labels(
        axes, [f"{_format_label(name)}  ({index})" for index, name in enumerate(classes)]
    )
    axes.set_xticks(range(0, class_count, -(-class_count // _MAX_ANNOTATED_CLASSES)))
    axes.set(xlabel="predicted class, by its number", ylabel="true class")
    return _render_png(axes)


def plot_effects(effects: Mapping[str, Sequence[Effect]], objective: Objective) -> bytes:
    names, gains = [], []
    for name, values in effects.items():
        names += [*(f"{name} = {e.value}  ({e.trials})" for e in values), ""]
        gains += [*(100 * effect.gain for effect in values), 0]
    axes = _create_axes(
        "Which settings mattered, most first", 1.5 + 0.2 * max(len(names), 6), left=0.33
    )
    if not effects:
        axes.text(0.3, 0.5, "This needs trials with different settings.", ha="center")
        axes.set_axis_off()
        return _render_png(axes)
    axes.barh(range(len(gains)), gains, color=[BLUE if gain > 0 else ORANGE for gain in gains])
    axes.axvline(0, color="black", lw=0.8)
    _set_row_labels(axes, names[:-1])
    axes.set_xlabel(f"points of validation {objective.metric_name} gained, at equal size")
    axes.set_ylabel("value  (trials with it)")
    return _render_png(axes)


def plot_means(groups: Sequence[ReplicateGroup], objective: Objective) -> bytes:
    """Plot replicate means, with a colour for each setting and a line style for each control."""
    by_setting: dict[str, list[float]] = {}
    series: dict[str, list[ReplicateGroup]] = {}
    for group in groups:
        series.setdefault(group.label, []).append(group)
        if group.points[0].round and not group.points[0].control:
            scores = by_setting.setdefault(format_assignments(group.settings), [])
            scores += map(objective.get_score, group.points)
    best_settings = sorted(by_setting, key=lambda name: -np.mean(by_setting[name]))[
        :_MAX_PLOTTED_SETTINGS
    ]
    colours = {name: f"C{n}" for n, name in enumerate(s for s in by_setting if s in best_settings)}
    panels = {f"val_{objective.metric}": f"validation {objective.metric_name}"}
    panels[f"test_{objective.metric}"] = f"test {objective.metric_name}"
    if any(group.has_source for group in groups):
        panels["source_accuracy"] = "test accuracy on the source"

    figure = Figure((8, 2.6 * len(panels) + 1.5), _DPI, layout="constrained")
    title_suffix = f", for the best {len(best_settings)} settings" * (
        len(best_settings) < len(by_setting)
    )
    figure.suptitle(f"Means and standard deviations of replicates{title_suffix}")
    panel_axes = figure.subplots(len(panels), sharex=True)
    for axes, (score, name) in zip(panel_axes, panels.items(), strict=True):
        for label, rounds in series.items():
            first, setting = rounds[0].points[0], format_assignments(rounds[0].settings)
            kept = [float(group.points[0].params["keep_ratio"]) for group in rounds]
            y, error = np.array([group.get_mean_and_std(score) for group in rounds], float).T
            line_style: dict[str, Any] = {"ls": _CONTROL_LINE_STYLES[first.control], "label": label}
            if not first.round and not np.isnan(y[0]):
                axes.errorbar(kept, y, error, fmt="s", color="black", ms=4, capsize=2)
                axes.axhline(y[0], color="black", lw=0.8, **line_style)
            elif first.round and setting in colours:
                axes.errorbar(
                    kept, y, error, color=colours[setting], marker=".", capsize=2, **line_style
                )
        axes.set(xscale="log", ylabel=name)
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    axes.minorticks_off()
    axes.invert_xaxis()
    axes.set_xlabel("weights kept, round by round")
    handles, labels = panel_axes[0].get_legend_handles_labels()
    column_count = 2 if max(map(len, labels)) < 55 else 1
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, fontsize=8)
    return _render_png(axes)


def plot_samples(train: Split, classes: Sequence[str]) -> bytes:
    class_count, (_, height, width, _) = min(len(classes), _MAX_SAMPLE_CLASSES), train.images.shape
    grid = np.full((class_count, height, _SAMPLES_PER_CLASS, width, 3), 255, np.uint8)
    for label in range(class_count):
        samples = train.images[np.flatnonzero(train.labels == label)[:_SAMPLES_PER_CLASS]]
        grid[label, :, : len(samples)] = samples.swapaxes(0, 1)
    title = f"Training images of {class_count} classes at {height}×{width}, before augmenting"
    axes = _create_axes(
        title, 0.55 + class_count * 0.74 * min(2, height / width), left=0.23, bottom=0.1
    )
    extent = (0, _SAMPLES_PER_CLASS, class_count - 0.5, -0.5)
    axes.imshow(grid.reshape(class_count * height, -1, 3), aspect="auto", extent=extent)
    _set_row_labels(axes, [_format_label(name) for name in classes[:class_count]])
    axes.set_xticks([])
    return _render_png(axes)


def plot_errors(errors: Sequence[Misclassification], error_count: int, title: str) -> bytes:
    """Draw the first of `errors`, which are the most confident of `error_count` errors."""
    errors = errors[:_MAX_PLOTTED_ERRORS]
    row_count = max(1, -(-len(errors) // _ERRORS_PER_ROW))
    extent = f"the {len(errors)} most confident of " if len(errors) < error_count else ""
    axes = _create_axes(
        f"{title}: {extent}{pluralize(error_count, 'image')}", 0.55 + 2.3 * row_count, 0.03, 0.1
    )
    for index, error in enumerate(errors):
        y, x = divmod(index, _ERRORS_PER_ROW)
        axes.imshow(error.pixels, aspect="auto", extent=(x, x + 0.92, y + 0.75, y))
        label, predicted, name = map(
            _format_label, (error.label, error.predicted_label, PurePath(error.file).name)
        )
        caption = f"{name}\n{label}\n→ {predicted}"
        box = {"facecolor": "white", "linewidth": 0, "pad": 2}
        axes.text(x + 0.03, y + 0.03, f"{error.probability:.0%}", va="top", size=8, bbox=box)
        axes.text(x, y + 0.77, caption, va="top", size=7, parse_math=False)
    axes.set(xlim=(0, _ERRORS_PER_ROW), ylim=(row_count, 0))
    axes.set_axis_off()
    return _render_png(axes)


def _create_axes(title: str, height: float, left: float, bottom: float = 0.6) -> Axes:
    """Create axes with fixed margins, because a layout engine takes longer than the drawing."""
    figure = Figure((8, height), _DPI)
    figure.suptitle(title, y=1 - 0.12 / height)
    axes = figure.add_axes((left, bottom / height, 0.97 - left, 1 - (bottom + 0.45) / height))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _set_row_labels(axes: Axes, names: Sequence[str]) -> None:
    rows = range(0, len(names), -(-len(names) // _MAX_ROW_LABELS))
    axes.set_yticks(rows, [names[row] for row in rows], fontsize=8, parse_math=False)
    axes.tick_params("y", length=0)
    axes.set_ylim(len(names) - 0.5, -0.5)


def _format_label(name: str) -> str:
    """Return `name` in at most 28 characters that the font has."""
    label = _replace_missing_glyphs(name)
    return label if len(label) <= 28 else f"{label[:10]}…{label[-17:]}"


def _replace_missing_glyphs(text: str) -> str:
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return "".join(c if font.get_char_index(ord(c)) else "·" for c in escape_unprintable(text))


def _render_png(axes: Axes) -> bytes:
    figure, content = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(content, format="png", metadata=PNG_METADATA)
    return content.getvalue()
