"""The text chunk that marks a PNG file as a plot of this package. It needs no Matplotlib."""

PNG_METADATA = {"Software": "lottery-search"}
PNG_SIGNATURE = rb"tEXtSoftware\x00lottery-search"
"""A regular expression that matches `PNG_METADATA` in a file."""
