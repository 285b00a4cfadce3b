"""Formatting numbers, tables and user-supplied names for a terminal."""

import os
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

_MIN_REPORT_INTERVAL, _MAX_REPORT_INTERVAL = 3.0, 60.0
_MAX_EXAMPLES = 3


def escape_unprintable(name: str) -> str:
    """Escape line breaks and control characters, so that the terminal does not interpret them."""
    return name if name.isprintable() else repr(name)[1:-1]


def format_interval(bounds: Sequence[float]) -> str:
    """Format a lower and an upper bound, from 0 to 1, as percentages."""
    return f"{100 * bounds[0]:.1f}-{bounds[1]:.1%}"


def format_value(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def format_assignments(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={format_value(value)}" for name, value in values.items())


def format_class_names(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(map(repr, names)), 200, placeholder=" ...")


def format_examples(names: Sequence[str]) -> str:
    """Join the first few of `names`, with an ellipsis for any others."""
    return ", ".join(names[:_MAX_EXAMPLES]) + ", ..." * (len(names) > _MAX_EXAMPLES)


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_duration(seconds: float) -> str:
    """Format `seconds` as minutes:seconds."""
    minutes, remainder = divmod(round(seconds), 60)
    return f"{minutes}:{remainder:02}"


def create_decoding_reporter(print_message: Callable[[str], None]) -> Callable[[int, int], None]:
    """Return a progress callback that prints at increasing intervals, from 3 s up to 60 s."""
    start_time, next_report_seconds = time.monotonic(), _MIN_REPORT_INTERVAL

    def report_progress(decoded_count: int, total_count: int) -> None:
        nonlocal next_report_seconds
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds > next_report_seconds and decoded_count < total_count:
            interval = min(max(_MIN_REPORT_INTERVAL, elapsed_seconds / 3), _MAX_REPORT_INTERVAL)
            next_report_seconds = elapsed_seconds + interval
            remaining = format_duration(elapsed_seconds * (total_count / decoded_count - 1))
            print_message(f"Decoded {decoded_count:,} of {total_count:,}; about {remaining} left.")

    return report_progress


def get_program_name() -> str:
    """Return the name or path by which a shell can run the `lottery` command."""
    script = Path(sys.argv[0])
    is_on_path = shutil.which("lottery") == str(script) or script.name != "lottery"
    return "lottery" if is_on_path else str(script).removeprefix(f"{Path.cwd()}{os.sep}")


def format_columns(rows: Sequence[Sequence[str]], alignments: str, gap: int = 2) -> list[str]:
    """Return `rows` as aligned lines. `alignments` has < or > for each column."""
    # A rich table would take a second for a thousand rows.
    widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    formats = [f"{align}{width or ''}" for align, width in zip(alignments, widths, strict=True)]
    return [(" " * gap).join(map(format, row, formats, strict=False)).rstrip() for row in rows]
