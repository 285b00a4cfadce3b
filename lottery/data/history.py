"""The record of the images that a ticket has been trained on, as its card stores it."""

import base64
import hashlib
import zlib
from collections.abc import Collection
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from lottery.data.pixels import FloatRange, Size
from lottery.errors import InputError

type Identities = Collection[int] | NDArray[np.uint64]

_STORED_BYTES = 5
"""The leading bytes of each identity that are stored. Among 10,000 training images, another
image is mistaken for one of them with a probability of 10⁻⁸; a trained one is never missed."""
_DROPPED_BITS = 8 * (8 - _STORED_BYTES)
_MAX_DECODED_BYTES = 10**8


class TrainingHistory(BaseModel):
    """Sets of image identities, each as `encode_identities` writes it."""

    model_config = ConfigDict(frozen=True)

    trained: str = ""
    """The training images of the target data, the source data and any starting ticket."""
    validated: str = ""
    """The images of a generated validation split, which have influenced the ticket's selection."""
    tested: str = ""
    """The images of the test split, which an update of the ticket does not train on."""
    test_digest: str = ""
    """The `hash_identities` of the test split."""


class TicketCard(Protocol):
    """The fields of a ticket's card that describe its data."""

    @property
    def format(self) -> int: ...
    @property
    def classes(self) -> list[str]: ...
    @property
    def size(self) -> Size: ...
    @property
    def float_range(self) -> FloatRange | None: ...
    @property
    def data(self) -> str: ...
    @property
    def history(self) -> TrainingHistory: ...
    @property
    def trained_on(self) -> list[str]: ...
    @property
    def is_test_cut(self) -> bool: ...


def encode_identities(*identity_sets: Identities) -> str:
    """Encode a union in about 4.4 characters per image: sorted, delta-coded, deflated, base 85."""
    prefixes = np.unique(np.concatenate([_get_prefixes(each) for each in identity_sets]))
    deltas = np.diff(prefixes, prepend=np.uint64(0)).astype("<u8")
    # The high bytes of the deltas are mostly small, and compress well once they are adjacent.
    planes = deltas.view(np.uint8).reshape(-1, 8).T[:_STORED_BYTES]
    return base64.b85encode(zlib.compress(planes.tobytes(), 9)).decode()


def decode_identities(text: str) -> NDArray[np.uint64]:
    """Return the encoded identities, with zeros in place of the bytes that are not stored."""
    try:
        content = zlib.decompressobj().decompress(base64.b85decode(text), _MAX_DECODED_BYTES)
        planes = np.frombuffer(content, np.uint8).reshape(_STORED_BYTES, -1)
    except (ValueError, zlib.error) as error:
        raise InputError(
            f"The ticket's list of training images is corrupt ({error}). Restore it from a copy."
        ) from error
    deltas = np.zeros((planes.shape[1], 8), np.uint8)
    deltas[:, :_STORED_BYTES] = planes.T
    return deltas.view("<u8").ravel().cumsum(dtype=np.uint64) << np.uint64(_DROPPED_BITS)


def mask_members(identities: Identities, members: Identities) -> NDArray[np.bool_]:
    """Return whether each of `identities` is in `members`, which may have been decoded."""
    return np.isin(_get_prefixes(identities), _get_prefixes(members))


def hash_identities(identities: Identities) -> str:
    return hashlib.sha256(np.sort(_get_prefixes(identities)).astype("<u8").data).hexdigest()[:16]


def _get_prefixes(identities: Identities) -> NDArray[np.uint64]:
    return np.fromiter(identities, np.uint64, len(identities)) >> np.uint64(_DROPPED_BITS)
