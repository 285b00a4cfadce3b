"""The entry point of `python -m search`, which is the `lottery` command."""

from search.cli import main

main()
