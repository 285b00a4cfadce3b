"""Conversion of the tracer's, the converter's and the quantizer's exceptions to ExportFailed."""

from collections.abc import Iterator
from contextlib import contextmanager

from lottery.errors import ExportFailed
from lottery.models.library_output import suppress_library_output


@contextmanager
def wrap_library_errors(message: str) -> Iterator[None]:
    """Suppress logs, warnings and output, and raise ExportFailed with `message` and the cause."""
    try:
        with suppress_library_output():
            yield
    except OSError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportFailed(f"{message}: {cause}") from error
