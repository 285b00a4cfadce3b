"""Generation of the source file and the header of a C export from their templates."""

import re
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np
from numpy.typing import ArrayLike

from lottery.export.c.requirements import get_symbol_prefix
from lottery.tickets.card import Card

_ITEMS_PER_LINE = 8


@dataclass(frozen=True)
class Source:
    prefix: str
    scratch_bytes: int
    files: dict[str, bytes]
    """The content of the header and then of the source file, by file name."""


def assemble_source(network_code: str, scratch_bytes: int, card: Card, output_path: Path) -> Source:
    """Return the files around `network_code`, which defines the two predict functions."""
    prefix = get_symbol_prefix(output_path)
    description = f"ticket {card.ticket}, {card.network} with {card.figures.nonzero} non-zeros"
    if card.weights_tag:
        description += f", from {card.weights_tag} (license {card.weights_license or 'unknown'})"
    header_name = output_path.with_suffix(".h").name
    fields = {
        "description": _escape_text(description),
        "header": header_name,
        "height": card.size[0],
        "width": card.size[1],
        "classes": len(card.classes),
        "scratch": scratch_bytes,
        "names": "\n".join(f'    "{_escape_text(name)}",' for name in card.classes),
        "prepare": read_template("prepare.c", prefix),
        "network": network_code,
        "main": read_template("label.c", prefix),
    }
    contents = {
        name: Template(read_template(template, prefix) + "\n").substitute(fields).encode()
        for name, template in ((header_name, "model.h"), (output_path.name, "model.c"))
    }
    return Source(prefix, scratch_bytes, contents)


def read_template(name: str, prefix: str) -> str:
    """Return the C file `name` of this package, with `prefix` in its public names."""
    text = files(__package__).joinpath(name).read_text("ascii").rstrip()
    return re.sub("(model)_|MODEL_", lambda m: f"{prefix if m[1] else prefix.upper()}_", text)


def format_array(c_type: str, name: str, items: list[str]) -> str:
    items = items or ["0"]  # C has no empty arrays.
    rows = (",".join(items[i : i + _ITEMS_PER_LINE]) for i in range(0, len(items), _ITEMS_PER_LINE))
    return f"static const {c_type} {name}[] = {{\n" + ",\n".join(rows) + "};"


def format_floats(values: ArrayLike) -> list[str]:
    # A compiler parses hexadecimal floats faster than decimal ones, and they are exact.
    literals = map(float.hex, np.asarray(values, np.float32).tolist())
    return [literal.replace("0000000p", "p") + "f" for literal in literals]


def _escape_text(text: str) -> str:
    """Escape `text` with octal sequences for use in a C string literal or comment."""
    return re.sub(rb"[^\w ,.()-]", lambda match: b"\\%03o" % match[0][0], text.encode()).decode()
