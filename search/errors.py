"""The exceptions for a search that fails although its input is valid."""


class SearchFailed(Exception):
    """The search ended without a usable result."""


class UploadFailed(SearchFailed):
    """The search ended with results that are only in the working copy of its remote run."""
