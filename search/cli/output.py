"""The commands' output: results go to standard output, and messages to standard error."""

import json
import sys
from collections.abc import Iterable

from search.formatting import escape_unprintable


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1))


def print_message(message: str) -> None:
    print(escape_unprintable(message), file=sys.stderr)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_message(f"Warning: {warning}")
