"""The child process of `find_tickets`: python -m search.cli.child_process DESCRIPTOR ARGUMENT...

It runs a `lottery` command. If that fails, it pickles the exception to the file DESCRIPTOR.
"""

import os
import pickle
import sys

import typer

from lottery.errors import InputError
from search.cli.app import app, configure_command
from search.errors import SearchFailed


def main() -> None:
    descriptor, *arguments = sys.argv[1:]
    try:
        _run_command(arguments)
    except (InputError, SearchFailed) as error:
        with os.fdopen(int(descriptor), "wb") as error_file:
            pickle.dump(error, error_file)
        sys.exit(1)


def _run_command(arguments: list[str]) -> None:
    try:
        with configure_command():
            sys.exit(app(arguments, prog_name="lottery", standalone_mode=False))
    except typer.BadParameter as error:
        raise InputError(error.format_message()) from error
    except OSError as error:
        raise SearchFailed(str(error)) from error


if __name__ == "__main__":
    main()
