"""One module for each command.

`lottery --help` imports all of them, so each imports its slow dependencies inside its function.
"""
