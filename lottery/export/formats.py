"""The registry of export formats, which imports neither torch nor any format's own module."""

from collections.abc import Callable
from dataclasses import dataclass

from lottery.tickets.signatures import ONNX_SIGNATURE, SAFETENSORS_SIGNATURE

MAX_ONNX_PARAMETERS = 500_000_000
"""The maximum float32 parameter count that fits in Protobuf's limit of 2 GB."""


@dataclass(frozen=True, kw_only=True)
class ExportFormat:
    """The properties of one export format. Functions are named as `module:attribute`."""

    suffix: str
    """The lower-case suffix of `Request.out` that selects the format."""
    builder: str
    """The function `(BuildInputs) -> BuiltExport` that builds the files in memory."""
    signature: bytes
    """A regular expression that finds a match in each written file. No other file is replaced."""
    validator: str | None = None
    """A torch-free function `(Card, Path) -> None` that raises InputError before the build."""
    companion_suffixes: tuple[str, ...] = ()
    """The suffixes of further files that are written beside the main file."""
    supports_int8: bool = False
    supports_plain: bool = False
    max_parameters: int | None = None
    """The maximum parameter count of the network, including its zeros."""


EXPORT_FORMATS = {
    export_format.suffix: export_format
    for export_format in (
        ExportFormat(
            suffix=".safetensors",
            builder="lottery.export.safetensors:build_safetensors",
            signature=SAFETENSORS_SIGNATURE,
            supports_plain=True,
        ),
        ExportFormat(
            suffix=".onnx",
            builder="lottery.export.onnx.builder:build_onnx",
            signature=ONNX_SIGNATURE + rb'|\A\{\s+"generator": "lottery-search"',
            companion_suffixes=(".onnx.json",),
            supports_int8=True,
            supports_plain=True,
            max_parameters=MAX_ONNX_PARAMETERS,
        ),
        ExportFormat(
            suffix=".c",
            builder="lottery.export.c.builder:build_c",
            signature=rb"\A/\* Written by lottery-search",
            validator="lottery.export.c.requirements:validate_requirements",
            companion_suffixes=(".h",),
            supports_int8=True,
            max_parameters=MAX_ONNX_PARAMETERS,  # Its dense baseline is timed in ONNX Runtime.
        ),
    )
}


def describe_suffixes(predicate: Callable[[ExportFormat], bool] = lambda _: True) -> str:
    """Return the suffixes of the formats that satisfy `predicate`, such as ".onnx or .c"."""
    *others, last = (suffix for suffix, entry in EXPORT_FORMATS.items() if predicate(entry))
    return f"{', '.join(others)} or {last}" if others else last
