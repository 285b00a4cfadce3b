"""The results that the commands print, with one module for each kind of result."""
