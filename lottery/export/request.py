"""The options of an export, and their validation, which imports no torch."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path

from lottery.errors import InputError
from lottery.export.formats import EXPORT_FORMATS, ExportFormat, describe_suffixes
from lottery.storage.outputs import validate_output_path
from lottery.tickets.card import Card


@dataclass(frozen=True)
class Request:
    out: Path
    """The output path, whose suffix selects the format."""
    int8: bool = False
    """Whether to quantize weights and activations to 8 bits."""
    accept_loss: bool = False
    """Whether to write an int8 file that loses more than one point of validation accuracy."""
    plain: bool = False
    """Whether to store dense weights: a timm state dict, or ONNX with ordinary initializers."""

    def __post_init__(self) -> None:
        if self.suffix not in EXPORT_FORMATS or self.out.is_dir():
            raise InputError(
                f"--out {self.out}: give the name of a file that ends in {describe_suffixes()}."
            )
        for path in (self.out, *self.output_paths):
            validate_output_path(path, "--out", self.format.signature)
        if self.int8 and not self.format.supports_int8:
            suffixes = describe_suffixes(lambda entry: entry.supports_int8)
            raise InputError(f"--int8 is for {suffixes} files, and --out is {self.out}.")
        if self.accept_loss and not self.int8:
            raise InputError("--accept-loss requires --int8. Float exports lose no accuracy.")
        if self.plain and not self.format.supports_plain:
            suffixes = describe_suffixes(lambda entry: entry.supports_plain)
            raise InputError(f"--plain is for {suffixes} files, and --out is {self.out}.")

    @property
    def suffix(self) -> str:
        return self.out.suffix.lower()

    @property
    def format(self) -> ExportFormat:
        return EXPORT_FORMATS[self.suffix]

    @property
    def main_path(self) -> Path:
        """`out`, or its target if it is a symbolic link to a file name with the same suffix."""
        target = self.out.resolve() if self.out.is_symlink() else self.out
        return target if target.suffix.lower() == self.suffix else self.out

    @property
    def output_paths(self) -> dict[Path, str]:
        """The path of each file to write, mapped to its key in `BuiltExport.files`."""
        paths = {}
        for suffix in self.format.companion_suffixes:
            # A compiler looks for the header beside the path that it is given: link or target.
            beside_target = self.main_path.with_suffix(suffix)
            beside_link = self.out.with_name(beside_target.name)
            paths[beside_link] = suffix
            if beside_target.resolve() != beside_link.resolve():
                paths[beside_target] = suffix
        return paths | {self.out: self.suffix}

    def validate_ticket(self, card: Card) -> None:
        """Raise InputError if the ticket that `card` describes cannot be exported as requested."""
        limit, parameter_count = self.format.max_parameters, card.figures.parameters
        if limit is not None and parameter_count > limit:
            suffixes = describe_suffixes(lambda entry: entry.max_parameters is None)
            raise InputError(
                f"{card.network} has {parameter_count:,} parameters, including zeros, and the "
                f"limit for {self.suffix} is {limit:,}. Export to {suffixes}."
            )
        if self.format.validator:
            pkgutil.resolve_name(self.format.validator)(card, self.main_path)
