"""`lottery predict`: label images."""

import sys
from typing import Annotated

from typer import Argument

import lottery
from lottery.errors import InputError
from lottery.models import import_timm_without_dynamo
from search.cli.arguments import ClassifierArgument, JsonOption, parse_input_location
from search.cli.output import print_json, print_message
from search.formatting import escape_unprintable


def predict_labels(
    file: ClassifierArgument,
    images: Annotated[
        list[str],
        Argument(
            metavar="IMAGE|DIRECTORY...",
            help="The images to label, which may be in a zip or tar archive.",
        ),
    ],
    as_json: JsonOption = False,
) -> None:
    """Label images."""
    rows = []
    for prediction in lottery.predict(
        lottery.open_classifier(
            parse_input_location(file), before_torch=import_timm_without_dynamo
        ),
        map(parse_input_location, images),
        lambda path: print_message(f"{path} cannot be read and is skipped."),
    ):
        rows.append(vars(prediction))
        if not as_json:
            columns = prediction.file, prediction.label, f"{prediction.probability:.1%}"
            print(*map(escape_unprintable, columns), sep="\t")
            if prediction.in_distribution is False:
                sys.stdout.flush()
                print_message(f"{prediction.file} is unlike every class, so its label is a guess.")
    if not rows:
        raise InputError("No image could be read. Save the images as JPEG or PNG.")
    if as_json:
        print_json(rows)
