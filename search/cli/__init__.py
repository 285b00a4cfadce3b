"""The `lottery` command."""

from search.cli.app import main

__all__ = ["main"]
