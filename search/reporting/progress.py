"""The progress of a running search, on standard error and in the run's log."""

import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from search.analysis import tables
from search.analysis.points import Point
from search.analysis.recommendation import find_defect
from search.formatting import escape_unprintable, format_duration, pluralize
from search.reporting.snapshot import ProgressSnapshot
from search.runs.status import RunClock
from search.runs.store import RunStore
from search.spec.objective import Objective
from search.spec.space import Space

LOG_FILE = "search.log"
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 10, 120
"""The bounds of the interval between progress lines when standard error is not a terminal."""
_MAX_DISPLAYED_TRIALS, _MAX_DISPLAYED_POINTS = 2, 10


class ProgressReporter:
    def __init__(self, clock: RunClock) -> None:
        self._clock, self._start_time = clock, time.monotonic()
        self._stream = sys.stderr  # While trials run, `sys.stderr` is redirected to Ray's log.
        self._console = Console(file=self._stream, highlight=False)
        self._is_terminal = self._stream.isatty() and self._console.is_interactive
        self._live: Live | None = None
        self._last_line_time = self._start_time
        self._printed_warnings: set[str] = set()
        self._printed_tracebacks: set[str] = set()
        self._log_path: Path | None = None
        self._buffered_lines: list[str] = []

    def set_log_directory(self, run_directory: Path) -> None:
        self._log_path = run_directory / LOG_FILE

    def log_message(self, message: str) -> str:
        """Append `message` to the log without printing it, and return the timestamped line."""
        line = f"[{format_duration(self._clock.elapsed_seconds):>6}] {escape_unprintable(message)}"
        self._buffered_lines.append(line)
        if self._log_path:
            with suppress(OSError), self._log_path.open("a", encoding="utf-8") as file:
                file.writelines(f"{buffered}\n" for buffered in self._buffered_lines)
            self._buffered_lines.clear()
        return line

    def print_message(self, message: str) -> None:
        line = self.log_message(message)
        with suppress(OSError):  # The terminal may be closed, or the disk full.
            if self._is_terminal:
                wrapped = textwrap.fill(
                    line,
                    self._console.width,
                    subsequent_indent=" " * 9,
                    break_long_words=False,
                    break_on_hyphens=False,
                )
                self._console.print(Text(wrapped), soft_wrap=True)
            else:
                print(line, file=self._stream, flush=True)

    def print_traceback_once(self, traceback: str) -> None:
        """Print `traceback` without wrapping, unless one with the same frames has been printed."""
        frames = traceback.rpartition("\n")[0]  # The last line's message may differ by layer.
        if traceback and frames not in self._printed_tracebacks:
            self._printed_tracebacks.add(frames)
            for line in traceback.splitlines():
                self.log_message(line)
                with suppress(OSError):
                    self._console.print(Text(escape_unprintable(line)), soft_wrap=True)

    def warn_once(self, message: str) -> None:
        if message not in self._printed_warnings:
            self._printed_warnings.add(message)
            self.print_message(f"Warning: {message}")

    def show_snapshot(self, snapshot: ProgressSnapshot, store: RunStore) -> None:
        """Redraw the terminal's live panel, or else print a line at growing intervals."""
        if self._is_terminal:
            with suppress(OSError):
                self._redraw_panel(_build_panel(snapshot, store, self._console.height))
            return
        now = time.monotonic()
        interval = max((now - self._start_time) / 4, _MIN_INTERVAL_SECONDS)
        if now > self._last_line_time + min(interval, _MAX_INTERVAL_SECONDS):
            self._last_line_time = now
            parts = [_format_time_left(snapshot), _format_activity(snapshot, store)]
            if store.recommended:
                parts.append(_format_recommendation(store.recommended, store.spec.objective))
            self.print_message("; ".join(parts))

    def stop_display(self) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()

    def _redraw_panel(self, panel: Group) -> None:
        if not self._live:
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
            self._console.show_cursor()  # Otherwise it stays hidden if the process is killed.
        self._live.update(panel, refresh=True)


def _build_panel(snapshot: ProgressSnapshot, store: RunStore, height: int) -> Group:
    elapsed, remaining, space = snapshot.seconds, snapshot.seconds_left, Space(store.spec.space)
    lines = [
        f"{format_duration(elapsed)} used, {_format_time_left(snapshot)}",
        _format_activity(snapshot, store),
    ]
    for trial, round_index in snapshot.running_trials[:_MAX_DISPLAYED_TRIALS]:
        position = "screening" if trial.is_screening else f"in round {round_index}"
        lines += [
            f"Trial {trial.number} is {position}:",
            f"  {space.describe_params(trial.params)}",
        ]
    if recommended := store.recommended:
        max_rows = max(3, min(_MAX_DISPLAYED_POINTS, height - len(lines) - 6))
        objective = store.spec.objective
        points = tables.subsample_points(store.list_points(), recommended, objective, max_rows)
        lines += ["", "The front so far:"]
        lines += tables.format_front_table(points, recommended, objective)
    completed_fraction = 0 if remaining is None else elapsed / (elapsed + remaining)
    bar = ProgressBar(1, completed_fraction, complete_style="blue")
    return Group("", bar, "", Text("\n".join(lines), no_wrap=True, overflow="ellipsis"))


def _format_time_left(snapshot: ProgressSnapshot) -> str:
    if snapshot.seconds_left is None:
        return "time left not yet known"
    return f"{'about ' * snapshot.is_estimate}{format_duration(snapshot.seconds_left)} left"


def _format_activity(snapshot: ProgressSnapshot, store: RunStore) -> str:
    return (
        f"{len(snapshot.running_trials)} of {pluralize(snapshot.worker_count, 'worker')} busy, "
        f"{snapshot.images_per_second:,.0f} images a second, "
        f"{pluralize(store.ended_count, 'trial')} ended, {pluralize(len(store.points), 'point')}"
    )


def _format_recommendation(point: Point, objective: Objective) -> str:
    if defect := find_defect(point):
        return f"none recommended so far ({defect.label})"
    size, score = objective.get_size(point), objective.get_score(point)
    return f"recommended so far: {size:,} {objective.size}, validation {score:.2%}"
