"""The result of `lottery check`."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from search.formatting import escape_unprintable, format_columns, pluralize

if TYPE_CHECKING:
    from lottery.data import Dataset

_MAX_PRINTED_PROBLEMS = 50


def get_dataset_fields(dataset: Dataset) -> dict[str, Any]:
    """Return the object that `--json` prints."""
    label_counts = {name: Counter(split.labels.tolist()) for name, split in dataset.splits.items()}
    return {
        "classes": dataset.classes,
        "splits": {name: len(split.labels) for name, split in dataset.splits.items()},
        "problems": dataset.problems,
        "size": dataset.size,
        "by_class": {
            class_name: {split_name: counts[index] for split_name, counts in label_counts.items()}
            for index, class_name in enumerate(dataset.classes)
        },
    }


def print_dataset(dataset: Dataset) -> None:
    fields = get_dataset_fields(dataset)
    rows = [
        (*(f"{count:,}" for count in counts.values()), escape_unprintable(name))
        for name, counts in [*fields["by_class"].items(), ("in all", fields["splits"])]
    ]
    print(*format_columns([(*dataset.splits, "class"), *rows], ">>><"), sep="\n")
    print(f"\n{len(dataset.classes):,} classes, at {dataset.size[0]}×{dataset.size[1]}.")
    print(f"{pluralize(len(dataset.problems), 'problem')}{':' if dataset.problems else '.'}")
    for problem in dataset.problems[:_MAX_PRINTED_PROBLEMS]:
        print(f"- {escape_unprintable(problem)}")
    if len(dataset.problems) > _MAX_PRINTED_PROBLEMS:
        print("--json lists the rest.")
