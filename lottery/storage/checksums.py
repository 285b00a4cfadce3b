"""A SHA-256 checksum that is stored inside the file that it covers.

The checksum is of the file's bytes with its own digits set to 0. It is found by a byte search, so
that it is verified before any parser reads the file, whatever the file's format.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from lottery.errors import InputError

CHECKSUM_KEY = "lottery_checksum"
CHECKSUM_PLACEHOLDER = "lottery-sha256:" + "0" * 64
"""The value to store under `CHECKSUM_KEY`, before any text of the user's, for `embed_checksum`."""
CHECKSUM_WAIVER = "lottery-unverified"
"""The value of `CHECKSUM_KEY` with which a user declares that a file was edited deliberately."""

_CHECKSUM_PATTERN = re.compile(rb"lottery-sha256:([0-9a-f]{64})")
_REMEDY = (
    "Copy or export it again. If you edited it deliberately, set its metadata key "
    f'"{CHECKSUM_KEY}" to "{CHECKSUM_WAIVER}".'
)


class ChecksumError(InputError):
    """A file lacks its checksum, or its content does not match it."""


def embed_checksum(content: bytes) -> bytes:
    """Return `content` with its first `CHECKSUM_PLACEHOLDER` replaced by the checksum."""
    match = _CHECKSUM_PATTERN.search(content)
    assert match is not None
    view, (start, end) = memoryview(content), match.span(1)
    return b"".join([view[:start], _compute_digest(content, start, end), view[end:]])


def verify_checksum(content: bytes, path: str | Path) -> None:
    """Raise ChecksumError if `content`, read from `path`, has a checksum that does not match."""
    match = _CHECKSUM_PATTERN.search(content)
    if not match and (CHECKSUM_KEY.encode() not in content or CHECKSUM_WAIVER.encode() in content):
        return
    if match is None or match[1] != _compute_digest(content, *match.span(1)):
        raise ChecksumError(
            f"{path} does not match its SHA-256 checksum: it was truncated, damaged or edited "
            f"after it was written. {_REMEDY}"
        )


def require_checksum_key(metadata: Mapping[str, str], path: str | Path) -> None:
    """Raise ChecksumError if `metadata`, read from `path`, lacks `CHECKSUM_KEY`."""
    if CHECKSUM_KEY not in metadata:
        raise ChecksumError(
            f"{path} has no checksum: it was damaged or edited after it was written. {_REMEDY}"
        )


def _compute_digest(content: bytes, start: int, end: int) -> bytes:
    """Return the hexadecimal SHA-256 of `content` with the digits in [start, end) set to 0."""
    view, digest = memoryview(content), hashlib.sha256()
    for part in (view[:start], b"0" * (end - start), view[end:]):
        digest.update(part)
    return digest.hexdigest().encode()
