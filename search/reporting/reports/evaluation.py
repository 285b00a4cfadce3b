"""The result of `lottery evaluate`."""

from typing import TYPE_CHECKING, Any

from search.formatting import escape_unprintable, format_columns, format_interval

if TYPE_CHECKING:
    from lottery.inference import Evaluation

_MAX_MATRIX_CLASSES = 20
_MAX_PRINTED_CONFUSIONS = 10
_MAX_PRINTED_ERRORS = 20


def get_evaluation_fields(evaluation: Evaluation) -> dict[str, Any]:
    """Return the object that `--json` prints."""
    return {
        "accuracy": evaluation.score.accuracy,
        "balanced_accuracy": evaluation.score.balanced_accuracy,
        "interval": evaluation.score.interval,
        "images": sum(evaluation.score.image_counts),
        "trained_images": evaluation.trained_count,
        "unknown_classes": evaluation.unknown_counts,
        "mean_probability": evaluation.mean_probability,
        "accepted_fraction": evaluation.accepted_fraction,
        "by_class": evaluation.by_class,
        "classes": evaluation.classes,
        "confusion": evaluation.confusion.tolist(),
        "errors": [
            {name: value for name, value in vars(error).items() if name != "pixels"}
            for error in evaluation.errors
        ],
        "used": evaluation.selection_note,
        "problems": evaluation.problems,
    }


def print_evaluation(evaluation: Evaluation) -> None:
    score = evaluation.score
    accuracy = f"{score.accuracy:.2%} (95% interval {format_interval(score.interval)})"
    print(f"Accuracy {accuracy} on {sum(score.image_counts):,} images.")
    print(f"Balanced accuracy {score.balanced_accuracy:.2%}.")
    print(f"Mean probability {evaluation.mean_probability:.2%}.")
    if evaluation.accepted_fraction is not None:
        print(f"{evaluation.accepted_fraction:.1%} of the images are in distribution.")
    print()
    _print_class_scores(evaluation)
    if len(evaluation.classes) <= _MAX_MATRIX_CLASSES:
        _print_confusion_matrix(evaluation)
    else:
        _print_top_confusions(evaluation)
    if evaluation.errors:
        _print_errors(evaluation)


def _print_class_scores(evaluation: Evaluation) -> None:
    by_class = evaluation.by_class
    rows = [("", "images", "accuracy", "95% interval", "precision", "class")]
    rows += [
        (
            str(index),
            f"{scores['images']:,}",
            f"{scores['accuracy']:.1%}",
            format_interval(scores["interval"]),
            "-" if scores["precision"] is None else f"{scores['precision']:.1%}",
            escape_unprintable(name),
        )
        for index, name in enumerate(evaluation.classes)
        if (scores := by_class.get(name))
    ]
    print(*format_columns(rows, ">>>>><"), sep="\n")


def _print_confusion_matrix(evaluation: Evaluation) -> None:
    class_count = len(evaluation.classes)
    rows = [("", *map(str, range(class_count)), "")]
    for index, name in enumerate(evaluation.classes):
        cells = (str(count or ".") for count in evaluation.confusion[index].tolist())
        rows.append((str(index), *cells, escape_unprintable(name)))
    print("\nConfusion: a row for each true class, a column for each predicted one.")
    print(*format_columns(rows, ">" * (class_count + 1) + "<"), sep="\n")


def _print_errors(evaluation: Evaluation) -> None:
    errors = evaluation.errors
    rows: list[tuple[str, ...]] = [("probability", "label", "predicted", "file")]
    for error in errors[:_MAX_PRINTED_ERRORS]:
        names = map(escape_unprintable, (error.label, error.predicted_label, error.file))
        rows.append((f"{error.probability:.1%}", *names))
    extent = f" (--json has all {len(errors):,})" if len(errors) > _MAX_PRINTED_ERRORS else ""
    print(f"\nMisclassified images, the most confident first{extent}:")
    print(*format_columns(rows, "><<<"), sep="\n")


def _print_top_confusions(evaluation: Evaluation) -> None:
    confusion, names = evaluation.confusion, list(map(escape_unprintable, evaluation.classes))
    cells = [cell for cell in zip(*confusion.nonzero(), strict=True) if cell[0] != cell[1]]
    cells.sort(key=lambda cell: -confusion[cell])
    print("\nThe most frequent errors (--json has the whole confusion matrix):")
    for true, predicted in cells[:_MAX_PRINTED_CONFUSIONS]:
        print(f"{confusion[true, predicted]:>6,}  {names[true]} predicted as {names[predicted]}")
