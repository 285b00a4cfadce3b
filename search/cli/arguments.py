"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lottery.data import describe_data_sources
from lottery.errors import InputError
from lottery.storage import expand_user, is_uri, validate_output_path, validate_path_length
from search.reporting.png_metadata import PNG_SIGNATURE

RunArgument = Annotated[str, Argument(help="A run: a directory, or an s3:// or gs:// URI.")]
RunsArgument = Annotated[
    list[str], Argument(metavar="RUN...", help="Runs: directories, or s3:// or gs:// URIs.")
]
ClassifierArgument = Annotated[str, Argument(help="A ticket, or an .onnx export.")]
DataArgument = Annotated[str, Argument(help=f"The data: {describe_data_sources()}.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]


def parse_local_path(path: str) -> Path:
    if is_uri(path):  # The message omits the rest, which may contain credentials.
        raise InputError(f"{path.partition(':')[0]}://... is a URL. Give a path on this machine.")
    if not path:
        raise InputError("A path argument is empty. Check for an unset shell variable.")
    local_path = expand_user(path)
    validate_path_length(local_path)
    return local_path


def parse_plot_path(path: str | None, option: str) -> Path | None:
    """Return the value of `option`, if given. Raise `InputError` unless a plot may replace it."""
    if path is None:
        return None
    if (local_path := parse_local_path(path)).suffix.lower() != ".png":
        raise InputError(f"{option} {local_path}: give the name of a file that ends in .png.")
    validate_output_path(local_path, option, PNG_SIGNATURE)
    return local_path


def parse_input_location(location: str) -> str:
    """Validate an argument that is read, and so may be a URI."""
    return location if is_uri(location) else str(parse_local_path(location))
