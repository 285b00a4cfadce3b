"""The exceptions that callers are expected to handle."""


class InputError(ValueError):
    """A file, directory or setting is invalid. The message names it, the cause and the remedy."""


class Diverged(ArithmeticError):
    """Training produced a non-finite value. A retry with the same settings would do so again."""


class ExportFailed(RuntimeError):
    """An export could not be built, or failed its verification. No file was written."""
