"""`lottery check`: describe a data set as a search would read it."""

from pathlib import Path
from typing import Annotated

from typer import Option

import lottery
import lottery.data
from lottery.storage import write_outputs
from search.cli.arguments import DataArgument, JsonOption, parse_local_path, parse_plot_path
from search.cli.output import print_json, print_message
from search.formatting import create_decoding_reporter
from search.reporting.png_metadata import PNG_SIGNATURE
from search.reporting.reports.dataset import get_dataset_fields, print_dataset


def check_data(
    data: DataArgument,
    size: Annotated[
        int | None, Option(metavar="N", help="The side to resize to. Default: the native size.")
    ] = None,
    preview: Annotated[
        str | None,
        Option("--picture", metavar="FILE", help="A .png file for a sample of training images."),
    ] = None,
    manifest: Annotated[
        str | None,
        Option(metavar="FILE", help="A .csv file for each image's label, split and group."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the data as a search reads it: classes, splits and skipped files."""
    preview_path = parse_plot_path(preview, "--picture")
    manifest_path = None if manifest is None else parse_local_path(manifest)
    if manifest_path:
        lottery.data.validate_manifest_path(manifest_path)
    dataset = lottery.read_data(data, size, create_decoding_reporter(print_message))
    if manifest_path:
        lottery.data.write_manifest(dataset, manifest_path)
    if preview_path:
        from lottery.data import list_data
        from search.reporting.plots import plot_samples

        # An earlier preview that was saved among the images is a training image by now.
        entries = list_data(data).entries if preview_path.exists() else []
        image_paths = (entry.source for entry in entries if isinstance(entry.source, Path))
        content = plot_samples(dataset.splits["train"], dataset.classes)
        write_outputs({preview_path: content}, "--picture", PNG_SIGNATURE, image_paths)
    if as_json:
        print_json(get_dataset_fields(dataset))
    else:
        print_dataset(dataset)
