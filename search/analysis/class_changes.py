"""Each class's test accuracy before and after the update of a ticket."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from lottery.metrics import Score
from search.analysis.points import TicketDetails
from search.formatting import escape_unprintable, format_columns


@dataclass(frozen=True)
class ClassChange:
    """The old and the new ticket's accuracies on one class's test images, from 0 to 1."""

    label: str
    images: int
    before: float | None
    """None for a new class."""
    after: float


def list_class_changes(details: TicketDetails) -> list[ClassChange]:
    """Return the classes that have test images, or nothing if the ticket is not an update."""
    if not details.previous_counts:
        return []
    matrix = Score.build_confusion_matrix(details.confusion, len(details.previous_counts))
    counts = zip(matrix.sum(1).tolist(), matrix.diagonal().tolist(), strict=True)
    return [
        ClassChange(label, total, None if previous is None else previous / total, correct / total)
        for (label, previous), (total, correct) in zip(
            details.previous_counts.items(), counts, strict=True
        )
        if total
    ]


def format_class_changes(changes: Sequence[ClassChange]) -> list[str]:
    """Return a line for each class, and for the means over the known classes and over all."""

    def format_row(label: str, group: Sequence[ClassChange]) -> tuple[str, ...]:
        before = [change.before for change in group if change.before is not None]
        before_text = f"{fmean(before):.2%}" if len(before) == len(group) else "-"
        image_count, after = sum(c.images for c in group), fmean(c.after for c in group)
        return label, f"{image_count:,}", before_text, f"{after:.2%}"

    rows: list[tuple[str, ...]] = [("class", "test images", "before", "after")]
    rows += [format_row(escape_unprintable(change.label), [change]) for change in changes]
    if 0 < len(known := [c for c in changes if c.before is not None]) < len(changes):
        rows.append(format_row("mean of known classes", known))
    return format_columns([*rows, format_row("mean of all classes", changes)], "<>>>")
