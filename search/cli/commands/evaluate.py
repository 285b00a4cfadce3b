"""`lottery evaluate`: score a ticket or an export on test images."""

from typing import Annotated

from typer import Option

import lottery
from lottery.models import import_timm_without_dynamo
from lottery.storage import write_outputs
from search.cli.arguments import (
    ClassifierArgument,
    DataArgument,
    JsonOption,
    parse_input_location,
    parse_plot_path,
)
from search.cli.output import print_json, print_message
from search.formatting import create_decoding_reporter
from search.reporting.png_metadata import PNG_SIGNATURE
from search.reporting.reports.evaluation import get_evaluation_fields, print_evaluation

_MAX_PRINTED_PROBLEMS = 5


def evaluate_classifier(
    file: ClassifierArgument,
    data: DataArgument,
    errors: Annotated[
        str | None,
        Option(metavar="FILE", help="A .png file for the most confident errors."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure accuracy on test images, overall and by class, and list the errors."""
    errors_path = parse_plot_path(errors, "--errors")
    classifier = lottery.open_classifier(
        parse_input_location(file), before_torch=import_timm_without_dynamo
    )
    evaluation = lottery.evaluate(classifier, data, create_decoding_reporter(print_message))
    for message in (evaluation.selection_note, *evaluation.problems[:_MAX_PRINTED_PROBLEMS]):
        print_message(message)
    if (omitted_count := len(evaluation.problems) - _MAX_PRINTED_PROBLEMS) > 0:
        print_message(f"--json lists {omitted_count:,} more such problems.")
    if errors_path:
        from search.reporting.plots import plot_errors

        title = f"Errors of ticket {classifier.card.ticket}"
        content = plot_errors(evaluation.errors, len(evaluation.errors), title)
        write_outputs({errors_path: content}, "--errors", PNG_SIGNATURE, evaluation.input_paths)
    if as_json:
        print_json(get_evaluation_fields(evaluation))
    else:
        print_evaluation(evaluation)
