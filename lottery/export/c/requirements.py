"""Torch-free validation of a C export's file name, ticket size and compiler."""

import os
import re
import shutil
from pathlib import Path

from lottery.errors import InputError
from lottery.tickets.card import Card

MAX_NONZERO = 4_000_000
"""Larger tickets need gigabytes to compile, and run no faster than in ONNX Runtime."""


def validate_requirements(card: Card, output_path: Path) -> None:
    get_symbol_prefix(output_path)
    find_compiler()
    if card.figures.nonzero > MAX_NONZERO:
        raise InputError(
            f"Ticket {card.ticket} has {card.figures.nonzero:,} non-zeros, and C export takes up "
            f"to {MAX_NONZERO:,}. Choose a smaller one with --max-nonzero, or export to .onnx."
        )


def get_symbol_prefix(output_path: Path) -> str:
    if not re.fullmatch(r"[\w .+-]+", output_path.stem, re.ASCII):
        raise InputError(
            f"{output_path.name} would name C functions. Use only a to z, digits, _ and -."
        )
    prefix = re.sub(r"\W", "_", output_path.stem)
    return prefix if prefix[0].isalpha() else f"model_{prefix}"


def find_compiler() -> list[str]:
    configured_command = os.environ.get("CC", "").split()  # CC may include flags, as in make.
    for command in [configured_command] if configured_command else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    cause = (
        f"CC is {configured_command[0]}, which is not installed"
        if configured_command
        else "there is no C compiler"
    )
    raise InputError(
        f"Exported C is built and checked here before it is written, and {cause}. Install gcc or "
        "clang, or name one in CC."
    )
